"""A region of a program as one function, which Inductor compiles at its first call and caches on disk."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from colofunc.core import compat
from colofunc.core.errors import Error
from colofunc.core.program import Instruction, Register, registers

Tensor = torch.Tensor

_OPTIONS = {
    "emulate_precision_casts": True,  # a cast that the program asks for rounds, even if the next op widens again
    "deterministic": True,  # no reduction is chosen by timing, so that replicas keep equal bits
    "joint_graph_constant_folding": False,  # it takes `x * 0` for 0, and an overflow would not show
}


class _StrictLookups(torch.overrides.TorchFunctionMode):
    """Inductor counts a lookup's negative index from the end, where torch refuses it. One past the end, both refuse."""

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn is Tensor.index_select:
            x, dim, index = args
            args = x, dim, index.masked_fill(index < 0, x.shape[dim])
        return fn(*args, **(kwargs or {}))


class Fused:
    """Equal to running `instructions` in turn. Each result has memory of its own."""

    def __init__(self, instructions: list[Instruction], inputs: list[Register], outputs: list[Register]) -> None:
        self.instructions, self._inputs, self._outputs = instructions, inputs, outputs
        self._compiled: dict[Hashable, Callable[..., Sequence[Tensor]]] = {}

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        key = (*map(Tensor.stride, tensors), *map(Tensor.get_device, tensors))  # offload may run it on the host too
        if compiled := self._compiled.get(key):
            return compiled(*tensors)
        if any(x.is_meta for x in tensors):
            return self._in_turn(*tensors)
        results = (compiled := self._compile(tensors))(*tensors)
        # Inductor may drop an op that changes nothing, and hand its argument back. It then does so at every call.
        apart = _apart(results, tensors)
        shares = any(map(operator.is_not, apart, results))
        self._compiled[key] = (lambda *tensors: _apart(compiled(*tensors), tensors)) if shares else compiled
        return apart

    def _in_turn(self, *tensors: Tensor) -> list[Tensor]:
        held = dict(zip(self._inputs, tensors))

        def bound(item: Any) -> Any:
            return held[item] if isinstance(item, Register) else tuple(map(bound, item)) if registers(item) else item

        for each in self.instructions:
            found = each.call(*map(bound, each.args), **{name: bound(x) for name, x in each.kwargs.items()})  # type: ignore[operator]
            pairs = [(each.results, found)] if isinstance(each.results, Register) else zip(each.results, found)
            held.update((register, x) for register, x in pairs if register)
        return _apart([held[register] for register in self._outputs], tensors)

    def _strictly(self, *tensors: Tensor) -> list[Tensor]:
        with _StrictLookups():
            return self._in_turn(*tensors)

    def _compile(self, tensors: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        try:
            return compat.through_inductor(self._strictly, tensors, _OPTIONS)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Error(
                f"compile=True: Inductor cannot compile the ops from {self.instructions[0].source} on: "
                f"{str(error).strip().splitlines()[0]}\nIt needs a C++ compiler for a CPU, and Triton for a GPU. "
                "Install that, or pass compile=False."
            ) from error


def _apart(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    """Copies those that an op, such as a cast to the same dtype, has passed through."""
    seen, apart = set(map(compat.storage_id, arguments)), []
    for x in results:
        apart.append(x.clone() if compat.storage_id(x) in seen else x)
        seen.add(compat.storage_id(x))
    return apart
