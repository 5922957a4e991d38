"""A direct call of a transformed function on placed tensors, and its gradient under autograd."""

import functools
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
from colofunc.graph.transform import scaling_of

Tensor = torch.Tensor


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


def run_placed(fn: Transformed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    invocation = _Invocation(fn, args, kwargs)
    outputs = iter(_Forward.apply(invocation, *(leaf for leaf in invocation.leaves if isinstance(leaf, Tensor))))
    return tree.map_tensors(lambda _: next(outputs), invocation.result)
