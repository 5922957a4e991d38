"""Where an op mixes a varying tensor with one that is the same on all ranks, marks the second as varying too.

The mark does nothing on the way forward. On the way back it sums over the ranks, which is how a replicated weight,
or a closed-over one, gets its whole gradient exactly once.
"""

import re
from typing import Any

import torch

from colofunc.collectives.indexing import by_rank
from colofunc.collectives.region import Axes, Region
from colofunc.core import compat
from colofunc.core.arguments import found_in, mapped, writes_first
from colofunc.core.errors import Error, user_line
from colofunc.graph import ops

Tensor = torch.Tensor

# These take a tensor without reading its contents.
_UNMIXED = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_UNMIXED |= {Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as, Tensor.expand_as}
_NEEDS_CONTENTS = re.compile(r"vmap: .*(control flow|\.item\(\)|dynamic shape)")


class Mixing(torch.overrides.TorchFunctionMode):
    def __init__(self, region: Region) -> None:
        super().__init__()
        self._region = region

    def __torch_function__(self, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        region, kwargs, name = self._region, kwargs or {}, getattr(fn, "__name__", "")
        if region.busy or name == "__get__" or fn in _UNMIXED:
            return fn(*args, **kwargs)
        axes = Axes().union(*map(region.varying, found_in((args, kwargs))))

        def marked(x: Tensor) -> Tensor:
            differentiable = x.is_floating_point() or x.is_complex()
            return region.vary(x, axes) if differentiable and (x.requires_grad or compat.under_torch_func()) else x

        target = args[0] if writes_first(name) and args and isinstance(args[0], Tensor) else None
        if target is not None and region.tracer is None and (wider := sorted(axes - region.varying(target))):
            raise Error(
                f"{user_line()} writes what varies over {wider} into a tensor that does not. With all ranks in one "
                f"process, pass that tensor through cf.pvary(x, {wider}) first, or make a new one."
            )
        if axes and torch.is_grad_enabled():
            args, kwargs = mapped((args, kwargs), marked)
            if target is not None and args[0] is not target:
                args = (target.copy_(args[0]), *args[1:])
        with region.drawing(axes):
            if axes and (found := by_rank(name, args, kwargs, region.varying)) is not NotImplemented:
                return found
            try:
                found = fn(*args, **kwargs)
            except RuntimeError as error:
                if region.indices and _NEEDS_CONTENTS.match(str(error)):
                    raise Error(ops.PER_RANK.format(line=user_line())) from None
                raise
        if region.indices and isinstance(found, Tensor) and (drawn := sorted(region.varying(found) - axes)):
            return region.stack(found, drawn)[0]  # vmap drew for each rank, where the arguments were alike
        return found
