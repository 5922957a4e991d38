"""What a run shows of itself: JSON Lines, TensorBoard, the loss curve and the progress bar. Rank 0 alone writes."""

import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

import colofunc as cf
from colofunc.cli import curve, folder
from colofunc.cli.text import say

_SYNC_EVERY = 20  # steps, on a GPU: reading a metric makes the host wait for the device


def records(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line's record, and the offset of its end. A kill may have cut the last line short."""
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
                if line.endswith(b"\n") and isinstance(record["step"], int):
                    yield record, file.tell()
            except (ValueError, LookupError, TypeError):
                continue


class Report:
    """Opening it forgets the steps after `start`, which the run is about to make again."""

    def __init__(self, out: Path, start: int, steps: int, on_cpu: bool) -> None:
        self._out, self._leader, self._every = out, cf.rank() == 0, 1 if on_cpu else _SYNC_EVERY
        self._pending: list[dict[str, Any]] = []
        self._shown: dict[str, str] = {}
        self._tokens, self._since, self._board = 0, math.nan, None
        if self._leader:
            path = out / folder.METRICS
            os.truncate(path, max((end for record, end in records(path) if record["step"] <= start), default=0))
            self._file, self._board = path.open("a"), _tensorboard(out / "tensorboard", start)
        self._bar = tqdm(initial=start, total=steps, unit="step", mininterval=0.5, disable=not self._leader)

    def add(self, record: dict[str, Any], tokens: int) -> None:
        """Every rank calls it, so that all of them stop if the loss is not finite."""
        self._pending.append(record)
        self._tokens += tokens
        if len(self._pending) >= self._every:
            self._write()

    def sync(self) -> None:
        """Puts every step on disk, as it must be before a checkpoint is."""
        self._write()
        if self._leader:
            os.fsync(self._file.fileno())
            if self._board:
                self._board.flush()
            found = (record for record, _ in records(self._out / folder.METRICS))
            folder.replace(self._out / "loss.svg", curve.draw(found, self._bar.n))

    def close(self) -> None:
        self._bar.close()
        if self._leader:
            self._file.close()
        if self._board:
            self._board.close()

    def _write(self) -> None:
        pending, self._pending = self._pending, []
        for record in pending:
            record = {name: x.item() if hasattr(x, "item") else x for name, x in record.items()}
            if self._leader:
                self._log(record)
            # A scaled loss may overflow its gradient, and that step is skipped.
            for name in ["loss"] if record.get("skipped") else ["loss", "grad_norm"]:
                if not math.isfinite(record.get(name, 0)):
                    raise cf.Error(
                        f"The {name} is {record[name]} at step {record['step']}, so the run stops, and saves nothing "
                        "more. The same command with --debug-nans finds the cause. A new run may need a lower --lr."
                    )

    def _log(self, record: dict[str, Any]) -> None:
        finite = {name: x if math.isfinite(x) else None for name, x in record.items()}  # JSON has no NaN
        print(json.dumps(finite), file=self._file, flush=True)
        self._shown |= {name: f"{record[name]:.3f}" for name in ("loss", "val_loss") if name in record}
        scalars = {name: x for name, x in record.items() if name != "step"}
        if math.isnan(self._since):  # the first step compiles
            self._since, self._tokens = time.perf_counter(), 0
        elif self._tokens:
            scalars["tokens_per_second"] = speed = self._tokens / (time.perf_counter() - self._since)
            self._shown["tokens/s"] = f"{speed:.0f}"
        for name, x in scalars.items() if self._board else ():
            self._board.add_scalar(name, float(x), record["step"])  # type: ignore[union-attr]
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.update()


def _tensorboard(path: Path, start: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        say("For TensorBoard's logs as well, pip install 'colofunc[tensorboard]'.")
        return None
    return SummaryWriter(path, purge_step=start + 1, flush_secs=10)
