"""`cf.profile`. Where a test needs exact times, its ops move a clock of its own."""

import functools
import json
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import (
    MEGATRON,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    mlp_batch,
    mlp_loss,
    mlp_params,
    on_mesh,
    peak_bytes,
    stack,
    step_programs,
    train,
)
from simulator import simulate

import colofunc as cf
from colofunc.api.compiled import profiler
from colofunc.planner.forecast import Forecast
from colofunc.planner.profiling import clocks, recording

NOW = [0.0]


@torch.library.custom_op("profiling_test::spend", mutates_args=())
def spend(x: torch.Tensor, seconds: float) -> torch.Tensor:
    NOW[0] += seconds
    return x.clone()


spend.register_fake(lambda x, seconds: torch.empty_like(x))
spend.register_autograd(
    lambda context, grad: (spend(grad, 2 * context.seconds), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seconds", inputs[1]),
)
cf.register_rule(spend, (["ab"], ["ab"]))


def scripted_run(**options):
    """A microbatch takes 1 and 10 seconds forward in the two layers, of which the second is computed again."""

    def loss(params, tokens):
        x = spend(tokens.double() @ params["layers"][0], 1.0)
        return cf.remat(lambda w, x: spend(x @ w, 10.0).square())(params["layers"][1], x).sum()

    def slow_update(grads, state, params):
        return {"layers": [spend(x, 50.0) * 0 for x in grads["layers"]]}, state

    optimizer = mock.Mock(init=lambda params: (), update=slow_update, spec=["init", "update"])
    step, tokens = cf.train_step(cf.accumulate(loss, microbatches=2), optimizer), torch.ones(4, 3, dtype=torch.int64)
    state = step.init({"layers": [torch.ones(3, 5).double(), torch.ones(5, 2).double()]}, tokens)
    with cf.profile(**options) as found:
        for _ in range(3):
            NOW[0] += 14
            state, _ = step(state, tokens)
    return found


def check_scripted(found):
    means = {name: spread.mean for name, spread in found.times.items()}
    own = {"forward": 22, "backward": 44, "recompute": 20, "optimizer": 100, "waiting": 0, "outside": 14}
    assert means == pytest.approx(own | {"compute": 86, "step": 200})
    assert found.layers == {"layers/0": pytest.approx((1, 2)), "layers/1": pytest.approx((10, 20))}
    assert (found.steps, found.tokens_per_second, found.rows_per_second) == pytest.approx((2, 12 / 200, 4 / 200))
    assert found.model_flops == 2 * 4 * (2 * 3 * 5 + 3 * 5 * 2)


@pytest.mark.parametrize("ops", [False, True])
def test_each_second_goes_to_its_phase_and_layer(ops):
    with mock.patch.object(clocks.HostClock, "mark", staticmethod(lambda: NOW[0])):
        found = scripted_run(peak=4.8, ops=ops)
        assert scripted_run(tokens=1000).tokens_per_second == pytest.approx(5)
    check_scripted(found)
    assert found.utilisation == pytest.approx(0.5)
    assert "model FLOP utilisation 50.0%" in str(found)
    assert json.loads(found.to_json())["times"]["optimizer"]["most"] == pytest.approx(100)


def test_a_gpu_is_timed_by_events_and_waited_for_only_at_the_end():
    log = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = NOW[0]
            log.append("record")

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, later):
            assert "wait" in log
            return (later.at - self.at) * 1e3

    with (
        mock.patch.object(recording, "clock_for", clocks.CudaClock),
        mock.patch.multiple(torch.cuda, Event=Event, synchronize=lambda _: log.append("wait"), current_stream=str),
    ):
        check_scripted(scripted_run())
        by_layer, log[:] = list(log), []
        scripted_run(ops=True)
    assert by_layer[by_layer.index("wait") :] == ["wait", "record", "wait"]
    assert by_layer.count("record") < log.count("record")


