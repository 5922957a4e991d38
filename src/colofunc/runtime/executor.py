"""Runs a program, as one Python function with a line for each instruction."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from colofunc.core import compat, heap
from colofunc.core.program import Group, Move, Program, Register, Start, Wait, registers
from colofunc.runtime import collectives, moves, nans, transport, watch, world

_FILE = "<colofunc program>"
_LARGE_BYTES = 1 << 29  # of state and traffic, from which a CPU rank gives up some speed to hold less
_CHECK_BYTES = 1 << 22  # of results, between two looks at the heap


def connect(program: Program, rank: int, device: torch.device) -> dict[Group, transport.Transport]:
    """This rank's transports. All ranks make all groups, before any program needs one."""
    groups = {ranks: world.process_group(ranks, device.type) for ranks in program.groups}
    kind = functools.partial(transport.transport_for(device), frugal=program.whole_bytes >= _LARGE_BYTES)
    return {ranks: kind(group, ranks.index(rank), len(ranks)) for ranks, group in groups.items() if rank in ranks}


def _is_large(program: Program) -> bool:
    arriving = registers([each.results for each in program.instructions if isinstance(each.call, Wait)])
    return sum(register.bytes for register in (*registers(program.inputs), *arriving)) >= _LARGE_BYTES


def _is_middling(program: Program) -> bool:
    """Whether it makes enough for page faults to matter, and holds too little for the memory to."""
    made = sum(x.bytes for x in registers([each.results for each in program.instructions]))
    return made >= _CHECK_BYTES and not _is_large(program)


class Executable:
    def __init__(self, program: Program, transports: dict[Group, transport.Transport], device: torch.device) -> None:
        if device.type != "meta":
            moves.reserve_disk(program)
        self._program, self._transports, self._device = program, transports, device
        self._sources = [""] * 3 + [each.source for each in program.instructions]  # by the number of our line
        self._run, self._calls = self._compile(watched=False), 0

    @functools.cached_property
    def _run_watched(self) -> Callable[..., list[Any]]:
        return self._compile(watched=True)

    def _compile(self, watched: bool) -> Callable[..., list[Any]]:
        """If `watched`, the function also takes `after(index, *results)`, and calls it for each instruction."""
        program, transports, device = self._program, self._transports, self._device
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
        lines = ["def run(inputs, after=None):", f" {targets(program.inputs)} = inputs; inputs.clear()"]
        ceiling, made = constant(heap.Ceiling()) if device.type == "cpu" and _is_large(program) else None, 0
        for index, instruction in enumerate(program.instructions):
            call: Any = instruction.call
            if isinstance(call, Start):
                call = functools.partial(collectives.start, call, transports[call.group], device)
            elif isinstance(call, Move):
                call = functools.partial(moves.start, call, device)
            arguments = [*map(text, instruction.args), *(f"{key}={text(x)}" for key, x in instruction.kwargs.items())]
            callee = constant(operator.call if isinstance(call, Wait) else call)
            freed = [text(register) for register in instruction.frees if register not in program.constants]
            lines.append(f" {targets(instruction.results)} = {callee}({', '.join(arguments)})")
            if watched:
                lines[-1] += f"; after({index}, {', '.join(map(text, registers(instruction.results)))})"
            lines[-1] += f"; del {', '.join(freed)}" if freed else ""
            if ceiling and (made := made + sum(x.bytes for x in registers(instruction.results))) >= _CHECK_BYTES:
                lines[-1], made = f"{lines[-1]}; {ceiling}()", 0
        lines.append(f" return [{', '.join(text(register) for register in program.outputs)}]")
        exec(compile("\n".join(lines), _FILE, "exec"), namespace)
        return namespace["run"]

    def __call__(
        self, inputs: list[torch.Tensor | None], watcher: Callable[..., Any] | None = None
    ) -> list[torch.Tensor | None]:
        """Empties `inputs`, so that a donated tensor is freed at its last use.

        `watcher(program, inputs)` gives an object with the `after` and `finish` of a `nans.Search`.
        """
        watch.programs += bool(self._program.groups)
        for each in self._transports.values():
            each.begin()
        self._calls += 1
        if self._calls == 2 and self._device.type == "cpu" and _is_middling(self._program):
            heap.reuse()
        watcher = nans.Search if nans.wanted() else watcher
        run, search = (self._run_watched, watcher(self._program, inputs)) if watcher else (self._run, None)
        try:
            with compat.below_autograd():
                outputs = run(inputs, search and search.after)
        except Exception as error:
            trace = error.__traceback__
            while trace is not None and trace.tb_frame.f_code.co_filename != _FILE:
                trace = trace.tb_next
            if trace is not None and trace.tb_lineno < len(self._sources) and self._sources[trace.tb_lineno]:
                error.add_note(f"This op was traced from {self._sources[trace.tb_lineno]}.")
            raise
        if search:
            search.finish()
        return outputs
