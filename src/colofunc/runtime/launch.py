"""Starts local ranks, and ends all of them when one fails."""

import contextlib
import faulthandler
import functools
import io
import marshal
import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from colofunc.core import compat
from colofunc.core.errors import Error, check_count
from colofunc.runtime import ending, stopping, world
from colofunc.runtime.watch import Stall

Result = TypeVar("Result")

_LINGER_SECONDS = 5  # a finished rank keeps its sockets open this long, for peers that are still reading
_CAUSE_SECONDS = 0.3  # an error that another rank's failure causes may overtake the news of that failure
_LOST_PEER = re.compile(
    "Timed out waiting|wait timeout|timeout caused pair closure|(closed|reset) by peer|Broken pipe", re.I
)


class RankTraceback(Exception):
    """The traceback that an exception had in its rank."""


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, types.CodeType):  # cloudpickle would drop its file's name, which errors and tracebacks show
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)


def pickled(item: Any) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(item)
    return buffer.getvalue()


def launch(fn: Callable[..., Result], nprocs: int, *args: Any) -> list[Result]:
    """`[fn(*args) on each of nprocs local ranks]`.

    `fn` may be a closure or a notebook's function, and runs under the caller's default dtype.
    The first exception in any rank ends them all, and is raised here. A rank that dies or stalls is named in an error.
    """
    check_count("launch()", "nprocs", nprocs)
    if dist.is_initialized() or "TORCHELASTIC_RUN_ID" in os.environ:
        raise Error("launch(): this process is already a rank of a job. Call the function directly.")
    try:
        work = pickled((fn, args, torch.get_default_dtype()))
    except (TypeError, pickle.PicklingError) as error:
        raise Error(f"launch(): cannot send the function to the ranks: {error}. Make that inside it.") from error

    context: Any = multiprocessing.get_context("spawn")
    if not torch.cuda.is_available() and sys.platform == "linux":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["colofunc", *compat.LAZY_IMPORTS])
    ranks: dict[Connection, Any] = {}
    shared = context.RawArray("b", nprocs + 1)  # see `stopping.shared`
    with tempfile.TemporaryDirectory(prefix="colofunc-") as folder, _passing_signals(ranks, shared):
        try:
            for rank in range(nprocs):
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=_run_rank, args=(theirs, Path(folder), _environment(rank, nprocs), shared)
                )
                with _main_hidden():
                    process.start()
                ranks[ours] = process
                theirs.close()
            for pipe in ranks:
                with contextlib.suppress(ConnectionError):  # `_collect` says how that rank died
                    pipe.send_bytes(work)
            results = _collect(ranks, Path(folder))
        except BaseException:
            _signal_groups(ranks, signal.SIGKILL)
            for process in ranks.values():
                process.kill()  # it may have no group yet
            raise
        finally:
            for pipe in ranks:
                pipe.close()
            for process in ranks.values():
                process.join(_LINGER_SECONDS)
                process.kill()
                process.join()
    return results


def _signal_groups(ranks: dict[Connection, Any], number: int) -> None:
    """Each rank leads a process group, which holds whatever it has started."""
    for process in ranks.values():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)


