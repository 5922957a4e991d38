"""Checkpoints among other files: how a save takes effect, which is the newest, and what may be deleted.

A save adds files under names of its own, and takes effect when its manifest is renamed into place. Until then that
manifest is `colofunc-ID.tmp`, which also marks a folder that a killed job left unfinished.
"""

import contextlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colofunc.checkpoint import manifest
from colofunc.checkpoint.manifest import NAME, OUR_FILE, Manifest, NewerFormat
from colofunc.core.errors import Error


def absolute(caller: str, path: Any) -> Path:
    """Fixed now, since a background save or a lazy leaf may outlast a change of directory."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in os.fspath(path):
        raise Error(f"{caller}: the first argument must be a path, not {path!r:.80}.")
    if "://" in os.fspath(path):
        raise Error(f"{caller}: {path} is a URL. Give a folder of a mounted file system.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def sync(folder: Path) -> None:
    """Makes the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft(folder: Path, save_id: str) -> Path:
    return folder / f"colofunc-{save_id}.tmp"


def _remove(folder: Path, chosen: Callable[[str], bool]) -> None:
    """Deletes the files that we wrote for the chosen saves, the marks last, and the folder if that empties it."""
    ours = [match for name in os.listdir(folder) if (match := OUR_FILE.fullmatch(name)) and chosen(match[1])]
    for match in sorted(ours, key=lambda match: not match[2]):
        (folder / match[0]).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def claim(folder: Path, save_id: str) -> list[Path]:
    """Starts a save, and frees the space that unfinished ones hold. Gives the folders that it made."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    if os.path.lexists(folder / NAME) and not manifest.is_ours(folder):
        raise Error(f"save(): {folder} has a {NAME} that is not a checkpoint's. Save to another folder.")
    unfinished = {match[1] for name in os.listdir(folder) if (match := OUR_FILE.fullmatch(name)) and not match[2]}
    draft(folder, save_id).touch(exist_ok=False)
    with contextlib.suppress(Error):  # a manifest that cannot be read may refer to any file
        if unfinished and (folder / NAME).exists():
            unfinished.discard(Manifest(folder).id)
        _remove(folder, unfinished.__contains__)
    return made


def commit(folder: Path, save_id: str, names: set[str], keep: int | None) -> bool:
    """Puts the save into effect if all its files are there. Any number of ranks may try; one then tidies up."""
    if not names <= set(os.listdir(folder)):
        return False
    sync(folder)
    try:
        os.replace(draft(folder, save_id), folder / NAME)
    except FileNotFoundError:
        return True
    sync(folder)
    try:
        _remove(folder, lambda other: other != save_id)
        if keep is not None:
            _prune(folder, keep)
    except OSError as error:
        warnings.warn(f"{folder} is saved, but an older checkpoint could not be deleted: {error}", stacklevel=1)
    return True


def abandon(folder: Path, save_id: str, made: list[Path]) -> None:
    """Takes back a save that has not taken effect."""
    with contextlib.suppress(OSError):
        draft(folder, save_id).unlink()
        for name in os.listdir(folder):
            if (match := OUR_FILE.fullmatch(name)) and match[1] == save_id:
                (folder / name).unlink()
        for path in made:
            path.rmdir()


def newest_first(
    parent: Path, failed: Callable[[Error], None] = lambda error: None, itself: bool = False
) -> list[Manifest]:
    """The checkpoints in a folder whose manifests can be read. `failed` hears of the others."""
    found = []
    for folder in [parent] * itself + sorted(parent.iterdir()):
        try:
            with contextlib.suppress(PermissionError):  # another user's, or lost+found
                found += [Manifest(folder)] if manifest.is_ours(folder) else []
        except Error as error:
            failed(error)
    return sorted(found, key=lambda each: (-each.saved_ns, each.folder.is_symlink()))


def newest(parent: Path) -> Path | None:
    def failed(error: Error) -> None:
        if isinstance(error, NewerFormat):  # passing over it would lose that run's progress
            raise error
        warnings.warn(f"latest() passes over a checkpoint. {error}", stacklevel=1)

    # A job that always saves to one path, and was told None, would start again and save over its progress.
    for each in newest_first(parent, failed, itself=True) if parent.exists() else ():
        try:
            each.files()
        except Error as error:
            failed(error)
        else:
            return each.folder
    return None


def _prune(saved: Path, keep: int) -> None:
    """Links, and checkpoints that are damaged or of a newer format, are neither counted nor deleted."""
    whole = []
    for each in newest_first(saved.parent):
        if each.folder != saved and not each.folder.is_symlink():
            with contextlib.suppress(Error):
                each.files()
                whole.append(each)
    for each in whole[keep - 1 :]:
        os.replace(each.folder / NAME, draft(each.folder, each.id))
    for folder in saved.parent.iterdir():
        if not folder.is_symlink() and not os.path.lexists(folder / NAME) and os.access(folder, os.R_OK | os.X_OK):
            names = os.listdir(folder) if folder.is_dir() else []
            if any((match := OUR_FILE.fullmatch(name)) and match[3] for name in names):
                _remove(folder, lambda _: True)
