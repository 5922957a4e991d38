import functools
from unittest import mock

import optree
import pytest
import torch
import torch.nn.functional as F
from harness import (
    MEGATRON,
    assert_close,
    bytes_sent,
    count_collectives,
    gpt_batch,
    gpt_block,
    gpt_loss,
    gpt_params,
    gradient_programs,
    mlp_batch,
    mlp_loss,
    mlp_params,
    normal,
    on_mesh,
    peak_bytes,
    run_on_meta,
    stack,
    step_programs,
    torch_train,
    torch_value_and_grad,
    train,
)
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.planner import traffic
from colofunc.runtime import narrow
from colofunc.runtime.mailbox import Outbox
from colofunc.runtime.transport import Pairwise, Transport

BF16, FP16, E4M3, E5M2 = DTYPES = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
DP, TP = cf.shard(batch=P("dp")), cf.shard(params=MEGATRON)


def flat(tree):
    return torch.cat([x.flatten() for x in optree.tree_leaves(tree)])


def error(found, expected):
    return ((flat(found) - flat(expected)).norm() / flat(expected).norm()).item()


def gradients(sizes, loss, params, batch, **how):
    return simulate(sizes, lambda mesh: cf.unshard(cf.grad(loss, mesh=mesh)(params, batch)), alike=True, **how)


def sent(sizes, loss, params, batch):
    return sum(map(bytes_sent, gradient_programs(sizes, loss, params, batch)))


def rounded(x, dtype):
    scale = 1 if dtype == BF16 else x.abs().max() / torch.finfo(dtype).max
    return (x / scale).to(dtype).to(x.dtype) * scale


def dot(w, batch):
    """Its gradient is the sum of the rows."""
    return (w * batch).sum()


@pytest.mark.parametrize("transport", [Transport, Pairwise])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_term_is_rounded_once_and_the_sum_once(dtype, transport):
    rows = normal(3, 8) * 1e-9  # below the range of all but bf16
    pieces = []
    for owner, terms in enumerate(rows.split([3, 3, 2], dim=1)):
        total = sum(term if rank == owner else rounded(term, dtype) for rank, term in enumerate(terms))
        pieces.append(rounded(total, dtype))
    found = gradients({"dp": 3}, stack(dot, DP, cf.compress(dtype=dtype)), normal(8), rows, transport=transport)
    assert all(torch.equal(each, found[0]) for each in found)
    torch.testing.assert_close(found[0], torch.cat(pieces), rtol=1e-12, atol=0)


def test_small_terms_survive_the_sum():
    rows = torch.tensor([256.0, *[1] * 6], dtype=BF16)[:, None].repeat(1, 7)  # in bf16, 256 + 1 is 256
    loss = stack(dot, cf.zero(stage=2), cf.compress(dtype=E4M3))
    assert gradients({"dp": 7}, loss, torch.ones(7, dtype=BF16), rows)[0].tolist() == [262] * 7


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_empty_pieces_and_overflows_arrive_as_such(dtype):
    tensors = [
        torch.zeros(3),
        torch.ones(0, 2),
        *(torch.tensor([1, bad]) for bad in (torch.inf, -torch.inf, torch.nan)),
    ]
    found = [torch.ones_like(x) for x in tensors]
    narrow.unpack(narrow.packed(tensors, dtype), found, dtype)
    assert not found[0].any() and not any(x.isfinite().all() for x in found[2:])


STACKS = {
    "zero-3": ({"dp": 3}, [cf.zero()], "dp"),
    "accumulated": ({"dp": 2}, [cf.zero(stage=2), cf.accumulate(microbatches=2)], "dp"),
    "tensor parallel": ({"tp": 2}, [TP], "tp"),
    "ulysses": ({"cp": 2}, [cf.shard(batch=P(None, "cp"), attention="ulysses")], "cp"),
    "pipeline": ({"pp": 3}, [cf.pipeline(microbatches=4, schedule="zb-h1")], "pp"),
    "all": ({"pp": 2, "dp": 2, "tp": 2}, [TP, cf.zero(), cf.pipeline(microbatches=2), cf.remat], ("pp", "dp", "tp")),
}