def slices_of(path):
    """By rank and thread, once it is clear that they nest, as Perfetto needs them to."""
    events, threads = json.loads(Path(path).read_text())["traceEvents"], defaultdict(list)
    ranks = {x["pid"]: int(x["args"]["name"].split()[1]) for x in events if x["name"] == "process_name"}
    names = {(x["pid"], x["tid"]): x["args"]["name"] for x in events if x["name"] == "thread_name"}
    for event in events:
        if event["ph"] == "X":
            threads[event["pid"], event["tid"]].append(event)
    found = defaultdict(list)
    for (process, thread), own in threads.items():
        ends = []
        for event in own:
            ends = [end for end in ends if end > event["ts"]]
            assert event["ts"] >= 0 and all(event["ts"] + event["dur"] <= end for end in ends)
            ends.append(event["ts"] + event["dur"])
        found[ranks[process], names[process, thread]] += own
    return found


PLANS = {
    "zero and remat": ({"dp": 2}, functools.partial(gpt_loss, block=cf.remat(gpt_block)), [cf.zero(stage=3)]),
    "pipeline and tensor": ({"pp": 2, "tp": 2}, gpt_loss, [cf.shard(params=MEGATRON), cf.pipeline(microbatches=2)]),
    "offload": ({"dp": 1}, gpt_loss, [cf.zero(offload="cpu")]),
}


@pytest.mark.parametrize("name", PLANS)
def test_results_stay_as_they_are_and_all_ranks_get_one_report(name, tmp_path):
    (sizes, loss, transforms), params, batches = PLANS[name], gpt_params(2), [gpt_batch(seed) for seed in range(3)]

    def work(mesh):
        step = cf.train_step(stack(loss, *transforms), cf.optim.adamw(1e-2), mesh=mesh)
        plain = train(step, params, batches)
        with cf.profile(trace=tmp_path / "trace.json", cluster="a100") as found:
            watched = train(step, params, batches)
        torch.testing.assert_close(watched, plain, rtol=0, atol=0)
        return found

    found, *others = simulate(sizes, work, alike=True)
    assert all(other.to_json() == found.to_json() for other in others)
    tokens, width, hidden = 7 * 5, 12, 25
    assert found.model_flops == 6 * tokens * (2 * (4 * width**2 + 2 * width * hidden + 2 * 5 * width) + 11 * width)
    assert found.utilisation == pytest.approx(found.model_flops / found.times["step"].most / 19.5e12 / len(found.ranks))
    assert (found.steps, bool(found.times["recompute"].least)) == (2, "remat" in name)
    assert found.times["waiting"].least > 0

    slices = slices_of(tmp_path / "trace.json")
    for rank in range(len(found.ranks)):
        names = {event["name"] for event in slices[rank, "compute"]}
        assert {"step 2", "optimizer", "other call", f"layers/{rank // 2} backward"} <= names
        assert slices[rank, "in flight"]
    assert ("F1 of stage 1" in names) == ("pp" in sizes)

    step = cf.train_step(stack(loss, *transforms), cf.optim.adamw(1e-2), mesh=cf.Mesh("cpu", **sizes))
    slower = {layer: (1e6 * forward, 1e6 * backward) for layer, (forward, backward) in found.layers.items()}
    assert Forecast(step, (params, batches[0]), times=slower).seconds >= sum(slower["layers/0"])


def test_live_tensors_are_those_that_the_program_holds_at_its_peak():
    def loss(params, x):
        hidden = (x @ params["up"]).tanh()  # the largest tensor
        return (hidden @ params["down"]).sum()

    params, x = {"up": torch.ones(4, 64), "down": torch.ones(64, 2)}, torch.ones(100, 4)
    step = cf.train_step(loss, cf.optim.adamw(1e-2))
    state = step.init(params, x)
    with cf.profile() as found:
        step(state, x)
    assert found.steps == 1 and found.tokens_per_second is None and found.utilisation is None
    assert found.peak_bytes == sum(found.by_kind.values()) == sum(each.bytes for each in found.tensors)
    on_meta = peak_bytes(step_programs({}, step, params, x)[0])
    assert found.peak_bytes - on_meta in (0, 8, 16)  # the caller still has the state's counters
    assert found.by_kind["parameters"] == 4 * (4 * 64 + 64 * 2) == found.by_kind["optimizer"] // 64 * 32
    largest = next(each for each in found.tensors if each.kind == "activations")
    assert (largest.bytes, largest.shape) == (100 * 64 * 4, (100, 64))
    assert largest.source.endswith(f"{__file__}:{loss.__code__.co_firstlineno + 1}")
    assert {"up", "down"} <= {each.source for each in found.tensors}


