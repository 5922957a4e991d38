"""Who holds each block of the cache."""

import heapq
from collections.abc import Iterable


class Pool:
    """Counts the holders of each block. The lowest free one goes first, so spare memory stays untouched."""

    def __init__(self, count: int) -> None:
        self._free, self._holders = list(range(count)), [0] * count

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        self._holders[block := heapq.heappop(self._free)] = 1
        return block

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def share(self, blocks: Iterable[int]) -> list[int]:
        shared = list(blocks)
        for block in shared:
            self._holders[block] += 1
        return shared

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] -= 1
            if not self._holders[block]:
                heapq.heappush(self._free, block)
