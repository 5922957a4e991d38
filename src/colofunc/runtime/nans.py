"""`COLOFUNC_DEBUG_NANS=1`: follows NaNs through a program, back to the op that made the first.

Only a NaN that reaches a result counts. One that `torch.where` or `torch.cond` discards is no fault.
"""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from colofunc.core.errors import Error, describe
from colofunc.core.mesh import rank
from colofunc.core.program import Instruction, Program, Register, Start, Wait, registers
from colofunc.runtime import world


def wanted() -> bool:
    return os.environ.get("COLOFUNC_DEBUG_NANS", "0").lower() not in ("", "0", "false", "no", "off")


class _Cause(NamedTuple):
    """The least is the one to blame."""

    received: bool  # it came out of communication, so another rank may know better
    position: int  # of the instruction
    text: str


def _holds(test: Any, x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.is_meta or not (x.is_floating_point() or x.is_complex()):
        return False
    return bool(test(x.float() if x.element_size() == 1 else x).any())


def _named(instruction: Instruction) -> str:
    return instruction.source or "a copy"


def _least(causes: dict[Register, _Cause], among: Iterable[Any]) -> _Cause | None:
    return min((causes[register] for register in among if register in causes), default=None)


class Search:
    """One run of a program."""

    def __init__(self, program: Program, inputs: list[Any]) -> None:
        self._program = program
        given = [*zip(program.inputs, inputs), *program.constants.items()]
        self._given = {register for register, x in given if register and _holds(torch.isnan, x)}
        self._nans: dict[Register, _Cause] = {}
        self._infinities: dict[Register, _Cause] = {}
        self._sent: list[Register] = []

    def after(self, index: int, *results: Any) -> None:
        instruction = self._program.instructions[index]
        reads, received = registers((instruction.args, instruction.kwargs)), isinstance(instruction.call, Wait)
        nan, infinity = _least(self._nans, reads), _least(self._infinities, reads)
        if old := next((register for register in reads if register in self._given), None):
            found = f"{_named(instruction)} read a NaN that was already in an argument or a constant"
            nan = _Cause(False, -1, f"{found}, {describe(old.dtype or torch.float32, old.shape)} here.")
        if isinstance(instruction.call, Start):
            self._sent += registers(instruction.results)
        for register, x in zip(registers(instruction.results), results):
            if register.dtype is None:  # a handle carries what it was given
                self._nans.update({register: nan} if nan else {})
                continue
            if _holds(torch.isnan, x):
                after = f" It read an infinity from {infinity.text}." if infinity else ""
                text = f"the first NaN came from {_named(instruction)}, in its {describe(x.dtype, x.shape)}.{after}"
                self._nans[register] = nan or _Cause(received, index, text)
            if _holds(torch.isinf, x):
                self._infinities[register] = infinity or _Cause(received, index, _named(instruction))

    def finish(self) -> None:
        """Raises the same error on all ranks."""
        kept = _least(self._nans, self._program.outputs)
        report = kept is not None, _least(self._nans, [*self._program.outputs, *self._sent]), rank()
        reports = world.from_all(report) if self._program.groups else [report]
        if any(reached for reached, _, _ in reports):
            cause, where = min((cause, where) for _, cause, where in reports if cause)
            raise Error(f"COLOFUNC_DEBUG_NANS: on rank {where}, {cause.text}")
