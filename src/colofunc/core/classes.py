"""Sorts things into classes, from the news that two belong together."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Classes(Generic[Item]):
    """
    >>> classes = Classes()
    >>> classes.join("ab"); classes.join("bc")
    >>> classes.leader("c"), classes.leader("d")
    ('a', 'd')
    """

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def join(self, items: Sequence[Item]) -> None:
        for other in items[1:]:
            self._parents[self.leader(other)] = self.leader(items[0])

    def leader(self, item: Item) -> Item:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)
            item = parent
        return item
