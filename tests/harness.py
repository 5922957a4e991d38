"""What tests share: a tiny awkward GPT, plain-torch oracles, real ranks, and all ranks' programs in one process."""

import functools
import math
import weakref
from collections import Counter
from unittest import mock

import optree
import torch
import torch.nn.functional as F

import colofunc as cf
from colofunc import P
from colofunc.core.program import Move, Register, Start, Wait, registers
from colofunc.planner import traffic
from colofunc.planner.blueprint import blueprint

META = torch.device("meta")
_RANKS = weakref.WeakKeyDictionary()  # of the programs that were built here
IGNORED = -100
HEAD_WIDTH = 3
MEGATRON = {
    "*/qkv": P(None, None, "tp"),
    "*/out": P("tp"),
    "*/up": P(None, "tp"),
    "*/up_bias": P("tp"),
    "*/down": P("tp"),
}


def gpt_params(layers=3, heads=4, head_width=HEAD_WIDTH, vocab=11, length=5, dtype=torch.float64, device="cpu"):
    """By default no size but the width is even. On the meta device any size is free."""
    generator, width = torch.Generator().manual_seed(1), heads * head_width

    def weight(*shape):
        if device == "meta":
            return torch.empty(shape, dtype=dtype, device=device)
        return torch.randn(shape, generator=generator, dtype=dtype) * 0.3

    def layer():
        return {
            "gains": [1 + weight(width), 1 + weight(width)],
            "qkv": weight(width, 3, heads, head_width),
            "out": weight(width, width),
            "up": weight(width, 2 * width + 1),
            "up_bias": weight(2 * width + 1),
            "down": weight(2 * width + 1, width),
        }

    return {
        "embed": weight(vocab, width),
        "position": weight(length, width),
        "layers": [layer() for _ in range(layers)],
    }


def gpt_batch(seed=0, rows=7, length=5, vocab=11):
    """Rows have unequal numbers of targets, and the second has none."""
    generator = torch.Generator().manual_seed(seed)
    tokens, targets = torch.randint(vocab, (2, rows, length), generator=generator)
    targets[torch.rand(rows, length, generator=generator) < 0.3] = IGNORED
    targets[1:2], targets[0, 0] = IGNORED, 0
    return {"tokens": tokens, "targets": targets}


def gpt_block(layer, x):
    first, second = layer["gains"]
    q, k, v = torch.einsum("bsd,dchw->cbhsw", F.layer_norm(x, first.shape, first), layer["qkv"])
    x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) @ layer["out"]
    return x + F.gelu(F.layer_norm(x, second.shape, second) @ layer["up"] + layer["up_bias"]) @ layer["down"]


def gpt_loss(params, batch, block=gpt_block):
    """A masked mean, with the head tied to the embedding."""
    x = F.embedding(batch["tokens"], params["embed"]) + params["position"]
    for layer in params["layers"]:
        x = block(layer, x)
    return F.cross_entropy((x @ params["embed"].T).flatten(0, 1), batch["targets"].flatten(), ignore_index=IGNORED)


def stack(fn, *transforms):
    """`fn` under decorators such as `cf.zero(stage=2)`, the first innermost."""
    return functools.reduce(lambda inner, transform: transform(inner), transforms, fn)


def _trainable(params):
    return optree.tree_map(lambda x: x.detach().clone().requires_grad_(x.is_floating_point() or x.is_complex()), params)


def torch_value_and_grad(fn, params, *args):
    """By plain autograd. A leaf that the loss does not use has a gradient of zeros."""
    params = _trainable(params)
    (value := fn(params, *args)).backward()
    return value.detach(), optree.tree_map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, params)


def torch_train(fn, params, batches, optimizer=lambda leaves: torch.optim.AdamW(leaves, 1e-2), clip=None):
    """The losses and the final params, by torch's optimizer. The default is `cf.optim.adamw(1e-2)`'s equal."""
    params, losses = _trainable(params), []
    leaves = [x for x in optree.tree_leaves(params) if x.requires_grad]
    optimizer = optimizer(leaves)
    for batch in batches:
        optimizer.zero_grad()
        (loss := fn(params, batch)).backward()
        if clip is not None:
            torch.nn.utils.clip_grad_norm_(leaves, clip)
        optimizer.step()
        losses.append(loss.detach())
    return losses, optree.tree_map(torch.Tensor.detach, params)


def train(step, params, batches, seed=0):
    """What `torch_train` gives, from a `train_step`."""
    state, losses = step.init(params, batches[0], seed=seed), []
    for batch in batches:
        state, metrics = step(state, batch)
        losses.append(metrics["loss"])
    return losses, cf.unshard(state.params)


def assert_close(found, expected):
    """Equal to fp64's rounding, leaf by leaf."""
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-9)


