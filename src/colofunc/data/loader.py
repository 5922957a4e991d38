"""`Loader`: batches in an order that only the seed decides, of which each rank reads its own rows."""

import collections
import itertools
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from colofunc.api.placed import Cell, Placed, form_of, place_on
from colofunc.core import tree
from colofunc.core.errors import Error, check_count, listing
from colofunc.core.mesh import Mesh, check_axis
from colofunc.core.spec import P, axes_of
from colofunc.core.tree import Tree
from colofunc.data.datasets import IGNORED
from colofunc.data.order import POOL, Draw, Order
from colofunc.data.rows import Reader
from colofunc.runtime import world

_PADDING = dict.fromkeys(("*target", "*targets", "*label", "*labels"), IGNORED)


class Loader:
    """An iterator over batches of any dataset with `len` and `[i]`, placed on `mesh`, or plain with none.

    >>> loader = Loader(torch.arange(5), 2, shuffle=False, epochs=1)
    >>> next(loader), loader.position["samples"], list(loader)
    (tensor([0, 1]), 2, [tensor([2, 3]), tensor([4])])

    `batch_size` counts the rows of all ranks, and may be a function of the step. `spec` lays each leaf out, and is
    `P("dp")` if the mesh has that axis. A loader that is given another's `position` goes on from there, on any mesh.

    With `epochs` it ends, and its `last` batch is "short", or filled up ("pad"), or left out ("drop"). `buckets` are
    the lengths that batches are padded to, after samples with similar `lengths` are put together. `padding` maps
    globs to what fills those leaves: 0, but -100 for targets and labels.

    `transform(sample, generator)` changes each sample, and its generator depends on the seed, the epoch and the sample
    alone. A thread reads `prefetch` batches ahead, or `workers` processes each do.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | Callable[[int], int],
        *,
        mesh: Mesh | None = None,
        spec: P | None = None,
        seed: int = 0,
        position: Mapping[str, int] | None = None,
        shuffle: bool = True,
        epochs: int | None = None,
        last: str = "short",
        buckets: Sequence[int] = (),
        lengths: Sequence[int] | None = None,
        padding: Mapping[str, float] | None = None,
        transform: Callable[[Any, torch.Generator], Any] | None = None,
        prefetch: int = 2,
        workers: int = 0,
    ) -> None:
        lengths = getattr(dataset, "lengths", None) if lengths is None else lengths
        size_at = batch_size if callable(batch_size) else lambda _: batch_size
        _check(dataset, size_at(0), epochs, last, buckets, lengths, spec, seed=seed, prefetch=prefetch, workers=workers)
        self._mesh = None if mesh is None else world.bind(mesh)
        sizes, at = (self._mesh.shape, place_on(self._mesh)) if self._mesh else ({}, {})
        axes = axes_of(P("dp" if "dp" in sizes else None) if spec is None else spec)
        for axis in axes:
            check_axis("Loader()", sizes, axis)
        self._order = Order(len(dataset), size_at, seed, shuffle, epochs, last, sorted(buckets), lengths)
        self._padding = dict(padding or {})
        fills = self._padding | {glob: fill for glob, fill in _PADDING.items() if glob not in self._padding}
        self._reader = Reader(dataset, transform, lengths, fills, seed, axes, sizes, at)
        self._position, self._ended = _resumed(self._order, position), False
        self._prefetch, self._workers = prefetch, workers
        self._shapes: dict[int | None, dict[str, Any]] = {}
        self._ahead: Generator[tuple[Draw, Tree], None, None] | None = None

    @property
    def position(self) -> dict[str, int]:
        """Five integers, the same on every rank. They count the batches that were taken, not those read ahead."""
        return self._position | {"order": self._order.signature(self._position["batches"])}

    def __iter__(self) -> "Loader":
        """Itself: a loader is for one use."""
        if self._ended:
            raise Error("This Loader has given all its epochs. Make a new one for each pass, or ask for more epochs.")
        return self

    def __next__(self) -> Tree:
        """The next batch."""
        if self._ahead is None:
            draws = self._order.draws(self._position["batches"], self._position["samples"])
            self._ahead = _read(self._reader, draws, self._prefetch, self._workers)
        try:
            draw, rows = next(self._ahead)
            if isinstance(rows, Error):
                raise rows
            batch = self._placed(draw, rows)
        except BaseException as error:
            self._ended = isinstance(error, StopIteration)
            self.close()  # the next call tries the same batch again, and skips none
            raise
        self._position["batches"] += 1
        self._position["samples"] += len(draw.samples)
        return batch

    def close(self) -> None:
        """Stops reading ahead, as dropping the loader does. The next batch starts it again."""
        if self._ahead is not None:
            self._ahead.close()
        self._ahead = None

    def _placed(self, draw: Draw, rows: Tree) -> Tree:
        """No rank talks to another: each knows the batch's rows and its bucket."""
        leaves, structure = tree.flatten(rows)
        shapes = {path: (list(x.shape[1:]), x.dtype) for path, x in zip(tree.paths(structure), leaves)}
        if not self._shapes:
            tree.first_matches("Loader()", self._padding, list(shapes))
            marked = any(tree.matches(glob, path) for glob in self._reader.padding for path in shapes)
            if self._order.last == "pad" and not marked:
                raise Error(
                    f"Loader(): last='pad' adds rows, and nothing in {list(shapes)} would tell them from samples. "
                    f"Say what marks them, as in padding={{{[*shapes][-1]!r}: {IGNORED}}}."
                )
        first = self._shapes.setdefault(draw.length, shapes)
        if (mesh := self._mesh) is None:
            return rows
        if mesh.size > 1 and shapes != first:  # each worker has compared only its own batches
            changes = listing(f"{path}  {first.get(path)} -> {now}" for path, now in shapes.items())
            raise Error(f"Loader(): the samples' shapes have changed:{changes}Pack them, or pass buckets= to pad them.")

        def placed(x: Tensor) -> Tensor:
            shape, reader = (draw.rows, *x.shape[1:]), self._reader
            piece = reader.layout(x.shape, range(1, x.dim())).piece(x, reader.sizes, reader.at).contiguous()
            piece = (piece.pin_memory() if mesh.device.type == "cuda" else piece).to(mesh.device, non_blocking=True)
            return Placed(form_of(shape, x.dtype, reader.layout(shape, range(x.dim())), mesh), Cell(piece), mesh.device)

        return structure.unflatten(map(placed, leaves))


