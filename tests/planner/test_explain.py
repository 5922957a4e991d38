import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import META, live_bytes, mlp_batch, mlp_loss, mlp_params, stack, step_programs

import colofunc as cf
from benchmarks import gpt
from colofunc import P
from colofunc.planner import Cluster, Device, Link, cluster

ADAMW = cf.optim.adamw(1e-3)
FREE = Link(0, 0)
MATMULS = Device("matmuls", {"float32": 1e9}, bandwidth=1e30, memory=1 << 30, overhead=0)  # nothing else takes time
WIDTH, ROWS, LAYERS = 64, 256, 4
PRODUCT = 2 * ROWS * WIDTH**2 / 1e9  # seconds, for the whole batch


def chain(params, x):
    for weight in params["layers"]:
        x = (x @ weight).tanh()
    return x.sum()


def chain_arguments(rows=ROWS):
    weights = [torch.empty(WIDTH, WIDTH, device=META) for _ in range(LAYERS)]
    return {"layers": weights}, torch.empty(rows, WIDTH, device=META)


def explained(sizes, *transforms, link=FREE, rows=ROWS, **options):
    step = cf.train_step(stack(chain, *transforms), ADAMW, mesh=cf.Mesh(**sizes))
    options.setdefault("cluster", cluster(MATMULS, gpus=8, within=link))
    return cf.explain(step, *chain_arguments(rows), **options)


@pytest.mark.parametrize(
    ("sizes", "transforms", "device"),
    [
        ({}, [], "cpu"),
        ({"dp": 2, "pp": 2}, [cf.zero, cf.remat, cf.pipeline(microbatches=2)], "h100"),
        ({"cp": 4}, [cf.shard(batch=P(None, "cp"), attention="ring")], "cpu"),
        ({"dp": 2}, [cf.zero, cf.accumulate(microbatches=2, per_microbatch=True)], "cpu"),
    ],
)
def test_flops_equal_the_formula_on_every_plan(sizes, transforms, device):
    layers, h, s, vocabulary, batch = 2, 32, 16, 4096, 8
    workload = gpt.workload(gpt.Config(layers, h, 4, s, vocabulary, batch))
    step = cf.train_step(stack(workload.loss, *transforms), ADAMW, mesh=cf.Mesh(**sizes))
    found = cf.explain(step, workload.params, workload.batches[0], cluster=device)
    formula = 72 * batch * s * layers * h**2 * (1 + s / (6 * h) + vocabulary / (12 * layers * h))
    assert found.model_flops == round(formula)
    parts = {part.part: part for part in found.flops}
    assert parts["head.weight"].model == 6 * batch * s * h * vocabulary
    assert parts["blocks.1.attention (attention)"].model == 12 * batch * s * s * h
    assert parts["blocks.0.up.weight"].recomputed == 8 * batch * s * h * h * (cf.remat in transforms)
    if "pp" not in sizes:
        total = sum(part.model + part.recomputed for part in found.flops)
        assert sum(part.on_rank for part in found.flops) * cf.Mesh(**sizes).size == pytest.approx(total, rel=1e-6)


def test_flops_count_every_rank_of_a_shard_map():
    product = cf.shard_map(torch.mm, in_specs=(P("dp"), P()), out_specs=P("dp"))
    found = cf.explain(cf.jit(lambda w, x: product(x, w), mesh=cf.Mesh(dp=4)), torch.ones(3, 5), torch.ones(8, 3))
    assert (found.model_flops, found.flops[0].on_rank) == (2 * 8 * 3 * 5, 2 * 2 * 3 * 5)


