"""`save`, `wait` and `latest`.

Ranks talk only on the caller's thread, before and after writing. The writers themselves meet in the folder, where the
last to finish commits, so a background save needs no process group and can never block a step's collectives.
"""

import json
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from xxhash import xxh3_64_hexdigest

from colofunc.api.placed import Form, Placed, form_of
from colofunc.checkpoint import encoding, files, folders, manifest
from colofunc.checkpoint.memory import Snapshot
from colofunc.checkpoint.plan import plan
from colofunc.core.errors import Error, check_count, listing
from colofunc.core.layout import Owned, Split
from colofunc.core.lazy import Lazy, loaded
from colofunc.core.mesh import rank, world_size
from colofunc.core.tree import Tree
from colofunc.graph import trace
from colofunc.runtime import ending, spill, world
from colofunc.runtime.agreement import fingerprint, together

Tensor = torch.Tensor
StrPath = str | os.PathLike[str]

_pending: dict[tuple[int, int], "_Save"] = {}  # by process and rank: a forked child has not its parent's thread


def _me() -> tuple[int, int]:
    return os.getpid(), rank()


def join_job() -> None:
    """Under `torchrun`, a checkpoint may be the first thing that needs the process group."""
    if world_size() > 1 and not dist.is_initialized():
        world.start()


def check_tensors(caller: str, tensors: dict[str, Tensor]) -> None:
    def fault(x: Tensor) -> str | None:
        if isinstance(x, Placed):
            kinds = [placement for _, placement in (x.form.layout.items if x.form.layout else ())]
            return None if all(isinstance(kind, Split | Owned) for kind in kinds) else f"is {x.form.layout}"
        if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(x, Lazy):
            return f"is a {type(x).__name__}"
        if x.layout != torch.strided or x.is_nested or x.is_quantized:
            return "is sparse, nested or quantized"
        return "is on the meta device" if x.is_meta else None

    if odd := [f"{name}  {found}" for name, x in tensors.items() if (found := fault(x))]:
        raise Error(
            f"{caller}: these tensors cannot be stored:{listing(odd)}"
            "Give dense ones that hold values. cf.from_dtensor converts a DTensor."
        )