def test_a_slow_rank_shows_on_one_clock_whatever_the_hosts_clocks_say(tmp_path):
    def work(mesh):
        def clock(real=time.perf_counter):
            return real() + 1000 * cf.rank()

        step = cf.train_step(cf.zero(mlp_loss, stage=1), cf.optim.sgd(0.1), mesh=mesh)
        state = step.init(mlp_params(), mlp_batch())
        with (
            mock.patch.object(clocks, "time", mock.Mock(perf_counter=clock)),
            mock.patch.object(clocks.HostClock, "mark", staticmethod(clock)),
            cf.profile(trace=tmp_path / "trace.json") as found,
        ):
            for _ in range(2):
                time.sleep(0.5 * cf.rank())
                state, _ = step(state, mlp_batch())
        return found

    times = on_mesh({"dp": 2}, work)[0].times
    assert (times["waiting"].most_rank, times["outside"].most_rank) == (0, 1)
    assert times["outside"].most >= 0.5 and times["waiting"].most > 0.25
    slices = slices_of(tmp_path / "trace.json")
    early, late = (next(x for x in slices[rank, "compute"] if x["name"] == "step 1") for rank in range(2))
    assert early["ts"] + 0.25e6 < late["ts"] < early["ts"] + early["dur"] + 0.25e6


def test_gradients_and_updates_in_calls_of_their_own_make_one_step():
    step, gradient = cf.train_step(mlp_loss, cf.optim.sgd(0.1)), cf.grad(mlp_loss)
    state = step.init(mlp_params(), mlp_batch())
    with cf.profile() as training:
        for _ in range(3):
            state = step.apply_gradients(state, gradient(state.params, mlp_batch()))
    with cf.profile() as evaluating:
        cf.jit(mlp_loss)(mlp_params(), mlp_batch())
    assert training.steps == 2 and training.times["optimizer"].most > 0
    assert (evaluating.model_flops, evaluating.times["backward"].most) == (2 * 5 * (3 * 5 + 5 * 2), 0)


def test_a_long_block_stops_recording_and_says_so():
    run = cf.jit(mlp_loss)
    with mock.patch.object(recording, "MOST_MARKS", 20), pytest.warns(match="fewer steps"), cf.profile() as found:
        losses = [run(mlp_params(), mlp_batch()) for _ in range(20)]
    assert 0 < found.steps < 10 and len(set(map(float, losses))) == 1


@pytest.mark.parametrize(
    "options",
    [{"peak": 0}, {"peak": "h100"}, {"tokens": float("nan")}, {"trace": 3}, {"ops": 1}, {"cluster": "abacus"}],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(cf.Error, match=next(iter(options))):
        cf.profile(**options)


def test_misuse_is_refused_and_leaves_profiling_off(monkeypatch):
    with pytest.raises(cf.Error, match="already running"), cf.profile() as unfinished, cf.profile():
        pass
    with pytest.raises(cf.Error, match="only once"):
        _ = unfinished.times
    with pytest.raises(cf.Error, match="nothing ran"), cf.profile():
        pass
    monkeypatch.setenv("COLOFUNC_DEBUG_NANS", "1")
    with pytest.raises(cf.Error, match="Unset it"), cf.profile():
        pass
    assert profiler.get() is None


def test_a_trace_that_cannot_be_written_fails_on_all_ranks_and_keeps_the_report(tmp_path):
    def work(mesh):
        with pytest.raises(cf.Error, match="Cannot write"), cf.profile(trace=tmp_path / "no" / "trace.json") as found:
            cf.grad(cf.zero(mlp_loss), mesh=mesh)(mlp_params(), mlp_batch())
        return found.steps

    assert simulate({"dp": 2}, work) == [1, 1]
