"""What all runners share: a cache of programs by the forms of their arguments, and running one."""

import dataclasses
import sys
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from colofunc.api.call import Call
from colofunc.api.compiled import Compiled
from colofunc.api.job import Job
from colofunc.api.placed import Placed, place_on
from colofunc.core.errors import Error, listing, user_line
from colofunc.core.mesh import Mesh, rank_at
from colofunc.partition.propagate import describe_fallbacks
from colofunc.runtime import world
from colofunc.runtime.agreement import agree, together

Tensor = torch.Tensor

_WARN_AT = 8  # traces of one function
_KEPT = 64  # programs of one function


def _warn(message: str) -> None:
    """At the user's line, however deep the call is."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    line = user_line().rpartition(":")[0]
    warnings.warn(message, stacklevel=1 + files.index(line) if line in files else 1)


class Runner:
    """`name` is how errors call it. A runner of single ops is `casual`: it keeps many programs, and says little."""

    def __init__(self, name: str, mesh: Mesh | None, casual: bool = False, compile: bool = False) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise Error(f"{name}: mesh= takes a Mesh, such as cf.Mesh(dp=2), not {mesh!r}.")
        if not isinstance(compile, bool):
            raise Error(f"{name}: compile= takes True or False, not {compile!r}.")
        self.name, self.mesh, self._casual, self._inductor = name, mesh, casual, compile
        self._programs: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._traces = 0
        self._latest: dict[str, Any] = {}

    def __reduce__(self) -> Any:
        return Runner, (self.name, self.mesh, self._casual, self._inductor)

    def mesh_for(self, call: Call) -> Mesh:
        """The runner's mesh, else that of the placed arguments, else one with every axis of size 1."""
        meshes = list(dict.fromkeys(form.mesh for form in call.forms if form.mesh))
        if self.mesh is not None:
            meshes = list(dict.fromkeys([world.bind(self.mesh), *meshes]))
        if len(meshes) > 1:
            raise Error(f"{self.name}: this call mixes {meshes[0]} and {meshes[1]}. Move tensors with cf.place.")
        return meshes[0] if meshes else world.bind(Mesh(next((x.device for x in call.tensors if not x.is_cpu), None)))

    def compiled(self, call: Call, make: Callable[[Mesh], Job], variant: Hashable = None) -> Compiled:
        key = (call.key, variant)
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise Error(f"{self.name} was called under torch.autocast. Put that block inside the function.")
        if (found := self._programs.get(key)) is None:
            found = self._programs[key] = self._compile(call, make)
            if len(self._programs) > _KEPT * (64 if self._casual else 1):
                self._programs.popitem(last=False)
        return found

    def _compile(self, call: Call, make: Callable[[Mesh], Job]) -> Compiled:
        call.check_concrete(self.name)
        mesh = self.mesh_for(call)
        try:
            call.check(self.name)
            if mesh.device.type != "meta":
                call.check_has_data(self.name)
            job = make(mesh)
            job.planned = dataclasses.replace(job.planned, inductor=self._inductor)
            built = job.build(mesh.shape, rank_at(mesh.shape, place_on(mesh)), mesh.device)
        except Exception as error:
            if mesh.size > 1 and not self._casual:
                agree(self.name, error)
            raise
        if mesh.size > 1 and (built.program.groups or not self._casual):
            wholes = {
                path: x for path, x in zip(call.paths(), call.leaves) if isinstance(x, Tensor) and type(x) is not Placed
            }
            wholes |= {f"closed-over tensor {number}": x for number, x in enumerate(built.graph.constants.values())}
            agree(self.name, built.program.digest, dict(zip(call.paths(), map(repr, call.described))), wholes)
        if built.fallbacks:
            _warn(
                f"colofunc has no partitioning rule for these ops:{listing(describe_fallbacks(built.fallbacks))}"
                "Their inputs are gathered, and each runs whole on every rank: right, but slow. "
                "cf.register_rule gives an op of your own a rule.",
            )
        if built.undivided:
            _warn(
                f"From {built.undivided.origin.source} on, most of the function runs on the whole batch at once, since "
                "an op before it needs all the rows (it reorders them, say). The result is right, but the microbatches "
                "save no memory and fill no pipeline. Do that op before the step, or pass per_microbatch=True."
            )
        if not self._casual:
            self._count_trace(call)
        with together(mesh.size > 1 and built.offloads):  # one host's disk may be full
            return Compiled(job, built, mesh)

    def _count_trace(self, call: Call) -> None:
        before, self._latest = self._latest, dict(zip(call.paths(), call.described))
        self._traces += 1
        if self._traces == _WARN_AT:
            changes = [
                f"{path}  {before.get(path)} -> {now}" for path, now in self._latest.items() if before.get(path) != now
            ]
            _warn(
                f"{self.name} has been traced {_WARN_AT} times. The last time, this changed:{listing(changes)}"
                "Pad batches to a few shapes, and pass numbers that change as tensors."
            )
