"""`load`: matches what is stored with what is wanted, and reads this rank's slices."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from colofunc.api.placed import Cell, Placed, place_on
from colofunc.checkpoint import encoding, folders, huggingface, manifest
from colofunc.checkpoint.encoding import Keys, has_data, shown
from colofunc.checkpoint.saving import StrPath, wait_for
from colofunc.core import tree as trees
from colofunc.core.errors import Error, describe, listing
from colofunc.core.lazy import Lazy, loaded
from colofunc.core.tree import Tree
from colofunc.graph import trace
from colofunc.runtime import spill
from colofunc.runtime.agreement import together

Tensor = torch.Tensor

_ABSENT = object()


def open_source(path: StrPath) -> manifest.Manifest | huggingface.Weights:
    folder = folders.absolute("load()", path)
    try:
        if manifest.is_ours(folder):
            return manifest.Manifest(folder)
        if found := huggingface.find(path, folder):
            return found
        if not folder.is_dir():
            raise Error(
                f"There is no checkpoint at {folder}: {'it is a file' if folder.exists() else 'no such folder'}."
            )
        if inner := folders.newest_first(folder):
            raise Error(f"{folder} is not a checkpoint, but holds some. The newest is {inner[0].folder}.")
    except OSError as error:
        raise Error(f"Cannot read {folder}: {error.strerror}.") from error
    raise Error(
        f"There is no checkpoint in {folder}: it has no {manifest.NAME} and no model.safetensors. "
        "If a save to it was cut short, use an earlier one."
    )


def load(path: StrPath, like: Tree = None, lazy: bool = False, *, partial: bool = False, donate: bool = False) -> Tree:
    """The tree that was saved at `path`, or the weights of a Hugging Face folder or name as a flat dict.

    >>> import tempfile
    >>> from colofunc.checkpoint import save
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(folder, {"weight": torch.ones(2), "epoch": 3})
    ...     load(folder, like={"weight": torch.zeros(2), "epoch": 0}), load(folder, lazy=True)
    ({'weight': tensor([1., 1.]), 'epoch': 3}, {'weight': Lazy(float32[2]), 'epoch': 3})

    `like` gives the structure, layouts and devices to load into, and is not changed. If it has placed tensors, every
    rank calls this and reads only its slices. A leaf that only one side has is an error, unless `partial`: then `like`
    supplies those that the checkpoint lacks. With `lazy`, tensors stay on disk until `init`, `place` or a runner reads
    this rank's slices. With `donate`, the placed tensors that are loaded take over the memory of `like`'s, as a step's
    results do, and those can no longer be used.
    """
    if trace.active():
        raise Error("load() cannot run inside a traced function. Load outside it, and pass the values in.")
    if (partial or donate) and like is None:
        raise Error(f"load(): {'partial' if partial else 'donate'}=True needs like=, which says what to load.")
    wait_for(folders.absolute("load()", path))
    meshes = [x.form.mesh for x in trees.leaves(like) if isinstance(x, Placed)]
    with together(any(mesh and mesh.size > 1 for mesh in meshes)):
        source = open_source(path)
        if like is None:
            return source.tree(lambda x: x if lazy and x.dim() else loaded(x))
        foreign = isinstance(source, huggingface.Weights)
        stored = source.fitted(like) if isinstance(source, huggingface.Weights) else source.tree()
        found = _match(path, stored, like, partial, may_round=foreign)
        if not (lazy or donate):
            models = [_piece(own) for keys, own in encoding.walk(like) if keys in found and isinstance(own, Tensor)]
            spill.reserve((folder, x.nbytes) for x in models if x is not None and (folder := spill.folder_of(x)))
        cells = Counter(x.cell for _, x in encoding.walk(like) if donate and isinstance(x, Placed))
        donated = {cell for cell, count in cells.items() if count == 1}  # another leaf may need a shared one
        return encoding.rebuilt(like, lambda at, own: _read(found[at], own, lazy, donated) if at in found else own)


def _match(path: StrPath, stored: Tree, like: Tree, partial: bool, may_round: bool) -> dict[Keys, Any]:
    """What is stored for each leaf of `like`."""
    found, missing, extra, misfits = {}, list[str](), list[str](), []

    def visit(keys: Keys, theirs: Any, ours: Any) -> None:
        below, stored_below = encoding.children(ours), encoding.children(theirs)
        if type(ours) is type(theirs) is list and theirs and not ours and _is_plain(theirs):  # a history, say
            found[keys] = theirs
        elif below is not None and stored_below is not None:
            others = dict(stored_below)
            for key, child in below:
                visit((*keys, key), others.pop(key, _ABSENT), child)
            for key, child in others.items():
                extra.extend(shown(own) for own, _ in encoding.walk(child, (*keys, key)))
        elif has_data(ours) and has_data(theirs):
            found[keys] = theirs
            if not _fits(theirs, ours, may_round):
                misfits.append(f"{shown(keys)}  is {_form(theirs)}, and like has {_form(ours)}")
        elif below is None and not has_data(ours) and theirs is not _ABSENT and _is_plain(theirs):
            found[keys] = theirs
        elif below is stored_below is None and not any(x is None or x is _ABSENT for x in (theirs, ours)):
            misfits.append(f"{shown(keys)}  is {_form(theirs)}, and like has {_form(ours)}")
        else:
            missing.extend(shown(own) for own, _ in encoding.walk(ours, keys))
            extra.extend(shown(own) for own, leaf in encoding.walk(theirs, keys) if leaf is not _ABSENT)

    visit((), stored, like)
    faults = [f"These have another shape, or a dtype that would change them:{listing(misfits)}"] if misfits else []
    if not partial or not found:
        faults += [f"These are in like, and not in the checkpoint:{listing(missing)}"] if missing else []
        faults += [f"These are in the checkpoint, and not in like:{listing(extra)}"] if extra else []
    if faults:
        remedy = "Check that the model and optimizer are those that were saved."
        if found and not misfits:
            remedy += " partial=True loads the leaves that both have."
        raise Error(f"load(): {path} does not fit like. {''.join(faults)}{remedy}")
    return found


def _is_plain(node: Tree) -> bool:
    return not any(has_data(leaf) for _, leaf in encoding.walk(node))


def _form(x: Any) -> str:
    return describe(x.dtype, x.shape) if has_data(x) else f"a plain {type(x).__name__}"


def _fits(stored: Any, like: Any, may_round: bool) -> bool:
    if not (isinstance(stored, Tensor) and isinstance(like, Tensor)):
        return _form(stored) == _form(like)
    if stored.shape != like.shape or not (stored.is_floating_point() and like.is_floating_point()):
        return (stored.shape, stored.dtype) == (like.shape, like.dtype)
    have, want = torch.finfo(stored.dtype), torch.finfo(like.dtype)
    return may_round or (want.eps <= have.eps and want.max >= have.max)


class _Unread(Cell):
    """Reads its piece when that is first asked for."""

    __slots__ = ("move", "read")

    def __init__(self, read: Callable[[], Tensor], move: Callable[[Tensor], Tensor]) -> None:
        super().__init__(None)
        del self.piece
        self.read: Callable[[], Tensor] | None = read
        self.move = move

    def __getattr__(self, name: str) -> Tensor:
        if name != "piece" or self.read is None:
            raise AttributeError(name)
        piece = self.move(self.read())
        self.piece, self.read = piece, None
        return piece


def _read(stored: Any, like: Any, lazy: bool, donated: set[Cell]) -> Any:
    if not isinstance(like, Tensor):
        return stored.numpy() if isinstance(stored, Lazy) else stored
    if not isinstance(stored, Lazy):
        stored = torch.as_tensor(stored)
    stored = stored.to(like.dtype)
    if not isinstance(like, Placed):
        if lazy and like.dim():
            return stored
        return loaded(stored) if like.is_meta else _mover(like)(loaded(stored))
    layout, mesh = like.form.layout, like.form.mesh
    assert layout is not None and mesh is not None
    move, sizes, at = _mover(like), mesh.shape, place_on(mesh)
    room = _taken(like) if like.cell in donated else None
    if not layout.holds(at):
        return Placed(like.form, Cell(None), like.device)
    if room is not None and not lazy and isinstance(stored, Lazy) and stored.fill:
        return Placed(like.form, Cell(stored.fill(layout.box(like.form.shape, sizes, at), room)), like.device)
    piece = stored.piece if isinstance(stored, Lazy) else lambda layout, *place: layout.piece(stored, *place).clone()
    cell = _Unread(lambda: piece(layout, sizes, at), move) if lazy else Cell(move(piece(layout, sizes, at)))
    return Placed(like.form, cell, like.device)


def _piece(x: Tensor) -> Tensor | None:
    """What this rank has of `x` now. Nothing is read."""
    if not isinstance(x, Placed):
        return None if isinstance(x, Lazy) else x
    return None if isinstance(x.cell, _Unread) and x.cell.read else x.cell.piece


def _taken(like: Placed) -> Tensor | None:
    """Takes a donated tensor's piece, if a file can be read straight into it. Any other is freed for its successor."""
    piece = _piece(like)
    like.cell.piece, like.cell.donated = None, True
    usable = piece is not None and piece.is_cpu and piece.is_contiguous() and not (piece.is_conj() or piece.is_neg())
    return piece if usable and not spill.folder_of(piece) else None


def _mover(like: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes a piece from the host to where `like` has its own: an offloaded one is not on its tensor's device."""
    if (model := _piece(like)) is None:  # unread, or donated
        if isinstance(like, Placed) and isinstance(like.cell, _Unread):
            return like.cell.move
    elif folder := spill.folder_of(model):
        return functools.partial(spill.stored, folder=folder)
    elif model.is_pinned():
        return Tensor.pin_memory
    return functools.partial(Tensor.to, device=(like if model is None else model).device)
