"""Runs a program, as one Python function with a line for each instruction."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from colofunc.core import compat
from colofunc.core.program import Group, Program, Register, Start, Wait, registers
from colofunc.runtime import collectives, transport, world

_FILE = "<colofunc program>"


def connect(program: Program, rank: int, device: torch.device) -> dict[Group, transport.Transport]:
    """This rank's transports. All ranks make all groups, before any program needs one."""
    groups = {ranks: world.process_group(ranks, device.type) for ranks in program.groups}
    kind = transport.transport_for(device)
    return {ranks: kind(group, ranks.index(rank), len(ranks)) for ranks, group in groups.items() if rank in ranks}


class Executable:
    def __init__(self, program: Program, transports: dict[Group, transport.Transport], device: torch.device) -> None:
        self._device = device
        self._sources = ["", "", ""]  # the user's line for each of ours
        # Only names made here enter the source. Every value reaches it through the namespace.
        namespace: dict[str, Any] = {}
        names: dict[Register | None, str] = {None: "_"}

        def constant(item: Any) -> str:
            namespace[name := f"c{len(namespace)}"] = item
            return name

        def text(item: Any) -> str:
            if isinstance(item, Register):
                return names.setdefault(item, f"r{len(names)}")
            return f"({''.join(f'{text(inner)}, ' for inner in item)})" if registers(item) else constant(item)

        def targets(items: Any) -> str:
            return (
                text(items) if isinstance(items, Register) else f"[{', '.join((x and text(x)) or '_' for x in items)}]"
            )

        names.update((register, constant(x.detach().to(device))) for register, x in program.constants.items())
        lines = ["def run(inputs):", f" {targets(program.inputs)} = inputs; inputs.clear()"]
        for instruction in program.instructions:
            call: Any = instruction.call
            if isinstance(call, Start):
                call = functools.partial(collectives.start, call, transports[call.group], device)
            arguments = [*map(text, instruction.args), *(f"{key}={text(x)}" for key, x in instruction.kwargs.items())]
            callee = constant(operator.call if isinstance(call, Wait) else call)
            freed = [text(register) for register in instruction.frees if register not in program.constants]
            lines.append(f" {targets(instruction.results)} = {callee}({', '.join(arguments)})")
            lines[-1] += f"; del {', '.join(freed)}" if freed else ""
            self._sources.append(instruction.source)
        lines.append(f" return [{', '.join(text(register) for register in program.outputs)}]")
        exec(compile("\n".join(lines), _FILE, "exec"), namespace)
        self._run: Callable[..., list[Any]] = namespace["run"]

    def __call__(self, inputs: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Empties `inputs`, so that a donated tensor is freed at its last use."""
        try:
            with compat.below_autograd():
                return self._run(inputs)
        except Exception as error:
            trace = error.__traceback__
            while trace is not None and trace.tb_frame.f_code.co_filename != _FILE:
                trace = trace.tb_next
            if trace is not None and trace.tb_lineno < len(self._sources) and self._sources[trace.tb_lineno]:
                error.add_note(f"This op was traced from {self._sources[trace.tb_lineno]}.")
            raise