class _Save:
    """One rank's part in one save."""

    def __init__(self, path: StrPath, tree: Tree, keep: int | None) -> None:
        self.folder, self.keep, self.rank = folders.absolute("save()", path), keep, rank()
        if keep is not None:
            check_count("save()", "keep", keep)
            if os.path.islink(path):
                raise Error(f"save(): {path} is a link, so keep= could mean two folders. Save to {self.folder}.")
        self.tree, tensors = encoding.encode(tree)
        check_tensors("save()", tensors)
        # Wider dtypes come first, which aligns every tensor in its file.
        names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
        self.forms: dict[str, Form] = {}
        self.pieces: dict[str, Any] = {}
        for name in names:
            x = tensors[name]
            spread = isinstance(x, Placed) and x.form.mesh is not None and x.form.mesh.size > 1
            self.forms[name] = x.form if spread else form_of(tuple(x.shape), x.dtype)  # type: ignore[attr-defined]
            self.pieces[name] = x.cell.get() if isinstance(x, Placed) else x
        self.stored = dict(zip(names, plan(tuple(self.forms.values()), world_size())))
        self.described = self._describe(tree) if world_size() > 1 else {}
        self.pieces = {name: x for name, x in self.pieces.items() if self.rank in self.stored[name].files}
        self.id, self.saved_ns, self.made = secrets.token_hex(8), time.time_ns(), list[Path]()
        self.thread = threading.Thread(target=self.write, name="colofunc checkpoint", daemon=False)
        self.snapshot: Snapshot | None = None
        self.failure: Exception | None = None

    def _describe(self, tree: Tree) -> dict[str, str]:
        """All that must be the same on every rank."""
        found = {"(the folder)": str(self.folder), "(keep)": str(self.keep)}
        for keys, leaf in encoding.walk(tree):
            if not encoding.has_data(leaf):
                found[encoding.shown(keys)] = json.dumps(encoding.encode(leaf)[0])
        for name, form in self.forms.items():
            found[name] = f"{form} on {form.mesh.shape}" if form.mesh else f"{form} {fingerprint(self.pieces[name])}"
        return found

    def agree(self) -> None:
        """Only one rank writes a leaf that is not split, so what the others have there would be lost unseen."""
        digest = xxh3_64_hexdigest(json.dumps(self.described, sort_keys=True).encode())
        if self.rank == 0:
            try:
                self.made = folders.claim(self.folder, self.id)
            except (OSError, Error) as error:
                self.failure = error
        reports = world.from_all((digest, self.id, self.failure))
        _, self.id, self.failure = reports[0]
        if other := next((index for index, report in enumerate(reports) if report[0] != reports[0][0]), None):
            self._abandon()
            found = world.from_all(self.described if self.rank in (0, other) else None)
            ours, theirs = found[0], found[other]
            raise Error(
                f"save(): ranks 0 and {other} differ in:"
                f"{listing(name for name in ours | theirs if ours.get(name) != theirs.get(name))}Every rank must save "
                "the same tree to the same folder. Values that differ go through cf.place(..., local=True)."
            )

    def write(self) -> None:
        try:
            if self.failure is None and (self.pieces or self.rank == 0):
                self._write()
                self._commit()
        except Exception as error:
            self.failure = error
        finally:
            self.pieces = {}
            if self.snapshot:
                self.snapshot.release()

    def _write(self) -> None:
        draft, name = folders.draft(self.folder, self.id), manifest.file_name(self.id, self.rank)
        if not draft.exists():
            raise Error(f"save(): rank {self.rank} does not see what rank 0 put in {self.folder}. All must share it.")
        if self.rank == 0:
            if self.keep is not None:  # a clock that was set back must not make this the first to be deleted
                others = folders.newest_first(self.folder.parent)
                self.saved_ns = max([self.saved_ns, *(other.saved_ns + 1 for other in others)])
            files.write_text(draft, manifest.text_of(self.id, self.saved_ns, self.tree, self.stored).encode())
            for folder in self.made:
                folders.sync(folder.parent)
        entries = {key: files.Entry(x.dtype, tuple(x.shape)) for key, x in self.pieces.items()}
        partial = self.folder / f"{name}.tmp"
        try:
            tensors = (spill.fetched(loaded(x)) for x in self.pieces.values())
            files.write(partial, entries, tensors, {"file": name}, checked=True)
            partial.rename(self.folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def _commit(self) -> bool:
        writers = {0}.union(*(stored.files for stored in self.stored.values()))
        names = {manifest.file_name(self.id, number) for number in writers}
        return folders.commit(self.folder, self.id, names, self.keep)

    def _abandon(self) -> None:
        if self.rank == 0:
            folders.abandon(self.folder, self.id, self.made)

    def error(self) -> Error | None:
        if self.failure is None or isinstance(self.failure, Error):
            return self.failure
        cause = self.failure.strerror if isinstance(self.failure, OSError) else None
        cause = "it is not a folder" if isinstance(self.failure, FileExistsError) else cause
        error = Error(f"save(): cannot write {self.folder}: {cause or repr(self.failure)}. Earlier saves are whole.")
        error.__cause__ = self.failure
        return error

    def finish(self) -> None:
        """Once this rank has written: raises any rank's failure, on all of them."""
        try:
            with together():
                if error := self.error():
                    raise error
        except Error:
            self._abandon()
            world.from_all(None)
            raise
        with together():
            if self.rank == 0:
                # A network file system may have hidden the last files from the ranks that tried to commit.
                try:
                    if folders.draft(self.folder, self.id).exists():
                        self._commit()
                    done = manifest.is_ours(self.folder) and manifest.Manifest(self.folder).id == self.id
                except OSError as failure:
                    self.failure, done = failure, False
                if not done:
                    self._abandon()
                    raise self.error() or Error(f"save(): files vanished from {self.folder}. Does another job use it?")


def save(path: StrPath, tree: Tree, *, background: bool = False, keep: int | None = None) -> None:
    """Stores a tree in the folder `path`. Every rank calls it, and writes its own pieces.

    >>> import tempfile
    >>> from colofunc.checkpoint import load
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/step-1", {"weight": torch.ones(2), "epoch": 3})
    ...     load(latest(folder))
    {'weight': tensor([1., 1.]), 'epoch': 3}

    It is atomic and synced: if it fails or is killed, a checkpoint that was at `path` stays whole. With `background`
    it returns once the pieces are copied, and a failure is raised by the next `save` or `wait`, or at exit. `keep=N`
    then deletes all but the newest N checkpoints in the parent folder.
    """
    if trace.active():
        raise Error("save() cannot run inside a traced function. Return the values, and save them outside.")
    join_job()
    wait()
    if torch.cuda.is_initialized():  # the GPU may still be writing a piece that is on the host
        torch.cuda.synchronize()
    with together():
        work = _Save(path, tree, keep)
        if background:
            work.snapshot = Snapshot(work.pieces)
            work.pieces = work.snapshot.pieces
    work.agree()
    if background:
        work.thread.start()
        _pending[_me()] = work
    else:
        work.write()
        work.finish()


def wait() -> None:
    """Returns when the background save, if there is one, is on disk, or raises its failure. Every rank calls it."""
    if work := _pending.get(_me()):
        work.thread.join()
        del _pending[_me()]
        work.finish()


def wait_for(folder: Path) -> None:
    """Waits if a background save may write or delete this folder."""
    if (work := _pending.get(_me())) and work.folder.parent == folder.parent:
        wait()


def latest(folder: StrPath) -> Path | None:
    """The checkpoint in `folder` that was saved last and is whole, or None. Every rank calls it, and gets the same.

    `folder` counts too, if it is a checkpoint itself.
    """
    join_job()
    wait()
    found = None
    with together():
        parent = folders.absolute("latest()", folder)
        try:
            found = folders.newest(parent) if rank() == 0 else None
        except OSError as error:
            raise Error(f"latest(): cannot list {parent}: {error.strerror}.") from error
    found = world.from_all(found and found.relative_to(parent))[0]
    return found and Path(folder).expanduser() / found


def _wait_alone() -> None:
    for key in [key for key in _pending if key[0] == os.getpid()]:
        work = _pending.pop(key)
        work.thread.join()
        if error := work.error():
            raise Error(f"A background save failed. {error}") from error.__cause__


ending.waits.append(_wait_alone)
