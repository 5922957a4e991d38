"""Starts local ranks, and ends all of them when one fails."""

import contextlib
import io
import marshal
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from colofunc.core import compat
from colofunc.core.errors import Error, check_count
from colofunc.runtime import world

Result = TypeVar("Result")

_LINGER_SECONDS = 5  # a finished rank keeps its sockets open this long, for peers that are still reading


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
    The first exception in any rank ends them all, and is raised here.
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
    with tempfile.TemporaryDirectory(prefix="colofunc-") as folder:
        try:
            for rank in range(nprocs):
                ours, theirs = context.Pipe()
                process = context.Process(target=_run_rank, args=(theirs, folder, _environment(rank, nprocs)))
                with _main_hidden():
                    process.start()
                ranks[ours] = process
                theirs.close()
            for pipe in ranks:
                with contextlib.suppress(ConnectionError):  # `_collect` says how that rank died
                    pipe.send_bytes(work)
            results = _collect(ranks)
        except BaseException:
            for process in ranks.values():
                process.kill()
            raise
        finally:
            for pipe in ranks:
                pipe.close()
            for process in ranks.values():
                process.join(_LINGER_SECONDS)
                process.kill()
                process.join()
    return results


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


def _collect(ranks: dict[Connection, Any]) -> list[Any]:
    pipes, results = list(ranks), dict[int, Any]()
    while len(results) < len(pipes):
        ready = wait([pipe for rank, pipe in enumerate(pipes) if rank not in results])
        reports = {}
        for rank, pipe in enumerate(pipes):  # a death comes before the errors that it causes in other ranks
            if pipe in ready:
                try:
                    reports[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    ranks[pipe].join(_LINGER_SECONDS)
                    code = ranks[pipe].exitcode or 0
                    cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
                    raise Error(f"launch(): rank {rank} died with {cause}.") from None
        for rank, (payload, trace) in reports.items():
            if trace is not None:
                raise _rebuild(payload, trace) from RankTraceback(f"in rank {rank}:\n{trace}")
            results[rank] = pickle.loads(payload)
    return [results[rank] for rank in range(len(pipes))]


def _rebuild(payload: bytes, trace: str) -> BaseException:
    try:
        return pickle.loads(payload)
    except Exception:
        return RuntimeError(trace.strip().splitlines()[-1])


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_rank(pipe: Connection, folder: str, environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which ends the ranks
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    payload, trace = b"", None
    try:
        work = pipe.recv_bytes()
        world.start(dist.FileStore(os.path.join(folder, "store"), int(environment["WORLD_SIZE"])))
        fn, args, default_dtype = pickle.loads(work)
        torch.set_default_dtype(default_dtype)
        payload = cloudpickle.dumps(fn(*args))
    except BaseException as error:
        trace = traceback.format_exc()
        with contextlib.suppress(Exception):
            payload = cloudpickle.dumps(error)
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send((payload, trace))
    pipe.poll(_LINGER_SECONDS)
