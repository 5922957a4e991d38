"""The engine on a training state's own layout."""

import contextlib
import dataclasses
import functools
import itertools
import math
from unittest import mock

import optree
import pytest
import torch
from harness import assert_close, stack, starts
from inference.decoding import GPT, LLAMA, PROMPTS, engine_of, greedy, is_empty, module_of, outcomes, params_of
from simulator import simulate

import colofunc as cf
from colofunc.api.compiled import Compiled
from colofunc.api.runner import Runner
from colofunc.inference.attention import WRITE
from colofunc.inference.parts import Part

TOKENS = torch.arange(40).view(8, 5) % 31
BATCH = {"tokens": TOKENS, "targets": TOKENS.roll(1)}
TIED = dataclasses.replace(LLAMA, tied=True, head_width=2, rope_stretch=(2.0,), remat=True)
EXPERTS = dataclasses.replace(LLAMA, layers=1, experts=4, capacity_factor=0.5, expert_axis="ep")
SHALLOW = dataclasses.replace(GPT, layers=1, bias=False, tanh_gelu=False, dropout=0.5)


def pipelined(schedule, **options):
    return cf.pipeline(microbatches=2, schedule=schedule, **options)


LAYOUTS = {
    "tp": (TIED, {"tp": 2}),
    "more ranks than key heads": (dataclasses.replace(LLAMA, kv_heads=1), {"tp": 2}),
    "zero 1": (SHALLOW, {"dp": 2}, cf.zero(stage=1)),
    "zero 3": (GPT, {"dp": 2}, cf.zero()),
    "uneven zero 3": (LLAMA, {"dp": 3}, cf.zero()),
    "offload": (SHALLOW, {"dp": 2}, cf.zero(offload="cpu")),
    "1f1b": (GPT, {"pp": 3}, pipelined("1f1b")),
    "v": (TIED, {"pp": 2}, pipelined("zb-v")),
    "interleaved": (GPT, {"pp": 2}, pipelined("interleaved", chunks=2)),
    "experts": (EXPERTS, {"ep": 2}),
    "all": (SHALLOW, {"pp": 2, "dp": 2, "tp": 2}, cf.zero(), pipelined("1f1b")),
}


def step_of(config, mesh, transforms):
    module = module_of(config)
    layouts = cf.shard(params=module.layouts(config, "tp" if "tp" in mesh.shape else None))
    loss = functools.partial(module.loss, config=config, training=False)
    return cf.train_step(stack(loss, layouts, *transforms), cf.optim.sgd(0.1), mesh=mesh)


def expected(config, params, count):
    config = dataclasses.replace(config, capacity_factor=None) if config is EXPERTS else config
    return [greedy(config, params, prompt, count) for prompt in PROMPTS]


@contextlib.contextmanager
def programs_run():
    programs, run = set(), Compiled.__call__

    def noted(compiled, tensors):
        programs.add(compiled.program)
        return run(compiled, tensors)

    with mock.patch.object(Compiled, "__call__", noted):
        yield programs


def shapes_sent(programs):
    return [part.shape for program in programs for each in starts(program) for part in each.call.parts]


def pointers(params):
    return [x.data_ptr() for x in optree.tree_leaves(cf.local(params))]


BEAMS, SAMPLES = {"beam_width": 2, "n": 2, "max_tokens": 3}, {"seed": 1, "n": 2, "max_tokens": 3}


