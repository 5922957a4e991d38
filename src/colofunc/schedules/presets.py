"""The published schedules, each a few combinators. `p` ranks run `m` microbatches."""

from colofunc.schedules.combinators import Turn, alternate, fill_gaps, in_rounds, place, split_backward
from colofunc.schedules.schedule import Schedule

# In a V a rank has two chunks: one on the way down the ranks, and one on the way back up.
F_DOWN, F_UP, B_DOWN, B_UP = ("F", 0), ("F", 1), ("B", 0), ("B", 1)


def gpipe(p: int, m: int, chunks: int = 1) -> Schedule:
    return place([*range(p)] * chunks, m)


def forward_only(p: int, m: int, chunks: int = 1) -> Schedule:
    return in_rounds(gpipe(p, m, chunks), max(1, m // p)).only("F")


def one_f_one_b(p: int, m: int) -> Schedule:
    return alternate(gpipe(p, m), warmup=lambda rank: p - 1 - rank)


def interleaved(p: int, m: int, chunks: int = 2) -> Schedule:
    rounds = max(1, m // p)  # a round of fewer than p microbatches would leave ranks idle
    ahead = (chunks - 1) * -(-m // rounds)
    return alternate(in_rounds(gpipe(p, m, chunks), rounds), warmup=lambda rank: ahead + 2 * (p - 1 - rank))


def zb_h1(p: int, m: int) -> Schedule:
    return split_backward(one_f_one_b(p, m), lag=lambda rank: rank)


def zb_h2(p: int, m: int) -> Schedule:
    return split_backward(alternate(gpipe(p, m), warmup=lambda rank: 2 * (p - 1 - rank)), lag=lambda rank: 2 * rank)


def zb_v(p: int, m: int) -> Schedule:
    return fill_gaps(_v(p, m, steady=[B_UP, F_DOWN, B_DOWN, F_UP]))


def dualpipe_v(p: int, m: int) -> Schedule:
    return fill_gaps(_v(p, m, steady=[F_DOWN, B_UP, F_UP, B_DOWN]))


def _v(p: int, m: int, steady: list[Turn]) -> Schedule:
    def warmup(rank: int) -> list[Turn]:
        below = p - 1 - rank
        return [*[F_DOWN] * 2 * below, *[F_DOWN, F_UP] * (rank + 1), *[B_UP, F_UP] * below]

    return alternate(place([*range(p), *reversed(range(p))], m), warmup, steady)