@pytest.mark.parametrize("name", STACKS)
def test_gradients_are_near_and_bytes_are_saved(name, monkeypatch):
    monkeypatch.setattr(traffic, "_scale", lambda part: 0)  # the bound is on elements, of which a leaf here has few
    sizes, transforms, axis = STACKS[name]
    plain, params, batch = stack(gpt_loss, *transforms), gpt_params(2, length=6), gpt_batch(rows=8, length=6)
    loss = cf.compress(plain, axis=axis, dtype=FP16)
    found = gradients(sizes, loss, params, batch)
    assert all(torch.equal(flat(each), flat(found[0])) for each in found)
    assert 1e-6 < error(found[0], torch_value_and_grad(gpt_loss, params, batch)[1]) < 5e-3
    # remat keeps the second stage's input split over tp, and gathers it unrounded so as to change no number.
    exact = batch["tokens"].numel() * params["embed"][0].nbytes * (name == "all")
    assert sent(sizes, loss, params, batch) - exact < 0.26 * (sent(sizes, plain, params, batch) - exact)


def test_recomputation_rounds_as_the_forward_pass_did():
    def found(loss):
        loss = stack(loss, TP, cf.zero(), cf.compress(axis=("dp", "tp"), dtype=E4M3))
        return gradients({"dp": 2, "tp": 2}, loss, gpt_params(layers=1), gpt_batch())[0]

    blocks = functools.partial(gpt_loss, block=cf.remat(gpt_block))
    assert_close([found(blocks), found(cf.remat(gpt_loss))], [found(gpt_loss)] * 2)


def test_only_the_chosen_axes_and_kinds_are_touched():
    sizes, plain = {"dp": 2, "tp": 2}, stack(gpt_loss, TP, cf.zero())

    @functools.cache
    def traffic(*transforms):
        return bytes_sent(gradient_programs(sizes, stack(plain, *transforms), gpt_params(1), gpt_batch(), ranks=[0])[0])

    def saved(*transforms):
        return traffic() - traffic(*transforms)

    def only(axis, kind):
        return cf.compress(axis=axis, dtype=BF16, only=kind)

    assert saved(only("dp", "activations")) == saved(only("tp", ["weights", "gradients"])) == 0
    parts = [only("dp", "weights"), only("dp", "gradients"), only("tp", "activations")]
    assert all(saved(part) > 0 for part in parts)
    assert sum(map(saved, parts)) == saved(*parts) == saved(cf.compress(axis=["dp", "tp"], dtype=BF16))
    both = cf.compress(dtype=BF16), cf.compress(dtype=E5M2)
    assert saved(*both) == saved(*both[::-1]) == saved(both[1])


@pytest.mark.parametrize("stage", [1, 3])
def test_the_state_stays_exact(stage):
    def work(mesh):
        loss = stack(dot, cf.zero(stage=stage), cf.compress(dtype=E4M3))
        return train(cf.train_step(loss, cf.optim.sgd(1e-6), mesh=mesh), normal(6), [torch.ones(2, 6).double()] * 2)[1]

    assert_close(simulate({"dp": 2}, work), [normal(6) - 4e-6] * 2)


def test_the_state_stays_exact_where_the_update_shares_a_gather():
    """The moments are split in another order than the weights, so the update's piece comes from the whole weight."""
    zeros = cf.zero(axis="dp", stage=1), cf.zero(axis="dq", stage=3)
    loss = stack(lambda w, x: (x @ w).square().sum(), *zeros, cf.compress(axis="dq", dtype=BF16))

    def work(mesh):
        return train(cf.train_step(loss, cf.optim.adamw(0.0), mesh=mesh), normal(6, 4), [normal(6, 6)])[1]

    assert all(torch.equal(w, normal(6, 4)) for w in simulate({"dp": 2, "dq": 3}, work, alike=True))


