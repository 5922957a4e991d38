"""What the tracer reads off the schemas of torch's ops."""

import functools

import torch

from colofunc.core import compat
from colofunc.graph.ir import name_of


@functools.cache
def takes_device(op: compat.OpOverload) -> bool:
    return any(argument.name == "device" and argument.kwarg_only for argument in compat.schema(op).arguments)


@functools.cache
def written(op: compat.OpOverload) -> list[str]:
    """The names of the arguments that it writes to."""
    return [item.name for item in compat.schema(op).arguments if item.alias_info and item.alias_info.is_write]


@functools.cache
def functional_twin(op: compat.OpOverload) -> compat.OpOverload | None:
    """`add` for `add_` and for `add.out`."""

    def signature(op: compat.OpOverload) -> list[tuple[str, str]]:
        arguments = compat.schema(op).arguments
        return [(item.name, str(item.type)) for item in arguments if not item.is_out and item.name not in options]

    options = ("layout", "device", "pin_memory")
    packet = getattr(torch.ops.aten, name_of(op).removesuffix("_"), None) if op.namespace == "aten" else None
    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((twin for twin in twins if not written(twin) and signature(twin) == signature(op)), None)
