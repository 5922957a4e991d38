"""Every schedule, carried out: under NCCL's rules in the simulator, and on real ranks."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from harness import (
    MEGATRON,
    assert_close,
    bytes_sent,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    gradient_programs,
    on_mesh,
    peak_bytes,
    stack,
    starts,
    torch_train,
    torch_value_and_grad,
    train,
)
from simulator import simulate

import colofunc as cf
from colofunc.core.program import Start, Wait

NAMES = ["gpipe", "1f1b", "interleaved", "zb-h1", "zb-h2", "zb-v", "dualpipe-v", "search"]
MATMULS = (torch.mm, torch.bmm, torch.addmm, torch.Tensor.addmm_)


def assert_same_gradients(sizes, loss, plain, *args):
    for found in simulate(sizes, lambda mesh: cf.unshard(cf.value_and_grad(loss, mesh=mesh)(*args)), alike=True):
        assert_close(found, torch_value_and_grad(plain, *args))


@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 2), (2, 5), (3, 2)])
@pytest.mark.parametrize("name", NAMES)
def test_every_schedule_at_any_count(name, ranks, microbatches):
    loss = cf.pipeline(gpt_loss, microbatches=microbatches, schedule=name)
    assert_same_gradients({"pp": ranks}, loss, gpt_loss, gpt_params(layers=2), gpt_batch())


@pytest.mark.parametrize(
    "others",
    [
        [cf.pipeline(microbatches=2, schedule="zb-v"), cf.zero(stage=2), cf.accumulate(microbatches=2)],
        [cf.pipeline(microbatches=3, schedule="interleaved", chunks=3), cf.zero(keep="step"), cf.remat],
        [cf.pipeline(microbatches=3, schedule="search", chunks=2), cf.zero(), cf.shard(params=MEGATRON)],
    ],
)
def test_schedules_compose(others):
    loss = stack(lambda params, batch: gpt_loss(params, batch, cf.remat(gpt_block)), *others)
    assert_same_gradients({"pp": 2, "dp": 2, "tp": 2}, loss, gpt_loss, gpt_params(layers=2), gpt_batch())


def own_schedule(ranks, microbatches):
    return cf.schedules.split_backward(cf.schedules.place([*range(ranks), 0], microbatches))


def test_training_and_evaluation_at_changing_shapes_on_real_ranks():
    def plain(params, batch):
        return gpt_loss({**params, "position": params["position"][: batch["tokens"].shape[1]]}, batch)

    params, batches = gpt_params(layers=2), [gpt_batch(0), gpt_batch(1, rows=3, length=2), gpt_batch(2)]

    def work(mesh, schedule):
        loss = cf.pipeline(plain, microbatches=3, schedule=schedule)
        step = cf.train_step(loss, cf.optim.adamw(1e-2), mesh=mesh)
        trained = train(step, params, batches)
        state = step.init(params, batches[0])
        homes = [x.data_ptr() for x in cf.local(state.params)["layers"][0].values() if isinstance(x, torch.Tensor)]
        value = cf.jit(loss)(state.params, batches[1])
        state, _ = step(state, batches[1])
        assert homes == [
            x.data_ptr() for x in cf.local(state.params)["layers"][0].values() if isinstance(x, torch.Tensor)
        ]
        return trained, value

    for found in on_mesh({"pp": 2}, lambda mesh: [work(mesh, schedule) for schedule in ("zb-v", own_schedule)]):
        assert_close(found, [(torch_train(plain, params, batches), plain(params, batches[1]))] * 2)


def test_aux_comes_back_from_every_stage_as_on_one_device():
    def plain(params, batch):
        hidden = [batch]
        for weight in params:
            hidden.append(cf.stage_boundary(torch.tanh(hidden[-1] @ weight)))
        return hidden[-1].square().mean(), {"hidden": hidden, "most": hidden[1].amax(), "signs": (hidden[2] > 0).sum(0)}

    args = list(torch.randn(4, 3, 3, dtype=torch.float64)), torch.randn(7, 3, dtype=torch.float64)
    loss = cf.pipeline(plain, microbatches=3, schedule="zb-v")
    for found in simulate({"pp": 2}, lambda mesh: cf.unshard(cf.grad(loss, mesh=mesh, has_aux=True)(*args))):
        assert_close(found, torch.func.grad(plain, has_aux=True)(*args))


def test_a_convolution_has_a_weight_gradient_of_its_own():
    def plain(params, x):
        for weight, bias in params:
            x = torch.tanh(F.conv1d(x, weight, bias, padding=1))
        return x.square().mean()

    params = [(torch.randn(2, 2, 3, dtype=torch.float64), torch.randn(2, dtype=torch.float64)) for _ in range(3)]
    loss, x = cf.pipeline(plain, microbatches=2, schedule="zb-h1"), torch.randn(4, 2, 5, dtype=torch.float64)
    assert_same_gradients({"pp": 2}, loss, plain, params, x)
    masks = [
        each.args[-1] for program in gradient_programs({"pp": 2}, loss, params, x) for each in program.instructions
    ]
    assert Counter(mask for mask in masks if mask in ((True, False, False), (False, True, True))) == {
        (True, False, False): 2 * 2,
        (False, True, True): 3 * 2,
    }


def chain(params, x):
    for weight in params:
        x = torch.tanh(x @ weight)
    return x.square().mean()


def chain_programs(sizes, *transforms, layers=8, width=64, rows=1 << 16):
    params = [torch.empty(width, width, device="meta") for _ in range(layers)]
    return gradient_programs(sizes, stack(chain, *transforms), params, torch.empty(rows, width, device="meta"))


@pytest.mark.parametrize("name", NAMES)
def test_no_matmul_runs_twice_and_the_stages_are_even(name):
    programs = chain_programs({"pp": 2}, cf.pipeline(microbatches=4, schedule=name))
    counts = [sum(each.call in MATMULS for each in program.instructions) for program in programs]
    assert counts == [4 * (3 * 4 - 1), 4 * 3 * 4]  # the batch needs no gradient


def test_the_input_gradient_is_sent_before_the_weights_gradients_are_computed():
    def matmuls_before_the_first_send(name):
        instructions = chain_programs({"pp": 2}, cf.pipeline(microbatches=4, schedule=name))[1].instructions
        sends = (isinstance(each.call, Start) and each.args[0] for each in instructions)
        return sum(each.call in MATMULS for each in instructions[: next(i for i, sent in enumerate(sends) if sent)])

    assert matmuls_before_the_first_send("zb-h1") == 4 + 4
    assert matmuls_before_the_first_send("1f1b") > 4 + 4


def test_a_send_is_not_waited_for_before_the_next_action():
    instructions = chain_programs({"pp": 2}, cf.pipeline(microbatches=4, schedule="gpipe"))[0].instructions
    start = next(index for index, each in enumerate(instructions) if isinstance(each.call, Start))
    wait = next(index for index, each in enumerate(instructions) if isinstance(each.call, Wait))
    assert sum(each.call in MATMULS for each in instructions[start:wait]) >= 4


@pytest.mark.parametrize(("name", "held"), [("gpipe", 16), ("1f1b", 4), ("zb-h1", 4), ("zb-h2", 7)])
def test_rank_0_holds_the_microbatches_that_its_schedule_says(name, held):
    def peak(layers):
        return peak_bytes(chain_programs({"pp": 4}, cf.pipeline(microbatches=16, schedule=name), layers=layers)[0])

    one = (1 << 16) // 16 * 64 * 4  # a layer's output for one microbatch
    assert held - 0.1 < (peak(16) - peak(8)) / (2 * one) < held + 1.1  # between B and W a gradient is held too


def test_zero_keeps_whole_weights_for_an_action_or_for_the_step():
    size = 16 * 2048 * 2048 * 4 // 2  # of one stage's weights
    action, step = (
        chain_programs(
            {"pp": 2, "dp": 4}, cf.pipeline(microbatches=4), cf.zero(keep=keep), layers=16, width=2048, rows=16
        )[-1]
        for keep in ("action", "step")
    )
    assert bytes_sent(action) == pytest.approx(4 * 3 * size * 3 / 4, rel=0.01)
    assert bytes_sent(step) == pytest.approx(2 * size * 3 / 4, rel=0.01)
    assert peak_bytes(action) < 0.65 * peak_bytes(step)


def test_the_cut_counts_the_head():
    params = [torch.empty(64, 64, device="meta") for _ in range(6)] + [torch.empty(64, 384, device="meta")]
    first, last = gradient_programs(
        {"pp": 2}, cf.pipeline(chain, microbatches=2), params, torch.empty(8, 64, device="meta")
    )
    assert [bool(register) for register in first.inputs[:7]] == [True] * 6 + [False]
    assert [bool(register) for register in last.inputs[:7]] == [False] * 6 + [True]


def test_stacked_layers_are_refused():
    loss = cf.pipeline(lambda params, x: chain(params["layers"], x), microbatches=2)
    with pytest.raises(cf.Error, match=r"stack several layers.*\n  layers  float32\[4, 3, 3\]\n.*unbind"):
        gradient_programs({"pp": 2}, loss, {"layers": torch.ones(4, 3, 3)}, torch.ones(4, 3))


def test_a_forward_only_schedule_evaluates_and_refuses_to_train():
    args, loss = (gpt_params(layers=2), gpt_batch()), cf.pipeline(gpt_loss, microbatches=3, schedule="forward-only")
    assert_close(simulate({"pp": 2}, lambda mesh: cf.jit(loss, mesh=mesh)(*args)), [gpt_loss(*args)] * 2)
    with pytest.raises(cf.Error, match="no backward pass"):
        gradient_programs({"pp": 2}, loss, *args)


def test_aux_may_mix_rows_with_a_statistic_of_the_whole_batch():
    def plain(params, x):
        first = torch.tanh(x @ params[0])
        last = torch.tanh(first @ params[1])
        return last.square().mean(), [first.std(), first - first.mean(0), first / last.amax(), last @ first.T]

    args = list(torch.randn(2, 3, 3, dtype=torch.float64)), torch.randn(7, 3, dtype=torch.float64)
    loss = cf.pipeline(plain, microbatches=3, schedule="zb-h1")

    def work(mesh):
        return cf.unshard((cf.grad(loss, mesh=mesh, has_aux=True)(*args), cf.jit(loss, mesh=mesh)(*args)))

    for found in simulate({"pp": 2}, work, alike=True):
        assert_close(found, (torch.func.grad(plain, has_aux=True)(*args), plain(*args)))


def test_microbatches_that_an_op_joins_again_are_reported():
    args = list(torch.randn(2, 3, 3, dtype=torch.float64)), torch.randn(4, 3, dtype=torch.float64)
    with pytest.warns(UserWarning, match=r"test_pipeline_schedules.py.*whole batch at once"):
        found = cf.grad(cf.accumulate(lambda params, x: chain(params, x.roll(1, 0)), microbatches=2))(*args)
    assert_close(cf.unshard(found), torch.func.grad(chain)(*args))


def test_a_cut_just_before_a_matmul_leaves_its_backward_beside_its_weight():
    def loss(params, x):
        for weight in params:
            x = torch.nn.functional.linear(x, weight).tanh()
        return x.sum()

    params = [torch.empty(rows, 64, device="meta") for rows in (64, 64, 64, 512)]
    programs = gradient_programs({"pp": 2}, cf.pipeline(loss, microbatches=2), params, torch.ones(4, 3, 64))
    sent = [part.shape for program in programs for each in starts(program) for part in each.call.parts]
    assert {torch.Size(shape).numel() for shape in sent} == {1, 2 * 3 * 64}
