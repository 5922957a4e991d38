"""An average of the weights, kept with the optimizer's state and so split as its moments are."""

from typing import Any, NamedTuple

import optree
import torch
from colofunc_kernels.common import wide_dtype

from colofunc.core import tree
from colofunc.core.errors import Error
from colofunc.core.tree import Tree
from colofunc.optim.base import GradientTransformation, apply_updates, check_params, check_range, new_count
from colofunc.optim.rates import Rate, rate_at

Tensor = torch.Tensor


class AverageState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    average: Tree


def track_average(decay: Rate | None = 0.999) -> GradientTransformation:
    """Keeps `average = decay * average + (1 - decay) * new weights`, as `torch.optim.swa_utils.AveragedModel` does.

    >>> from colofunc.optim import chain, sgd
    >>> optimizer, params = chain(sgd(1.0), track_average(0.5)), torch.zeros(())
    >>> state = optimizer.init(params)
    >>> for _ in range(2):
    ...     updates, state = optimizer.update(torch.ones(()), state, params)
    ...     params = apply_updates(params, updates)
    >>> params, averaged_params(state, params)
    (tensor(-2.), tensor(-1.5000))

    It goes last in a chain, and leaves the updates as they are. The first step copies the weights. With
    `decay=None` all steps count equally. The average is in fp32 at least, or small terms would be lost.
    """
    if decay is not None and not callable(decay):
        check_range("track_average()", 1, decay=decay)

    def init(params: Tree) -> AverageState:
        copies = tree.tree_map(lambda x: x.detach().to(wide_dtype(x), copy=True), params)
        return AverageState(new_count(params), copies)

    def update(updates: Tree, state: AverageState, params: Tree = None) -> tuple[Tree, AverageState]:
        check_params("track_average()", updates, params)
        count = state.count.double()
        share = 1 / (count + 1) if decay is None else 1 - (count > 0).double() * rate_at(decay, count)

        def leaf(old: Tensor, new: Tensor) -> Tensor:
            return torch.lerp(old, new.to(old.dtype), share.to(old.dtype))

        return updates, AverageState(
            state.count + 1, tree.tree_map(leaf, state.average, apply_updates(params, updates))
        )

    return GradientTransformation(init, update)


def averaged_params(opt_state: Tree, params: Tree) -> Tree:
    """A copy of `params` with the average from `opt_state` in the place of each leaf that has one.

    Leaves with no average, such as frozen ones, are the params' own, and a step that donates those takes them too.
    """

    def is_average(item: Any) -> bool:
        return isinstance(item, AverageState)

    states = list(filter(is_average, optree.tree_leaves(opt_state, is_leaf=is_average)))
    if not states:
        raise Error("averaged_params(): this state has no average. Put cf.optim.track_average() last in the chain.")

    def leaf(param: Any, *averages: Tensor | None) -> Any:
        found = [x for x in averages if x is not None]
        if len(found) > 1:
            raise Error("averaged_params(): a leaf has several averages. Pass the part of the state that has one.")
        return found[0].to(param.dtype, copy=True) if found else param

    return tree.tree_map(leaf, params, *(state.average for state in states))