def _passing_signals(ranks: dict[Connection, Any], shared: Any) -> contextlib.AbstractContextManager[None]:
    """SIGTERM and Ctrl-C go to ranks that are in `stop_signal`. If none is, they do here what they always do."""
    usual = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    requests = stopping.Requests()

    def stop(number: Any, frame: Any) -> None:
        if any(shared[:-1]):
            shared[-1] = 1
            requests(number, frame)
        elif callable(handler := usual[number]):
            handler(number, frame)
        else:
            _signal_groups(ranks, signal.SIGKILL)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def suspend(number: int, frame: Any) -> None:
        _signal_groups(ranks, signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        _signal_groups(ranks, signal.SIGCONT)

    handlers = {number: stop for number, handler in usual.items() if handler != signal.SIG_IGN}
    at_terminal = signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL
    return stopping.handling(handlers | {signal.SIGTSTP: suspend} if at_terminal else handlers)


def _environment(rank: int, nprocs: int) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return {
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        **os.environ,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(nprocs)),
    }


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Keeps multiprocessing from running the user's script again in each rank: the function travels by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _collect(ranks: dict[Connection, Any], folder: Path) -> list[Any]:
    pipes, results = list(ranks), dict[int, Any]()
    lost: dict[int, tuple[BaseException, str]] = {}  # errors that only say that a peer has gone
    while pending := [pipe for rank, pipe in enumerate(pipes) if rank not in results and rank not in lost]:
        if not (ready := wait(pending, _CAUSE_SECONDS if lost else None)):
            break
        reports = {}
        for rank, pipe in enumerate(pipes):  # a death comes before the errors that it causes in other ranks
            if pipe in ready:
                try:
                    reports[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    raise Error(f"launch(): {_death(ranks, rank, folder)}") from None
        for rank, (payload, trace) in reports.items():
            if trace is None:
                results[rank] = pickle.loads(payload)
            elif isinstance(error := _rebuild(payload, trace), RuntimeError) and _LOST_PEER.search(str(error)):
                lost[rank] = error, trace
            else:
                _raise(rank, error, trace)
    for rank, (error, trace) in lost.items():
        if results:
            error.add_note(f"Rank {min(results)} had returned by then. Every rank must make the same calls.")
        elif stall := _stall(ranks, folder):
            error = Error(f"launch(): {stall}")
        _raise(rank, error, trace)
    return [results[rank] for rank in range(len(pipes))]


def _raise(rank: int, error: BaseException, trace: str) -> NoReturn:
    raise error from RankTraceback(f"in rank {rank}:\n{trace}")


def _rebuild(payload: bytes, trace: str) -> BaseException:
    try:
        return pickle.loads(payload)
    except Exception:
        return RuntimeError(trace.strip().splitlines()[-1])


def _death(ranks: dict[Connection, Any], rank: int, folder: Path) -> str:
    (process := list(ranks.values())[rank]).join(_LINGER_SECONDS)
    code = process.exitcode or 0
    if code == -signal.SIGABRT and (stall := _stall(ranks, folder)):  # how NCCL ends a rank that waited too long
        return stall
    cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
    hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
    return f"rank {rank} died with {cause}.{hint}{_last_words(folder, rank)}"


def _stall(ranks: dict[Connection, Any], folder: Path) -> str | None:
    """What a rank found out during a wait that has only just timed out."""
    path = folder / "stall"
    if not path.exists() or time.time() - path.stat().st_mtime > world.timeout().total_seconds() / 2 + _LINGER_SECONDS:
        return None
    text, silent = pickle.loads(path.read_bytes())
    for rank in silent:
        with contextlib.suppress(ProcessLookupError):
            for number in (signal.SIGUSR2, signal.SIGCONT):
                os.kill(list(ranks.values())[rank].pid, number)
    time.sleep(_CAUSE_SECONDS if silent else 0)
    return text + "".join(_last_words(folder, rank) for rank in silent)


def _last_words(folder: Path, rank: int) -> str:
    text = path.read_text(errors="replace").strip() if (path := folder / f"stack {rank}").exists() else ""
    return text and f"\nTraceback of rank {rank}:\n{text}"


def _note_stall(folder: Path, stall: Stall) -> None:
    (draft := folder / f"stall {os.getpid()}").write_bytes(pickle.dumps(stall))
    draft.replace(folder / "stall")


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)


def _run_rank(pipe: Connection, folder: Path, environment: dict[str, str], shared: Any) -> None:
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which ends the ranks
    os.setpgid(0, 0)
    for number in (signal.SIGTTOU, signal.SIGTTIN):  # a terminal would stop a group that is not in its foreground
        signal.signal(number, signal.SIG_IGN)
    os.register_at_fork(after_in_child=pipe.close)  # or a loader's workers would hide this rank's death
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # These write from C, so they work after a crash, and while Python's lock is held.
    stack = os.open(folder / f"stack {environment['RANK']}", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stack)
    stopping.shared = shared
    payload, trace = b"", None
    try:
        work = pipe.recv_bytes()
        store = dist.FileStore(str(folder / "store"), int(environment["WORLD_SIZE"]))
        world.start(store, functools.partial(_note_stall, folder))
        fn, args, default_dtype = pickle.loads(work)
        torch.set_default_dtype(default_dtype)
        result = fn(*args)
        ending.finish()  # a rank leaves without running what `atexit` holds
        payload = cloudpickle.dumps(result)
    except BaseException as error:
        trace = traceback.format_exc()
        with contextlib.suppress(Exception):
            payload = cloudpickle.dumps(error)
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send((payload, trace))
    pipe.poll(_LINGER_SECONDS)