@pytest.mark.parametrize(("stage", "passes"), [(1, 2), (3, 3)])
def test_zero_holds_and_sends_what_its_paper_says(stage, passes):
    found, weights = explained({"dp": 4}, cf.zero(stage=stage), rank=3), 4 * LAYERS * WIDTH**2
    assert found.memory.by_kind["parameters"] == weights // (4 if stage == 3 else 1)
    assert found.memory.by_kind["optimizer"] == pytest.approx(2 * weights / 4, abs=16)
    unneeded = weights / LAYERS * (stage == 3)  # the first layer's input has no gradient
    assert found.bytes_sent == pytest.approx((passes * weights - unneeded) * 3 / 4, abs=16)
    assert found.bytes_sent == sum(each.sent for each in found.collectives)
    assert found.peak_bytes == sum(found.memory.by_kind.values()) == max(sum(row[1:]) for row in found.memory.curve)
    split = "P('dp', None)"
    assert found.leaves[0][:8] == ("params", "layers/0", (64, 64), "float32", "whole", *found.leaves[0][5:7], split)
    assert found.leaves[0].stored == (split if stage == 3 else "whole")


def test_each_collective_has_its_line_and_its_leaf():
    found, line = explained({"dp": 2}, cf.zero), f"{__file__}:{chain.__code__.co_firstlineno + 2}"
    heavy = [each for each in found.collectives if each.bytes > 8]
    assert {(each.source, each.axes, each.bytes) for each in heavy} == {(line, ("dp",), 4 * WIDTH**2)}
    reduced = [(each.part, each.phase) for each in heavy if each.kind == "reduce_scatter"]
    assert sorted(reduced) == [(f"layers/{index}", "backward") for index in range(LAYERS)]


def test_the_peak_is_that_of_a_full_run_on_meta_tensors():
    step = cf.train_step(stack(chain, cf.remat, cf.accumulate(microbatches=2)), cf.optim.sgd(0.1, momentum=0.9))
    expected = max(live_bytes(step_programs({}, step, *chain_arguments())[0]))
    assert cf.explain(step, *chain_arguments(), cluster="h100").peak_bytes == expected