def _read(reader: Reader, draws: Iterator[Draw], prefetch: int, workers: int) -> Generator[Any, None, None]:
    if workers:
        options: dict[str, Any] = {"num_workers": workers, "prefetch_factor": max(prefetch, 1), "collate_fn": _same}
        options |= {"dataset": reader, "sampler": draws, "worker_init_fn": _outlast_signals}
        yield from DataLoader(batch_size=None, generator=torch.Generator(), **options)
    elif not prefetch:
        yield from map(reader.__getitem__, draws)
    else:
        thread = ThreadPoolExecutor(1, "colofunc-loader")
        try:
            futures = (thread.submit(lambda: (draw := next(draws, None)) and reader[draw]) for _ in itertools.count())
            ahead = collections.deque(itertools.islice(futures, prefetch))
            while found := ahead.popleft().result():
                ahead.append(next(futures))
                yield found
        finally:
            thread.shutdown(wait=False, cancel_futures=True)


def _outlast_signals(worker: int) -> None:
    """torchrun and Slurm signal a rank's workers too, while it still needs batches. Only the rank ends its workers."""

    def watch() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=watch, daemon=True).start()


def _same(found: Any) -> Any:
    return found


def _resumed(order: Order, position: Mapping[str, int] | None) -> dict[str, int]:
    start = {"seed": order.seed, "size": order.size, "order": 0, "batches": 0, "samples": 0}
    if position is None:
        return start
    if not isinstance(position, Mapping) or set(position) != set(start) or min(position.values()) < 0:
        raise Error(f"Loader(): position must be what loader.position gave, with {list(start)}, not {position!r}.")
    if changed := [
        f"{key} {position[key]}, now {start[key]}" for key in ("seed", "size") if position[key] != start[key]
    ]:
        raise Error(
            f"Loader(): the position is in another order of samples. It had {'; '.join(changed)}. "
            "Give the same dataset and seed, or start with no position."
        )
    if position["order"] != order.signature(int(position["batches"])):
        raise Error(
            "Loader(): the position is in another order of samples, so some would be repeated and others skipped. "
            f"Keep shuffle as it was. With buckets, the batch size can change only after a multiple of {POOL} steps."
        )
    return {key: int(position[key]) for key in start}


def _check(
    dataset: Any, rows: Any, epochs: Any, last: str, buckets: Sequence[int], lengths: Any, spec: Any, **counts: Any
) -> None:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise Error(f"Loader(): a dataset needs len and [i], which a {type(dataset).__name__} lacks. Make it a list.")
    if not len(dataset):
        raise Error("Loader(): the dataset is empty.")
    for name, count in [("batch_size", rows), ("epochs", 1 if epochs is None else epochs)]:
        check_count("Loader()", name, count)
    for bucket in buckets:
        check_count("Loader()", "each bucket", bucket)
    if odd := [f"{name}={count!r}" for name, count in counts.items() if not isinstance(count, int) or count < 0]:
        raise Error(f"Loader(): {odd[0]} must be an integer, 0 or more.")
    if last not in ("short", "pad", "drop"):
        raise Error(f"Loader(): last must be 'short', 'pad' or 'drop', not {last!r}.")
    if last == "drop" and epochs and rows > epochs * len(dataset):
        raise Error(f"Loader(): last='drop' leaves no batch of {rows} from {len(dataset)} samples. Use 'short'.")
    if buckets and (lengths is None or len(lengths) != len(dataset)):
        raise Error("Loader(): buckets need lengths=, one for each sample, so that ranks agree without reading all.")
    if spec is not None and not isinstance(spec, P):
        raise Error(f"Loader(): spec must be one P for all leaves, such as P('dp'), not {spec!r}.")
