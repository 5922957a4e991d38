"""A run's folder: claiming it, and what it says of the run so far."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import colofunc as cf
from colofunc.cli.options import FIELDS
from colofunc.cli.settings import KEPT

METRICS, RUN, CHECKPOINTS = "metrics.jsonl", "run.json", "checkpoints"
TOKENS = ".colofunc-tokens"  # of text, while the run lasts
_LOCK_SECONDS = 2  # a run that was just killed may need a moment to go


@contextlib.contextmanager
def claimed(given: str | None) -> Iterator[Path]:
    """The folder, which no other run can use meanwhile. If the block fails before any step, what it made is removed."""
    out = (
        Path(given) if given else next(x for n in itertools.count(1) if not os.path.lexists(x := Path("runs", str(n))))
    )
    made = [path for path in (out / RUN, out / METRICS, out, *out.parents) if not os.path.lexists(path)]
    try:
        out.mkdir(parents=True, exist_ok=True)
        log = (out / METRICS).open("ab")
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise cf.Error(f"--out: cannot write in {out}: {cause}. Name another folder.") from error
    with log:
        _lock(log, out)
        try:
            shutil.rmtree(out / TOKENS, ignore_errors=True)
            yield out
        finally:
            shutil.rmtree(out / TOKENS, ignore_errors=True)
            for path in [] if os.fstat(log.fileno()).st_size else made:
                with contextlib.suppress(OSError):
                    path.rmdir() if path.is_dir() else path.unlink()


def _lock(file: IO[bytes], out: Path) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                return  # a file system with no locks
        if time.monotonic() > deadline:
            raise cf.Error(f"--out: another run is using {out}. Stop that one, or name another folder.")
        time.sleep(0.05)


def earlier_run(out: Path, checkpoint: Path | None) -> tuple[dict[str, Any], int]:
    """What was noted of the run that is there, if it has made a step, and the step to go on from."""
    if (out / "manifest.json").exists() or any(out.glob("step-*/manifest.json")):
        raise cf.Error(f"--out: {out} is a checkpoint, or holds some. Name the run's folder, which has {METRICS}.")
    noted: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        noted = found if (found := json.loads((out / RUN).read_bytes()))["digest"] else {}
    if checkpoint:
        saved = cf.checkpoint.load(checkpoint, lazy=True)
        with contextlib.suppress(LookupError, TypeError):
            # A later start may have changed what may change, such as the steps, and died before it saved.
            later = noted if noted.get("digest") == saved["run"]["digest"] else {}
            kept = {name: later[name] for name in later.keys() & FIELDS if FIELDS[name].metadata["again"] == KEPT}
            return saved["run"] | kept, saved["data"]["batches"]
        raise cf.Error(f"--out: {checkpoint} was not saved by `colofunc train`. Name another folder.")
    if damaged := sorted((out / CHECKPOINTS).glob("step-*/manifest.json")):
        raise cf.Error(
            f"--out: no checkpoint in {out / CHECKPOINTS} is whole. `colofunc checkpoint verify {damaged[0].parent}` "
            "says why. Restore one, or delete that folder to start the run again."
        )
    logged = (out / METRICS).stat().st_size > 0
    if not noted and (logged or (out / RUN).exists()):
        file = out / (METRICS if logged else RUN)
        raise cf.Error(f"--out: {out} already has a run, which cannot be resumed. Name another, or delete {file}.")
    return noted if logged else {}, 0


def note_run(out: Path, run: dict[str, Any]) -> None:
    replace(out / RUN, json.dumps(run, indent=1, default=str) + "\n")


def replace(path: Path, text: str) -> None:
    """A reader, or a kill, finds the old text or the new."""
    with (draft := path.with_name(f".{path.name}.new")).open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