def test_a_transposition_that_must_be_copied_counts():
    x = torch.empty(100, 100, device=META)
    views = [cf.jit(lambda x, view=view: view(x).flatten().sum()) for view in (torch.t, torch.Tensor.detach)]
    assert [cf.explain(view, x).peak_bytes // x.nbytes for view in views] == [2, 1]


def test_with_free_links_a_step_takes_the_time_of_its_matmuls():
    found = explained({"dp": 4}, cf.zero)
    assert found.seconds == pytest.approx((3 * LAYERS - 1) * PRODUCT / 4)
    assert found.utilisation == pytest.approx(1)
    assert found.time["forward"] == pytest.approx(LAYERS * PRODUCT / 4)


def test_a_pipeline_has_the_bubble_of_its_schedule():
    def marked(params, x):
        for weight in params["layers"]:
            x = cf.stage_boundary(x @ weight) if weight is params["layers"][1] else x @ weight
        return x.tanh().sum()

    step = cf.train_step(cf.pipeline(marked, microbatches=4, schedule="gpipe"), ADAMW, mesh=cf.Mesh(pp=2))
    found = cf.explain(step, *chain_arguments(), rank=1, cluster=cluster(MATMULS, within=FREE))
    expected = cf.schedules.simulate("gpipe", 2, 4, forward=2, input_grad=[1, 2], weight_grad=2).makespan * PRODUCT / 4
    assert expected - PRODUCT / 4 - 1e-9 <= found.seconds <= expected + 1e-9  # a gradient may leave before its last W
    assert found.time["bubble"] == pytest.approx(found.seconds - 6 * PRODUCT)
    assert {span.rank for span in found.timeline} == {0, 1} and found.schedule.microbatches == 4
    assert [leaf.bytes > 0 for leaf in found.leaves[:4]] == [False, False, True, True]


def test_a_gpu_hides_communication_and_a_cpu_does_not():
    def exposed(overlaps):
        device = Device("toy", {"float32": 1e9}, 1e30, 1 << 40, overhead=0, overlaps=overlaps)
        step = cf.train_step(cf.zero(chain, stage=3), ADAMW, mesh=cf.Mesh(dp=2))
        params = {"layers": [torch.empty(2048, 2048, device=META) for _ in range(8)]}
        found = cf.explain(step, params, torch.empty(2, 2048), cluster=cluster(device, within=Link(0, 1e-10)))
        assert sum(found.time.values()) == pytest.approx(found.seconds)
        return found.time["communication"] / (found.bytes_sent * 1e-10)

    assert exposed(False) == pytest.approx(1) and 0 < exposed(True) < 0.3


def test_the_slowest_and_the_smallest_host_count(tmp_path):
    slow = Device("slow", {"float32": 5e8}, 1e30, memory=1000, overhead=0)
    hosts = [cluster(device, gpus=2, within=FREE, between=FREE).hosts[0] for device in (MATMULS, slow)]
    Cluster(hosts).save(path := tmp_path / "cluster.json")
    found = explained({"dp": -1}, cf.zero, cluster=str(path))
    assert found.mesh == {"dp": 4} and found.seconds == pytest.approx(2 * (3 * LAYERS - 1) * PRODUCT / 4)
    assert re.match(r"Rank 2 needs .* has 0.977 KiB", *found.warnings)


def test_offload_moves_memory_to_the_host_and_takes_time():
    kept, moved = (explained({"dp": 2}, cf.zero(offload=place)) for place in (None, "cpu"))
    assert moved.peak_bytes < kept.peak_bytes and moved.memory.host >= 3 * 4 * LAYERS * WIDTH**2 / 2
    assert moved.time["offload"] > 0 == kept.time["offload"] == kept.memory.host


def test_measured_times_take_the_place_of_estimates():
    microbatches = cf.accumulate(microbatches=2)
    found = explained({}, microbatches, times={"layers/0": (1.0, 5.0), "layers/*": 0.25})
    assert found.time["forward"] == pytest.approx(2 * (1 + 3 * 0.25))
    assert found.time["backward"] == pytest.approx(2 * (5 + 3 * 0.5))


def test_uneven_shares_differ_by_rank_and_the_step_time_does_not():
    first, last = (explained({"dp": 2}, cf.zero, rows=5, rank=rank) for rank in (0, 1))
    assert first.seconds == last.seconds and first.time["forward"] == pytest.approx(1.5 * last.time["forward"])
    assert (first.leaves[-1].bytes, last.leaves[-1].bytes) == (3 * 4 * WIDTH, 2 * 4 * WIDTH)


def test_builders_lazy_leaves_and_states_give_the_same_plan_and_leave_the_step_alone(tmp_path):
    step, batch = cf.train_step(cf.freeze(mlp_loss, params=["bias"]), ADAMW), mlp_batch()
    cf.checkpoint.save(tmp_path / "saved", mlp_params())
    expected = cf.explain(step, mlp_params(), batch)
    assert [leaf.gradient for leaf in expected.leaves[:3]] == [None, "whole", "whole"]
    state = step.init(mlp_params(), batch)
    for params in (mlp_params, cf.checkpoint.load(tmp_path / "saved", lazy=True), state):
        assert cf.explain(step, params, batch).to_dict() == expected.to_dict()
    assert step(state, batch)[1]["loss"] == pytest.approx(mlp_loss(mlp_params(), batch))


def test_a_module_too_large_to_make_is_explained_for_gpus_that_are_not_there():
    with META:
        params, apply = cf.from_module(torch.nn.Linear(1 << 20, 1 << 20))
    step = cf.train_step(cf.zero(lambda p, x: apply(p, x).sum()), ADAMW, mesh=cf.Mesh("cuda", dp=1024))
    found = cf.explain(step, params, torch.empty(1024, 1 << 20, device=META), rank=1023)
    assert found.cluster == "Cluster(128 x 8 h100)" and found.leaves[1].bytes == 4 << 30 and found.warnings
    assert not dist.is_initialized() and not torch.cuda.is_initialized()


def test_other_runners_take_their_own_arguments():
    def fn(w, x, teacher, *, scale):
        return torch.dropout(x @ w - x @ teacher, 0.5, True).sum() * scale

    w, x, sharded = torch.ones(4, 4), torch.ones(6, 4), cf.shard(batch=P("dp"))
    forward, backward = (
        cf.explain(runner(sharded(fn)), w, x, w, scale=2, seed=1, mesh=cf.Mesh(dp=2)) for runner in (cf.jit, cf.grad)
    )
    assert (forward.model_flops, forward.bytes_sent) == (2 * 2 * 6 * 16, 4)
    assert backward.bytes_sent == w.nbytes and [leaf.argument for leaf in backward.leaves] == [
        "params",
        "batch",
        "rest",
    ]
    assert [leaf.gradient for leaf in (*forward.leaves[:1], *backward.leaves)] == [None, "whole", None, None]


@torch.library.custom_op("explained::odd", mutates_args=())
def odd(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


odd.register_fake(torch.empty_like)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_in_every_form(tmp_path):
    name = "<b onclick='x'>$title & <!-- <script> \x1b[2J<"
    fn = cf.shard(lambda params, x: (odd(x) @ params[f"{name}/script>"]).sum(), batch=P(name))
    found = cf.explain(
        cf.value_and_grad(fn, mesh=cf.Mesh(**{name: 2})), {f"{name}/script>": torch.ones(2, 2)}, torch.ones(4, 2)
    )
    for ending in ("html", "json", "txt"):
        found.save(tmp_path / f"plan.{ending}")
    page = Page((tmp_path / "plan.html").read_text("utf-8"))
    assert "b" not in page.tags and page.tags.count("script") == 2 and f"{name}/script>" in page.texts
    assert page.attributes.isdisjoint({"onclick", "src", "href"})
    assert f"{name}/script>" in json.loads(next(text for text in page.texts if text.startswith('{"seconds')))["names"]
    assert Page(found._repr_html_()).tags == ["iframe"]
    assert json.loads((tmp_path / "plan.json").read_text())["leaves"][0]["path"] == f"{name}/script>"
    assert "\x1b" not in (text := (tmp_path / "plan.txt").read_text()) and f"explained::odd at {__file__}" in text


def test_layers_share_their_rows_in_print():
    text = str(explained({"pp": 2, "dp": 2}, cf.zero, cf.pipeline(microbatches=2)))
    assert re.search(r"layers/\* +float32\[64, 64\] +whole by stage +P\('dp', None\) by stage +same +same +4 ", text)
    assert "layers/1" not in text and "rank 1  .  F0 B0--- F1 B1---" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2}, "from 0 to 1"),
        ({"rank": -1}, "from 0 to 1"),
        ({"rank": True}, "from 0 to 1"),
        ({"cluster": "h101"}, "'h101' is none of these"),
        ({"cluster": Path("absent.json")}, "Cannot read the cluster"),
        ({"cluster": cluster("h100", gpus=1)}, "only 1 devices"),
        ({"mesh": {"dp": 2}}, "takes a Mesh"),
        ({"mesh": cf.Mesh(dp=10**9)}, "at most"),
        ({"mesh": cf.Mesh(tp=2)}, "no axis 'dp'"),
        ({"times": {"block/*": 1}}, "match nothing"),
        ({"times": {"layers/*": -1}}, "must be the seconds"),
        ({"times": 3}, "maps globs"),
        ({"ranks": 1}, "no option 'ranks'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(cf.Error, match=message):
        explained({"dp": 2}, cf.zero, **options)


def test_a_function_that_no_runner_runs_is_refused():
    with pytest.raises(cf.Error, match=r"cf\.jit\(fn"):
        cf.explain(cf.zero(chain), *chain_arguments())