@functools.cache
def on_one_rank(config):
    """What the requests make, and the numbers in a block."""
    alone = engine_of(config, step_tokens=1, blocks=5)
    others = alone.generate(PROMPTS[2:3], **BEAMS) + alone.generate(PROMPTS[3:], **SAMPLES)
    made = expected(config, params_of(config), 4), outcomes(others)
    return made, sum(x.numel() for x in alone._pipeline.caches) // 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_the_plain_models_tokens(name):
    config, sizes, *transforms = LAYOUTS[name]
    params, (made, each_block) = params_of(config), on_one_rank(config)

    def work(mesh):
        state = step_of(config, mesh, transforms).init(params, BATCH)
        engine = engine_of(config, state.params, step_tokens=2, blocks=5)
        assert pointers(engine.params) == pointers(state.params)
        others = [engine.submit(PROMPTS[2], **BEAMS), engine.submit(PROMPTS[3], **SAMPLES)]
        found = engine.generate(PROMPTS, temperature=0, max_tokens=4)
        while engine.busy:
            engine.step()
        assert is_empty(engine)
        return (
            outcomes(found),
            outcomes(others),
            sum(x.numel() for x in cf.local(engine._pipeline.caches)),
            engine.stats,
        )

    with programs_run() as programs:
        results = simulate(sizes, work, alike=True)
    calls = {each.call for program in programs for each in program.instructions}
    assert WRITE.in_place in calls and WRITE.kernel not in calls  # the cache is never copied,
    assert all(len(shape) < 6 for shape in shapes_sent(programs))  # or sent
    assert all(result[:2] == results[0][:2] for result in results)
    assert_close(results[0][:2], made)
    assert sum(result[2] for result in results) == each_block * results[0][3].blocks  # no rank has another's keys


@pytest.mark.parametrize("sizes", [{"pp": 2, "tp": 2}, {"pp": 4}, {"dp": 2}])
def test_plain_params_are_laid_out(sizes):
    params = params_of(GPT)

    def work(mesh):
        engine = engine_of(GPT, params, mesh=mesh, step_tokens=1)
        layers = sum(x.numel() for x in optree.tree_leaves(cf.local(engine.params["layers"])) if x.dim() == 2)
        return outcomes(engine.generate(PROMPTS, temperature=0, max_tokens=2)), layers

    results = simulate(sizes, work, alike=True)
    assert_close([found for found, _ in results], [expected(GPT, params, 2)] * math.prod(sizes.values()))
    assert sum(layers for _, layers in results) == 3 * 12 * 8**2 * sizes.get("dp", 1)


def test_new_params_need_no_trace_and_no_weight_moves():
    config = dataclasses.replace(SHALLOW, width=16)
    params = params_of(config)

    def work(mesh):
        step = step_of(config, mesh, [cf.zero()])
        state = step.init(params, BATCH)
        engine = engine_of(config, state.params, step_tokens=2)
        engine.generate(PROMPTS, temperature=0, max_tokens=3)
        state, _ = step(state, BATCH)
        requests = [engine.submit(prompt, temperature=0, max_tokens=3) for prompt in PROMPTS]
        with pytest.raises(cf.Error, match=r"engine\.params = state\.params"):
            engine.step()
        engine.params, whole = state.params, cf.unshard(state.params)
        with pytest.raises(cf.Error, match="do not lie as the old ones did"):
            engine.params = whole
        with mock.patch.object(Runner, "_compile", None), programs_run() as programs:
            while engine.busy:
                engine.step()
        assert_close(outcomes(requests), expected(config, whole, 3))
        return [*map(math.prod, shapes_sent(programs))]

    for sent in cf.launch(work, 2, cf.Mesh("cpu", dp=2)):
        assert 0 < max(sent) <= 2 * 4 * 16 < 16 * 16  # two tokens' hidden units, and the smallest matrix


def test_a_pipelines_stages_all_work_in_each_step():
    params, call = params_of(GPT), Part.__call__

    def noted(part, *args):
        part.runs = getattr(part, "runs", 0) + (not part.idle)
        return call(part, *args)

    def work(mesh):
        engine, totals = engine_of(GPT, params, mesh=mesh, step_tokens=1), [0]
        for token in range(3):
            engine.submit([token], max_tokens=10)
        while engine.busy:
            engine.step()
            totals.append(sum(getattr(part, "runs", 0) for part in engine._pipeline._parts))
        return [after > before for before, after in itertools.pairwise(totals)]

    with mock.patch.object(Part, "__call__", noted):
        worked = simulate({"pp": 3}, work, alike=True)
    assert worked == [[False] * rank + [True] * 30 + [False] * (2 - rank) for rank in range(3)]


def test_ranks_with_different_requests_are_told():
    params = params_of(SHALLOW)

    def work(mesh):
        with pytest.raises(cf.Error, match="ranks have different requests"):
            engine_of(SHALLOW, params, mesh=mesh).generate([[cf.rank()]], max_tokens=1)

    simulate({"tp": 2}, work, alike=True)