def on_mesh(sizes, work, *args):
    """Each rank's `work(mesh, *args)`, on real gloo ranks."""
    return cf.launch(work, math.prod(sizes.values()), cf.Mesh("cpu", **sizes), *args)


def uncompiled_regions():
    """In this block, `compile=True` traces its regions and stops short of Inductor."""
    return mock.patch("torch._inductor.standalone_compile", lambda graph, *_, **__: graph)


def step_programs(sizes, step, *args, ranks=None, started=True):
    """Each rank's program, for a runner that was given no mesh, built for the meta device. Only shapes matter."""
    plan = blueprint("step_programs()", step, args, {}, cf.Mesh(META, **sizes), META, started)
    programs = {plan.built(rank).program: rank for rank in ranks or range(math.prod(sizes.values()))}
    _RANKS.update(programs)
    return list(programs)


def gradient_programs(sizes, fn, *args, ranks=None):
    return step_programs(sizes, cf.value_and_grad(fn), *args, ranks=ranks)


def starts(program, kind=None):
    """The instructions that begin communication."""
    return [each for each in program.instructions if isinstance(each.call, Start) and kind in (None, each.call.kind)]


def count_collectives(program, least_bytes=0):
    """How many tensors of at least that size pass through each kind of collective."""
    parts = [(each.call.kind, part) for each in starts(program) for part in each.call.parts]
    return Counter(kind for kind, part in parts if Register(part.shape, part.dtype).bytes >= least_bytes)


def bytes_sent(program):
    """By the rank of one of `step_programs`, under ring algorithms."""
    return traffic.bytes_sent(program, _RANKS[program])


def misplaced(program):
    """The instructions that a GPU would refuse, and a CPU cannot: they mix the host's tensors with the device's."""

    def wrong(each):
        places = {x.place for x in registers((each.args, each.kwargs, each.results)) if x.dtype}
        on_device = isinstance(each.call, Start) or torch.device in map(type, (*each.args, *each.kwargs.values()))
        return len(places | ({None} if on_device else set())) > 1

    return [each for each in program.instructions if not isinstance(each.call, Move | Wait) and wrong(each)]


def _empty(register):
    return torch.empty(register.shape, dtype=register.dtype, device=META)


def _start_alone(call, tensors, into=()):
    """A collective's results, and the inputs that it holds on to."""
    if call.kind == "all_reduce":
        return list(tensors), ()
    parts = [part for part in call.parts if part.to is None]
    return [
        _empty(part) if given is None else given for part, given in zip(parts, into or [None] * len(parts))
    ], tensors


def _move_alone(call, source, x):
    """Likewise. A copy off the device hides in an iterator, which the count of live tensors passes over."""
    copy = [_empty(source)]
    return iter(copy) if call.to else copy, () if source.place else x


def run_on_meta(program):
    """Runs a program alone on meta tensors, and yields those alive on the device after each instruction."""
    live = {register: _empty(register) for register in (*program.inputs, *program.constants) if register}

    def bound(item):
        return live[item] if isinstance(item, Register) else tuple(map(bound, item)) if registers(item) else item

    for each in program.instructions:
        call = functools.partial(_start_alone, each.call) if isinstance(each.call, Start) else each.call
        if isinstance(call, Move):
            call = functools.partial(_move_alone, call, each.args[0])
        args, kwargs = map(bound, each.args), {name: bound(item) for name, item in each.kwargs.items()}
        found = next(args)[0] if isinstance(call, Wait) else call(*args, **kwargs)
        pairs = [(each.results, found)] if isinstance(each.results, Register) else zip(each.results, found)
        for register, x in pairs:
            if register:
                assert not register.dtype or (x.shape, x.dtype, x.device) == (register.shape, register.dtype, META), (
                    each
                )
                live[register] = x
        held = optree.tree_leaves([x for register, x in live.items() if not register.place])
        yield [x for x in held if isinstance(x, torch.Tensor)]
        for register in each.frees:
            del live[register]


def live_bytes(program):
    """After each instruction. Views and results written in place share their memory."""
    storages = ({x.untyped_storage() for x in tensors} for tensors in run_on_meta(program))
    return [sum(storage.nbytes() for storage in found) for found in storages]


def peak_bytes(program):
    return max(live_bytes(program))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)), dtype=torch.float64)


def mlp_params():
    return {"up": normal(3, 5), "bias": normal(5), "down": normal(5, 2)}


def mlp_batch(seed=0, rows=5):
    return {"x": normal(rows, 3, seed=seed), "y": normal(rows, 2, seed=seed)}


def mlp_loss(params, batch):
    """For tests of the calls, which need a model only to be cheap."""
    return ((batch["x"] @ params["up"] + params["bias"]).tanh() @ params["down"] - batch["y"]).square().mean()
