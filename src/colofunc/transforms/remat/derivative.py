"""An autograd node that holds a pure function and its inputs, and nothing that the function computed.

Its backward is a node of the same kind. That matters under `torch.func.grad`, which records the backward pass in
case a second derivative is wanted, and would so keep all that was computed again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from colofunc.core import compat

Tensor = torch.Tensor
Pure = Callable[..., Sequence[Any]]  # from tensors to tensors


def attached(fn: Pure, functional: bool, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
    """`results`, which equal `fn(*inputs)`, with a graph that calls `fn` again. `functional`: by `torch.func`."""
    return _Lazy.apply(fn, functional, len(inputs), *inputs, *(x.detach() for x in results))


class _Lazy(torch.autograd.Function):
    """Takes `count` inputs, and then their results if those are known."""

    @staticmethod
    def forward(fn: Pure, functional: bool, count: int, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if x is None else x.detach() for x in tensors[count:] or fn(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.fn, ctx.functional, count, *tensors = inputs
        ctx.save_for_backward(*tensors[:count])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        inputs, needs = list(map(compat.revived, ctx.saved_tensors)), ctx.needs_input_grad[3:]
        wanted = [index for index in range(len(inputs)) if needs[index]]
        given = {index: compat.revived(x) for index, x in enumerate(cotangents) if x is not None}
        pull, tensors = _Pullback(ctx.fn, ctx.functional, len(inputs), wanted, list(given)), (*inputs, *given.values())
        with compat.only_function_modes([]):
            if not (wanted and given):
                grads: Sequence[Any] = ()
            elif compat.in_forward_mode() or not (torch.is_grad_enabled() or compat.under_torch_func()):
                grads = pull(*tensors)
            else:
                grads = _Lazy.apply(pull, ctx.functional, len(tensors), *tensors)
        return None, None, None, *map(dict(zip(wanted, grads)).get, range(len(needs)))

    @staticmethod
    def vmap(info: Any, in_dims: Any, fn: Pure, functional: bool, count: int, *tensors: Tensor) -> Any:
        dims, known = in_dims[3 : 3 + count], in_dims[3 + count :]
        if isinstance(fn, _Pullback) and all(dim is None for dim in dims[: fn.count]):
            vmap = _Vmap(info, dims[fn.count :])  # as in `jacrev`, whose vmap refuses the forward's random ops
            fn = dataclasses.replace(fn, vmaps=(*fn.vmaps, vmap))
        else:
            fn = (vmap := _Vmap(info, dims)).of(fn)
        results = _Lazy.apply(fn, functional, count, *tensors[:count], *map(_leading, tensors[count:], known))
        return results, tuple(None if dim is None else 0 for dim in known or vmap.out_dims)


def _leading(x: Tensor, dim: int | None) -> Tensor:
    return x.movedim(dim, 0) if dim else x


@dataclass
class _Vmap:
    """One `vmap`, entered again. A result that does not depend on it gets no batch dim, which `shard_map` counts on."""

    info: Any
    in_dims: tuple[int | None, ...]
    out_dims: Sequence[int | None] = ()

    def of(self, fn: Pure) -> Pure:
        def batched(*tensors: Tensor) -> tuple[Tensor, ...]:
            run = compat.restore_vmap(fn, self.in_dims, self.info.batch_size, self.info.randomness)
            results, self.out_dims = run(*tensors)
            return tuple(map(_leading, results, self.out_dims))

        return batched


@dataclass(frozen=True)
class _Pullback:
    """From `fn`'s `count` inputs and the cotangents of the results `given`, to the gradients of the inputs `wanted`."""

    fn: Pure
    functional: bool
    count: int
    wanted: Sequence[int]
    given: Sequence[int]
    vmaps: tuple[_Vmap, ...] = ()  # over the cotangents alone

    def __call__(self, *tensors: Tensor) -> Sequence[Any]:
        def chosen(*wanted: Tensor) -> tuple[Tensor, ...]:
            inputs = dict(enumerate(tensors[: self.count])) | dict(zip(self.wanted, wanted))
            results = self.fn(*inputs.values())
            return tuple(results[index] for index in self.given)

        pull = (_func_vjp if self.functional else _autograd_vjp)(chosen, [tensors[index] for index in self.wanted])
        for vmap in self.vmaps:
            pull = vmap.of(pull)
        return pull(*tensors[self.count :])


def _func_vjp(fn: Pure, inputs: Sequence[Tensor]) -> Pure:
    pull = torch.func.vjp(fn, *inputs)[1]
    return lambda *cotangents: pull(cotangents, retain_graph=torch.is_grad_enabled())


def _autograd_vjp(fn: Pure, inputs: Sequence[Tensor]) -> Pure:
    again = torch.is_grad_enabled()  # whether the gradients are differentiated in turn
    with torch.enable_grad():
        inputs = [x.view_as(x) if again and x.requires_grad else x.detach().requires_grad_() for x in inputs]
        results = fn(*inputs)

    def pull(*cotangents: Tensor) -> Sequence[Any]:
        pairs = [pair for pair in zip(results, cotangents) if pair[0].requires_grad]
        if not pairs:
            return [None] * len(inputs)
        ends, seeds = zip(*pairs)
        return torch.autograd.grad(ends, inputs, seeds, create_graph=again, allow_unused=True)

    return pull