def test_zero_still_frees_gathered_weights_and_no_step_reads_a_number():
    def program(*transforms):
        step = cf.train_step(stack(gpt_loss, cf.zero(), *transforms), cf.optim.adamw(1))
        return step_programs({"dp": 4}, step, gpt_params(3, head_width=128, device="meta"), gpt_batch(), ranks=[0])[0]

    assert peak_bytes(program(cf.compress(dtype=E4M3))) == peak_bytes(program())
    pieces = [torch.empty(4, device="meta")]
    narrow.unpack(narrow.packed(pieces, E4M3), pieces, E4M3)


def test_real_ranks_send_a_quarter_of_the_bytes():
    def work(mesh):
        sizes, send = [], Outbox.send

        def counted(self, tensors):
            sizes[-1] += sum(x.nbytes for x in tensors)
            return send(self, tensors)

        with mock.patch.object(Outbox, "send", counted):
            for loss in (DP(dot), stack(dot, DP, cf.compress(dtype=E4M3))):
                sizes.append(0)
                grad = cf.local(cf.grad(loss, mesh=mesh)(torch.ones(5001), normal(2, 5001).float()))
        return sizes[1] / sizes[0], grad

    (ratio, first), (_, second) = on_mesh({"dp": 2}, work)
    assert 0.25 < ratio < 0.251 and torch.equal(first, second)
    assert error(first, normal(2, 5001).sum(0)) < 0.04


def lookup_loss(params, batch):
    """Two lookups in one table, with repeated, negative and padding indices."""
    x = F.embedding(batch["tokens"], params["table"], padding_idx=1) + params["table"][-batch["tokens"][:, :1]]
    return F.cross_entropy(((x @ params["mix"]).tanh() @ params["head"]).flatten(0, 1), batch["targets"].flatten())


def lookup_params(rows=601, width=4):
    return {"table": normal(rows, width), "mix": normal(width, 5), "head": normal(5, 11)}


def table(*axes):
    return cf.shard(params={"table": P(*axes)})


