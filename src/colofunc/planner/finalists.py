"""Checks the search's best plans with the compiler, where that is affordable, and says why if none fits."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from colofunc.api.train import train_step
from colofunc.compiler.budget import BudgetTooSmall
from colofunc.core.errors import Error
from colofunc.planner.forecast import Forecast
from colofunc.planner.output import size
from colofunc.planner.plan import Plan
from colofunc.planner.prediction import Prediction
from colofunc.planner.search import Search

_LISTED = 10  # plans that are returned
_COMPILED = 6  # of them at most,
_CLOSE = 1.2  # whose estimates are within this factor of the best
_ALLOWANCE = 60_000  # for all builds, in nodes: about half a minute. A clock would make the choice vary between runs.
_PASSES = 4  # a build goes through the graph's nodes about this often, and once more for each microbatch
_TIE = 1.02  # times within this factor are more than the model can tell apart
_REPAIRS = 3  # budgets that are tried for one plan
_ROOM = 0.1  # of a budget: if this much more would fit, it is worth another build

_REMEDIES = {
    "parameters": "more ranks, or offloading with cf.zero(offload=)",
    "optimizer": "more ranks, an optimizer with less state, or cf.freeze",
    "activations": "shorter or fewer rows, or cf.precision",
}


def _in_order(found: list[Prediction]) -> list[Prediction]:
    """The choice, and then the others by time. A tie goes to the plan that least often makes ranks wait for others.

    Each such wait also costs whatever the slowest rank has lost since the last, which the model does not have.
    """

    def waits(each: Prediction) -> tuple[int, ...]:
        return not each.compiled, each.plan.tp, each.plan.zero == 3, each.plan.pp, each.plan.zero

    found = sorted(found, key=lambda each: each.seconds)
    choice = min((each for each in found if each.seconds <= _TIE * found[0].seconds), key=waits, default=None)
    return sorted(found, key=lambda each: each is not choice)


class Finalists:
    def __init__(self, search: Search) -> None:
        self._search, self._subject, self._left = search, search.subject, _ALLOWANCE
        self._overshoot = 1.0  # the most by which a build has passed its estimate
        self._refusal: Error | None = None

    def among(self, meshes: Sequence[Plan]) -> list[Prediction]:
        """The best plan of each kind that fits, the choice first. That one has been compiled, if any has."""
        plans: dict[Plan, Prediction] = {}
        compiled, best, scale = 0, 0.0, 1.0
        for guess in self._search.ranked(meshes):
            kind = dataclasses.replace(guess.plan, microbatches=1, cuts=(), chunks=None, remat=None)
            if len(plans) == _LISTED:
                break
            if kind in plans:
                continue
            wanted = not plans or (0 < compiled < _COMPILED and guess.seconds <= _CLOSE * best)
            if wanted and self._affords(guess.plan):
                found = self._fitted(guess)
            else:  # scaled as the best estimate was by its build, so that all the times compare
                fits = self._overshoot * guess.peak_bytes <= self._search.limits(guess.plan).max()
                found = dataclasses.replace(guess, seconds=guess.seconds * scale) if fits else None
            if found:
                if not plans:
                    best, scale = guess.seconds, found.seconds / guess.seconds
                plans[kind], compiled = found, compiled + found.compiled
        return _in_order(list(plans.values()))

    def _affords(self, plan: Plan) -> bool:
        return self._subject.nodes * (_PASSES + plan.microbatches) <= self._left

    def _built(self, plan: Plan) -> tuple[Prediction, int]:
        """And by how many bytes it passes its limits. A budget that cannot be met becomes the least that can."""
        subject = self._subject
        self._left -= subject.nodes * (_PASSES + plan.microbatches)
        step = train_step(plan(subject.fn), subject.optimizer, mesh=plan.mesh, has_aux=subject.has_aux)
        try:
            found = Forecast(step, subject.args, cluster=subject.cluster, caller="auto()")
        except BudgetTooSmall as error:
            return self._built(dataclasses.replace(plan, remat=error.least))
        limits = self._search.limits(plan)
        excess = max(peak - int(limits[rank // (plan.dp * plan.tp)]) for rank, peak in found.peaks.items())
        return Prediction(plan, found.seconds, found.peak_bytes, found.by_kind, compiled=True), excess

    def _fitted(self, guess: Prediction) -> Prediction | None:
        """What passes the limit is taken from the activations, while they have it to give."""
        plan, last = guess.plan, math.inf
        for _ in range(_REPAIRS):
            try:
                found, excess = self._built(plan)
            except Error as error:
                self._refusal = self._refusal or error
                return None
            if excess <= 0:
                return self._loosened(found, -excess)
            self._overshoot = max(self._overshoot, found.peak_bytes / guess.peak_bytes)
            before = guess.by_kind["activations"] if found.plan.remat is None else found.plan.remat
            if found.plan != plan or excess >= min(before, 0.9 * last):
                return None
            plan, last = dataclasses.replace(plan, remat=int(0.97 * (before - excess))), excess
        return None

    def _loosened(self, found: Prediction, room: int) -> Prediction:
        """Room that the estimate did not foresee goes to the activations."""
        low = found.plan.remat or 0
        for _ in range(_REPAIRS):
            if not low or room < _ROOM * low or not self._affords(found.plan):
                break
            looser, excess = self._built(dataclasses.replace(found.plan, remat=low + int(0.9 * room)))
            if excess > 0:  # a peak rises in steps
                room = max(min(room - excess, int(0.75 * room)), room // 2)
            else:
                found, low, room = min(found, looser, key=lambda each: each.seconds), low + int(0.9 * room), -excess
        return found

    def smallest(self) -> list[Prediction]:
        """For when no estimate fits: the smallest plans may yet. If they do not, it raises the error that says why."""
        self._left = max(self._left, _ALLOWANCE // 2)
        fitting, built = list[Prediction](), list[Prediction]()
        for guess in (guesses := [*itertools.islice(self._search.smallest(), _COMPILED)]):
            try:
                if self._affords(guess.plan):
                    found, excess = self._built(guess.plan)
                    (built if excess > 0 else fitting).append(found)
            except Error as error:
                self._refusal = self._refusal or error
        if fitting:
            return sorted(fitting, key=lambda prediction: prediction.seconds)
        if self._refusal and not built:
            raise self._refusal
        if not guesses:
            reasons = " ".join(self._subject.refusals.values()) or "It has too few layers, or none that can be split."
            raise Error(f"auto(): the function cannot run on that mesh. {reasons} Leave mesh= out.")
        raise Error(self._why(min(built or guesses, key=self._share)))

    def _share(self, prediction: Prediction) -> float:
        return prediction.peak_bytes / self._search.limits(prediction.plan).max()

    def _why(self, smallest: Prediction) -> str:
        kinds = sorted(((count, kind) for kind, count in smallest.by_kind.items() if count), reverse=True)
        limits = self._search.limits(smallest.plan)
        lines = [
            f"auto(): no plan fits in {' to '.join(dict.fromkeys(map(size, (limits.min(), limits.max()))))} a rank on "
            f"{self._subject.cluster}. The smallest needs {smallest.peak_bytes} bytes ({size(smallest.peak_bytes)}):",
            *(f"  {kind:14}{size(count):>12}" for count, kind in kinds),
            "It is:",
            *(f"  {line}" for line in str(smallest.plan).splitlines()),
            *(f"The function cannot have {what}. {why}" for what, why in self._subject.refusals.items()),
            f"Allow more memory, or try {_REMEDIES.get(kinds[0][1], _REMEDIES['parameters'])}.",
        ]
        return "\n".join(lines)
