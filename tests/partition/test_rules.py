"""Every op's rule against the unsplit op, forward and backward."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import (
    assert_close,
    gradient_programs,
    mlp_batch,
    mlp_loss,
    mlp_params,
    starts,
    torch_value_and_grad,
    train,
)
from partition import rule_cases
from partition.pieces import Split1D, eager, split_ops, with_loss
from partition.rule_cases import CASES, ON_META, RANDOM, half, tensors
from simulator import simulate

import colofunc as cf
from colofunc import P
from colofunc.compiler.ring import ring_axis
from colofunc.core import compat
from colofunc.core.layout import Split
from colofunc.graph import attention
from colofunc.graph.ir import name_of
from colofunc.partition import rule
from colofunc.partition.route import move_of

ALL = CASES | RANDOM | ON_META


@functools.cache
def checked(name):
    """Runs a case in every placement, and gives the ops that ran on pieces."""
    fn, *inputs = ALL[name]
    loss, inputs, seen = with_loss(fn), tensors(inputs), set()
    program = Split1D(loss, inputs)
    expected = eager(loss, inputs) if name in CASES else program.run(program.partitioned(2, {}))
    for ranks, placements in program.placements():
        partitioned = program.partitioned(ranks, placements)
        assert not partitioned.fallbacks
        if any(map(ring_axis, partitioned.graph.nodes)):
            continue  # a ring is a program of its own, with its own tests
        found = program.run(partitioned)
        torch.testing.assert_close(
            found, expected, rtol=1e-8, atol=1e-9, msg=lambda text, on=(ranks, placements): f"{on}: {text}"
        )
        seen |= split_ops(partitioned.graph)
    return seen


@pytest.mark.parametrize("name", ALL)
def test_any_placement_gives_the_unsplit_result(name):
    assert checked(name)


@pytest.mark.parametrize("name", ON_META)
def test_cuda_kernels_gather_nothing_of_a_split_batch(name):
    fn, *inputs = ON_META[name]
    rows = {index: Split(0, 2, 2) for index, x in enumerate(inputs) if x.dim() > 1}
    moves = {move_of(node) for node in Split1D(with_loss(fn), inputs).partitioned(2, rows).graph.nodes}
    assert moves <= {None, "slice", "all_reduce"}


@pytest.mark.parametrize("dim", [0, -1])
def test_real_programs_agree(dim):
    """With in-place kernels, collectives, and inputs whose strides are the reverse of the usual."""

    def spec(_, x):
        return P(*[None] * (dim % x.dim()), "x") if x.dim() else P()

    def work(mesh):
        found = {}
        for name, (fn, *inputs) in rule_cases.CASES.items():
            loss = functools.partial(on_copies, with_loss(fn))
            gradient = cf.grad(cf.shard(loss, params=spec), mesh=mesh, has_aux=True)
            found[name] = cf.unshard(gradient([reversed_in_memory(x) for x in tensors(inputs)]))
        return found

    for name, (grads, outputs) in simulate({"x": 2 - dim}, work, alike=True)[-1].items():
        fn, *inputs = CASES[name]
        expected = eager(with_loss(fn), tensors(inputs))
        found = [*outputs, *(grad for grad in grads if grad.any())]
        expected[len(outputs) :] = [grad for grad in expected[len(outputs) :] if grad.any()]
        torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9, msg=lambda text, on=name: f"{on}: {text}")


def reversed_in_memory(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def on_copies(loss, inputs):
    """A program may write over its own tensors, but not over its arguments."""
    return loss([x.clone() for x in inputs])


@functools.cache
def checked_marks():
    """The ops that only transforms and optimizers make. Gives those whose rules were asked for."""
    torch.manual_seed(0)
    params = {"w": torch.randn(4, 4, dtype=torch.float64), "calls": torch.zeros(4, dtype=torch.float64)}
    batch, seen = torch.randn(6, 4, dtype=torch.float64), set()

    def loss(params, x):
        params["calls"] += x.sum(0)
        y = cf.constrain(x @ params["w"], P(None, "x"))
        return y.square().mean(), (y, torch.rand(()))

    def drawn():
        return torch.randn(4, 4, generator=torch.Generator().manual_seed(3))

    sharded_sum = cf.shard(lambda w, x: w.sum() * x.sum(), params=P("x"))
    fp8 = cf.precision(lambda w, x: x @ w, compute=torch.float8_e4m3fn)

    def work(mesh):
        sharded = cf.shard(loss, params=P("x"))
        step = cf.train_step(
            cf.accumulate(sharded, microbatches=2, per_microbatch=True), cf.optim.adamw(0.1), mesh=mesh, has_aux=True
        )
        state, metrics = step(step.init(params, batch), batch)
        signs = cf.train_step(
            cf.shard(mlp_loss, batch=P("x")), cf.optim.onebit_adam(1, warmup_steps=1, axis="x"), mesh=mesh
        )
        train(signs, mlp_params(), [mlp_batch()] * 2)
        assert torch.equal(
            cf.unshard(cf.train_step(sharded_sum, cf.optim.sgd(1), mesh=mesh).init(drawn, batch).params), drawn()
        )
        rows, muon = functools.partial(cf.shard, params=P("x")), cf.optim.muon(0.1)
        split, whole = (
            train(cf.train_step(wrap(lambda w, x: (x @ w).square().sum()), muon, mesh=mesh), params["w"], [batch])
            for wrap in (rows, lambda fn: fn)
        )
        assert_close(split, whole)
        operands = [torch.randn(16, 16, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1)]
        for spec in (P("x"), P(None, "x")):
            found = cf.unshard(cf.jit(cf.shard(fp8, params=spec), mesh=mesh)(*operands))
            torch.testing.assert_close(found, fp8(*operands), rtol=0.02, atol=0.1)  # partial sums are bfloat16
        shift = cf.shard_map(lambda x: cf.ppermute(x, "x", [(0, 1), (1, 2), (2, 0)]), in_specs=P("x"), out_specs=P("x"))
        return cf.unshard((state.params, metrics["aux"][0], cf.jit(shift, mesh=mesh)(batch)))

    def spy(name, maker, node):
        seen.add(name)
        return maker(node)

    with mock.patch.dict(rule.makers, {name: functools.partial(spy, name, x) for name, x in rule.makers.items()}):
        found = simulate({"x": 3}, work)[0]
    w = params["w"].clone().requires_grad_()
    (batch @ w).square().mean().backward()
    torch.optim.AdamW([w], 0.1).step()
    assert_close(found, ({"w": w.detach(), "calls": batch.sum(0)}, batch @ params["w"], batch.roll(2, 0)))
    return seen


def test_every_rule_has_a_case():
    names = """
        enter leave vary total carry place constrain fold full_like ppermute deal terms keep redraw scaled_mm
        orthogonalize
    """
    own = {f"colofunc::{name}" for name in names.split()}
    exercised = set().union(*map(checked, ALL)) | (own & checked_marks())
    ours = {name for name in rule.makers if name.rpartition("::")[0] in ("", "colofunc")}  # and not other tests'
    assert sorted(ours - exercised) == []


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("weighted", "smoothing"), list(itertools.product([False, True], [0.0, 0.2])))
def test_a_split_vocabulary_never_gathers_logits(reduction, weighted, smoothing):
    torch.manual_seed(0)
    vocabulary, rows = 11, 6
    table, weight = torch.randn(vocabulary, 2, dtype=torch.float64), torch.rand(vocabulary, dtype=torch.float64)
    batch = {"tokens": torch.tensor([0, 10, 4, 4, 7, 3]), "targets": torch.tensor([10, 5, 0, 5, 8, 3])}

    def loss(table, batch):
        logits = F.embedding(batch["tokens"], table) @ table.T
        options = {"ignore_index": 5, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(logits, batch["targets"], weight if weighted else None, **options).square().sum()

    sharded = cf.shard(loss, params=P("tp"))
    found = simulate(
        {"tp": 3}, lambda mesh: cf.unshard(cf.value_and_grad(sharded, mesh=mesh)(table, batch)), alike=True
    )
    assert_close(found, [torch_value_and_grad(loss, table, batch)] * 3)
    for start in starts(gradient_programs({"tp": 3}, sharded, table, batch, ranks=[0])[0]):
        assert start.call.kind == "all_reduce"
        assert all(part.shape in [(), (rows,), (rows, 1), (rows, 2)] for part in start.call.parts)


@pytest.mark.parametrize(
    ("backend", "key_heads", "masked", "causal"),
    [
        ("flash", 2, False, True),
        ("flash", 4, False, False),
        ("efficient", 2, True, False),
        ("efficient", 4, False, True),
        ("plain", 2, True, False),
    ],
)
def test_attentions_cuda_kernels_take_each_ranks_piece(backend, key_heads, masked, causal):
    """Their meta kernels check the arguments. No length is one of the multiples that the real ones want."""
    inputs = [half(2, 4, 5, 8), half(2, key_heads, 5, 8), half(2, key_heads, 5, 8), half(2, 1, 1, 5)]

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask > 0 if masked else None, is_causal=causal, enable_gqa=True)

    program = Split1D(with_loss(attend), inputs)
    with mock.patch.object(attention, "backend", return_value=backend), Seen() as seen:
        for ranks, split in [(2, Split(0, 2, 1)), (3, Split(0, 2, 1)), (2, Split(1, 2, 2))]:
            found = program.run(program.partitioned(ranks, {0: split}))
            assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in (inputs[0], *inputs[:3])]
    kernels = {f"_scaled_dot_product_{backend}_attention{suffix}" for suffix in ("", "_backward")}
    assert {name for name in seen.names if "attention" in name} == (set() if backend == "plain" else kernels)


class Seen(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(name_of(op))
        return op(*args, **kwargs or {})


def test_batch_norm_over_a_split_batch_moves_only_statistics():
    fn, *inputs = CASES["batch_norm"]
    graph = Split1D(with_loss(fn), tensors(inputs)).partitioned(2, {0: Split(0, 2, 2)}).graph
    moved = [node for node in graph.nodes if move_of(node) not in (None, "slice")]
    assert moved and all(move_of(node) == "all_reduce" and node.inputs[0].numel == 4 for node in moved)


def test_an_op_without_a_rule_is_gathered_and_reported():
    inputs = tensors([(4, 4)])
    loss = with_loss(lambda x: torch.histc(x.detach(), 3))
    program = Split1D(loss, inputs)
    partitioned = program.partitioned(2, {0: Split(0, 2, 2)})
    assert_close(program.run(partitioned), eager(loss, inputs))
    assert [name_of(node.op) for node in partitioned.fallbacks] == ["histc"]