LOOKUPS = {
    "uneven": ({"dp": 3}, [DP], 7, 601),
    "a rank with no rows": ({"dp": 4}, [DP], 3, 601),
    "split by rows": ({"dp": 2}, [cf.zero()], 7, 601),
    "rows over tp": ({"dp": 2, "tp": 2}, [cf.zero(), table("tp")], 4, 1202),
    "microbatches": ({"dp": 2}, [DP, cf.accumulate(microbatches=3), cf.remat], 7, 601),
    "chunks": ({"dp": 2}, [cf.zero(stage=2), cf.accumulate(microbatches=2, per_microbatch=True)], 8, 601),
    "two axes": ({"dp": 2, "cp": 2}, [cf.shard(batch=P(("dp", "cp")))], 7, 601),
    "columns over tp": ({"dp": 2, "tp": 2}, [cf.zero(stage=2), table(None, "tp")], 7, 601),
    "pipeline": ({"pp": 2, "dp": 2}, [cf.zero(), cf.pipeline(microbatches=2, schedule="zb-h1")], 8, 601),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_touched_rows_are_exact_and_fewer(name):
    sizes, transforms, rows, vocabulary = LOOKUPS[name]
    params, batch = lookup_params(vocabulary), gpt_batch(rows=rows)
    plain = stack(lookup_loss, *transforms)
    loss = cf.compress(plain, embeddings=True)
    found = gradients(sizes, loss, params, batch)
    assert_close(found[0], torch_value_and_grad(plain, params, batch)[1])
    assert all(torch.equal(flat(each), flat(found[0])) for each in found)
    params = lookup_params(vocabulary * 11)
    dense = sent(sizes, plain, params, batch) - sent(sizes, cf.freeze(plain, params="table"), params, batch)
    assert sent(sizes, plain, params, batch) - sent(sizes, loss, params, batch) > 0.95 * dense


def test_a_rank_gets_only_its_columns_of_the_rows():
    params, batch = lookup_params(25), gpt_batch(rows=2, length=3)  # 25 rows are too uneven, so zero splits columns
    plain = cf.zero(lookup_loss, stage=2)
    loss = cf.compress(plain, embeddings=True)
    assert count_collectives(gradient_programs({"dp": 2}, loss, params, batch)[0])["all_to_all"] == 2
    assert_close(gradients({"dp": 2}, loss, params, batch), [torch_value_and_grad(plain, params, batch)[1]] * 2)


def test_under_mixed_precision_rows_are_still_exact_and_an_overflow_still_shows():
    params, batch = optree.tree_map(torch.Tensor.float, lookup_params()), gpt_batch()
    plain = stack(lookup_loss, DP, cf.precision(compute=BF16))
    rows = cf.compress(plain, embeddings=True)
    assert sent({"dp": 2}, rows, params, batch) < sent({"dp": 2}, plain, params, batch) / 5
    torch.testing.assert_close(*(gradients({"dp": 2}, loss, params, batch) for loss in (rows, plain)))

    def work(mesh):
        loss = stack(dot, cf.zero(), cf.compress(dtype=E4M3), cf.precision(compute=FP16, loss_scale=1.0))
        step, batch = cf.train_step(loss, cf.optim.sgd(1), mesh=mesh), torch.tensor([[1, 1], [torch.inf, 1]])
        return step(step.init(torch.ones(2), batch), batch)[1]["skipped"].item()

    assert simulate({"dp": 2}, work) == [True, True]


def test_rows_train_as_the_dense_gradient_does():
    batches = [gpt_batch(seed) for seed in range(3)]
    step = functools.partial(cf.train_step, stack(lookup_loss, cf.zero(stage=1), cf.compress(embeddings=True)))
    found = simulate({"dp": 2}, lambda mesh: train(step(cf.optim.adamw(1e-2), mesh=mesh), lookup_params(), batches))
    assert_close(found, [torch_train(lookup_loss, lookup_params(), batches)] * 2)
    list(run_on_meta(step_programs({"dp": 2}, step(cf.optim.adamw(1)), lookup_params(), batches[0])[1]))


def test_rows_travel_in_the_dtype_too():
    args = lookup_params(), gpt_batch()
    both, rows = (stack(lookup_loss, DP, cf.compress(embeddings=True, dtype=dtype)) for dtype in (BF16, None))
    assert sent({"dp": 2}, both, *args) < 0.4 * sent({"dp": 2}, rows, *args)
    assert error(gradients({"dp": 2}, both, *args)[0], torch_value_and_grad(lookup_loss, *args)[1]) < 1e-2


@pytest.mark.parametrize(("loss", "params"), [(gpt_loss, gpt_params(1, vocab=999)), (lookup_loss, lookup_params(11))])
def test_a_tied_or_small_table_stays_dense(loss, params):
    plain, batch = DP(loss), gpt_batch()
    assert sent({"dp": 2}, cf.compress(plain, embeddings=True), params, batch) == sent({"dp": 2}, plain, params, batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a dtype"),
        ({"embeddings": True, "only": "weights"}, "give a dtype"),
        ({"dtype": "fp8"}, "dtype must be one of"),
        ({"dtype": BF16, "only": "grads"}, "chooses among"),
        ({"dtype": BF16, "axis": ()}, "takes a name"),
        ({"dtype": BF16, "axis": "pd"}, "pd"),
        ({"embeddings": ["table"]}, "True or False"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(cf.Error, match=message):
        gradient_programs({"dp": 2}, cf.compress(mlp_loss, **options), mlp_params(), mlp_batch())


def test_a_float_batch_is_not_taken_for_weights():
    def work(mesh):
        loss = cf.compress(cf.shard(mlp_loss, batch=P()), dtype=E4M3, only="weights")
        return cf.jit(loss, mesh=mesh)(mlp_params(), cf.place(mlp_batch(), P("dp"), mesh=mesh))

    assert_close(simulate({"dp": 2}, work), [mlp_loss(mlp_params(), mlp_batch())] * 2)
