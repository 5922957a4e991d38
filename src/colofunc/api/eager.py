"""Plain torch on placed tensors: single ops, and calls of transformed functions with their gradients."""

import functools
import operator
from typing import Any

import torch

from colofunc.api.function import Transformed
from colofunc.api.jit import forward_job, gradient_job, run, with_seed
from colofunc.api.placed import Placed
from colofunc.api.placement import unshard
from colofunc.api.runner import Runner
from colofunc.compiler.tracing import wrapped
from colofunc.core import compat, tree
from colofunc.core.errors import Error, user_line
from colofunc.graph.ir import name_of
from colofunc.graph.transform import scaling_of

Tensor = torch.Tensor

_ops = Runner("An op on placed tensors", None, casual=True)
_NEEDS_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def _call(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mutable: bool) -> Any:
    make = functools.partial(forward_job, _call, (), (1, 2) if mutable else (), role="update")
    return run(_ops, functools.partial(_keeping_arguments, make), (op, args, kwargs), {}, None)


def _run_op(op: compat.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One op is a cached `jit` of that op."""
    tensors = [x for x in tree.leaves((args, kwargs)) if isinstance(x, Tensor)]
    needs_data = any(tag in op.tags for tag in _NEEDS_DATA)
    if name_of(op) == "index":
        needs_data = any(x.dtype == torch.bool for x in tensors[1:])
    if needs_data or kwargs.get("device") not in (None, tensors[0].device):
        return _call(op, *unshard((args, kwargs)))
    if torch.Tag.inplace_view in op.tags:
        raise Error(f"{name_of(op)} would change the shape of a placed tensor in place. Use its out-of-place form.")

    mutable = compat.schema(op).is_mutable
    result = _run(op, args, kwargs, mutable)
    for x in tree.leaves(result) if op.is_view else ():
        if isinstance(x, Placed):
            x.cell.base = args[0].cell.base or (args[0].cell, args[0].cell.writes)
    if mutable and isinstance(result, Tensor):
        return kwargs.get("out", args[0])
    return result


def _write(x: Placed, index: Any, value: Any) -> None:
    if torch.is_grad_enabled() and (x.requires_grad or getattr(value, "requires_grad", False)):
        raise Error(f"A write to part of {x!r} has no gradient. Use torch.where, or write under torch.no_grad().")
    _run(operator.setitem, (x, index, value), {}, mutable=True)


def _keeping_arguments(make: Any, *args: Any) -> Any:
    job = make(*args)
    job.donated = {value: None for value in job.donated if value in job.written}
    return job


class _Invocation:
    """One call of a transformed function, with its tensors taken out."""

    def __init__(self, fn: Transformed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.fn, self.seed = fn, kwargs.pop("seed", None)
        self.leaves, self.structure = tree.flatten((args, with_seed(fn.__wrapped__, kwargs, self.seed)))
        self.params = sum(isinstance(leaf, Tensor) for leaf in tree.leaves(args[:1]))
        self.recorded = torch.is_grad_enabled()
        self.result: tree.Tree = None

    def arguments(self, tensors: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = iter(tensors)
        return self.structure.unflatten(next(given) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves)

    def runner(self, name: str) -> Runner:
        return self.fn.runners.setdefault(name, Runner(f"{self.fn!r}", None))


def _pulled(fn: Any, *args: Any, colofunc_cotangents: Any, **kwargs: Any) -> Tensor:
    outputs = [x for x in tree.leaves(fn(*args, **kwargs)) if isinstance(x, Tensor)]
    terms = [(x * weight).sum() for x, weight in zip(outputs, colofunc_cotangents) if weight is not None]
    return functools.reduce(torch.add, terms)


class _NoLostGradients(torch.overrides.TorchFunctionMode):
    """A closed-over tensor is a constant of the trace, so the gradient that its owner expects would be zero."""

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = fn(*args, **(kwargs or {}))
        if (
            torch.is_grad_enabled()
            and fn is not Tensor.detach
            and any(isinstance(x, Tensor) for x in tree.leaves(result))
        ):
            for x in tree.leaves((args, kwargs)):
                if isinstance(x, Tensor) and x.requires_grad and not isinstance(compat.unwrapped(x), compat.FakeTensor):
                    raise Error(
                        f"{user_line()} uses a closed-over tensor that requires a gradient. On placed tensors only "
                        "the first argument has one. Move the tensor into it, or detach it."
                    )
        return result


def _guarded(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _NoLostGradients():
        return fn(*args, **kwargs)


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(*_: Any) -> Any:
        raise Error(
            "On placed tensors a transformed function has first-order reverse-mode gradients only. "
            "Put the torch.func transform inside the function, where it is traced."
        )

    jvp = vmap = backward  # type: ignore[assignment]


class _Pullback(_FirstOrderOnly):
    @staticmethod
    def forward(invocation: _Invocation, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        fn, (args, kwargs) = invocation.fn, invocation.arguments(tensors[:count])
        pulled = functools.partial(_pulled, wrapped(fn.__wrapped__, fn.transforms))
        make = functools.partial(gradient_job, pulled, fn.transforms, False, False)
        kwargs["colofunc_cotangents"] = tensors[count:]
        grads = run(invocation.runner("backward"), make, args, kwargs, invocation.seed, scaling_of(fn.transforms))
        found = [x for x in tree.leaves(grads) if isinstance(x, Tensor)]
        return tuple(grad if isinstance(x, Placed) else unshard(grad) for x, grad in zip(tensors, found))


class _Forward(_FirstOrderOnly):
    @staticmethod
    def forward(invocation: _Invocation, *tensors: Tensor) -> tuple[Tensor, ...]:
        fn, name = invocation.fn.__wrapped__, "forward"
        if invocation.recorded:
            fn, name = functools.partial(_guarded, fn), "recorded forward"
        make = functools.partial(forward_job, fn, invocation.fn.transforms, ())
        result = run(invocation.runner(name), make, *invocation.arguments(tensors), invocation.seed)
        outputs = [x for x in tree.leaves(result) if isinstance(x, Tensor)]
        invocation.result = tree.map_tensors(lambda _: torch.empty(0), result)
        return tuple(outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.invocation = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        invocation, tensors = ctx.invocation, ctx.saved_tensors
        if any(ctx.needs_input_grad[1 + invocation.params :]):
            raise Error(
                "On placed tensors, only the first argument has a gradient. Move the tensor into it, or detach it."
            )
        grads = _Pullback.apply(invocation, len(tensors), *tensors, *cotangents)
        return None, *(
            grad if needed else None for grad, needed in zip([*grads, *tensors[len(grads) :]], ctx.needs_input_grad[1:])
        )


def _run_placed(fn: Transformed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    invocation = _Invocation(fn, args, kwargs)
    outputs = iter(_Forward.apply(invocation, *(leaf for leaf in invocation.leaves if isinstance(leaf, Tensor))))
    return tree.map_tensors(lambda _: next(outputs), invocation.result)


Placed.run_op = staticmethod(_run_op)
Placed.write = _write
Transformed.run_placed = staticmethod(_run_placed)
