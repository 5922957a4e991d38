"""The loss scale, as a wrapper of the optimizer. It changes on the device, so the host never waits for it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from colofunc.core.errors import Error, check_count
from colofunc.core.tree import Tree
from colofunc.optim.base import GradientTransformation, new_count
from colofunc.optim.finite import all_finite, update_if

Tensor = torch.Tensor

_MOST = 2.0**64  # a scale that reached infinity could never come down
_RETREAT = 16  # between the attempts of a runner that has no state


def _check_scale(caller: str, name: str, scale: Any) -> None:
    if isinstance(scale, bool) or not isinstance(scale, int | float) or not 1 / _MOST <= scale <= _MOST:
        raise Error(f"{caller}: {name} must be a positive number up to 2**64, not {scale!r}.")


@dataclass(frozen=True, kw_only=True)
class DynamicScale:
    """A loss scale that doubles after `interval` clean steps in a row, and halves on overflow, down to `minimum`.

    >>> DynamicScale(hysteresis=2)
    DynamicScale(initial=65536.0, interval=1000, hysteresis=2, minimum=1.0)

    After each doubling, and at the start, the halving begins with overflow number `hysteresis`.
    """

    initial: float = 2.0**16
    interval: int = 1000
    hysteresis: int = 1
    minimum: float = 1.0

    def __post_init__(self) -> None:
        for name in ("initial", "minimum"):
            _check_scale("DynamicScale()", name, getattr(self, name))
        for name in ("interval", "hysteresis"):
            check_count("DynamicScale()", name, getattr(self, name))
        if self.initial < self.minimum:
            raise Error(f"DynamicScale(): initial ({self.initial}) is below minimum ({self.minimum}). Lower that too.")


class ScaledState(NamedTuple):
    scale: Tensor  # for the next step
    skipped: Tensor  # whether the last one was
    clean: Tensor  # steps since an overflow or a doubling
    overflows: Tensor  # since a doubling
    inner_state: Tree


@dataclass(frozen=True)
class LossScale:
    initial: float
    dynamic: DynamicScale | None

    def attempts(self) -> list[float]:
        scales = [self.initial]
        while self.dynamic and scales[-1] > self.dynamic.minimum:
            scales.append(max(scales[-1] / _RETREAT, self.dynamic.minimum))
        return scales

    def fits(self, grads: Tree) -> Tensor:
        return all_finite(grads)

    def around(self, optimizer: GradientTransformation) -> GradientTransformation:
        def init(params: Tree) -> ScaledState:
            clean, overflows = new_count(params), new_count(params)
            scale = torch.full_like(clean, self.initial, dtype=torch.float32)
            return ScaledState(scale, clean != 0, clean, overflows, optimizer.init(params))

        def update(grads: Tree, state: ScaledState, params: Tree = None) -> tuple[Tree, ScaledState]:
            finite = self.fits(grads)
            updates, inner_state = update_if(finite, optimizer, grads, state.inner_state, params)
            scale, clean, overflows = state.scale, (state.clean + 1) * finite, state.overflows + ~finite
            if rule := self.dynamic:
                shrinks, grows = ~finite & (overflows >= rule.hysteresis), clean >= rule.interval
                scale = torch.where(shrinks, scale / 2, torch.where(grows, scale * 2, scale)).clamp(rule.minimum, _MOST)
                clean, overflows = clean * ~grows, overflows * ~grows
            else:  # whatever a checkpoint held
                scale = torch.full_like(scale, self.initial)
            return updates, ScaledState(scale, ~finite, clean, overflows, inner_state)

        return GradientTransformation(init, update)


def resolve(loss_scale: Any) -> LossScale | None:
    if isinstance(loss_scale, str):
        if loss_scale != "dynamic":
            raise Error(f"precision(): loss_scale takes a number, 'dynamic' or a cf.DynamicScale, not {loss_scale!r}.")
        loss_scale = DynamicScale()
    if isinstance(loss_scale, DynamicScale):
        return LossScale(float(loss_scale.initial), loss_scale)
    if loss_scale is None:
        return None
    _check_scale("precision()", "loss_scale", loss_scale)
    return LossScale(float(loss_scale), None)
