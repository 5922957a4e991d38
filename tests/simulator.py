"""All ranks of a job as threads of this process, on a `torch.distributed` that is stricter than NCCL.

A rank's communication executes in the order issued, whatever its group. Links are unbuffered and have no tags, so a
send ends only when the peer has reached its next receive from this rank. The messages of one batch progress together.
Sizes and dtypes must match. Outputs hold poison until their rank waits, and nothing in flight may be written to.
"""

import contextlib
import functools
import inspect
import math
import pickle
import threading
from collections import defaultdict, deque
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from harness import misplaced

import colofunc as cf
from colofunc.api import placement
from colofunc.api.runner import Runner
from colofunc.core import compat
from colofunc.runtime import transport as transports
from colofunc.runtime import world
from colofunc.runtime.launch import pickled

_here = threading.local()
_COMBINE = [(dist.ReduceOp.SUM, torch.add), (dist.ReduceOp.MAX, torch.maximum), (dist.ReduceOp.MIN, torch.minimum)]


class Violation(AssertionError):
    """What would hang, or give garbage, on GPUs."""


class _Stopped(BaseException):
    """Another rank has failed."""


def _bits(x):
    return x.detach().as_strided((x.numel(),), (1,)).view(torch.uint8).numpy().tobytes()


def _poison(x):
    x.fill_(math.nan if x.is_floating_point() or x.is_complex() else True if x.dtype == torch.bool else 113)


@dataclass(eq=False)
class _Op:
    """One rank's side of a collective, or of a message."""

    kind: str
    group: "_Group"
    terms: tuple  # that the other side must share
    given: object = None
    out: torch.Tensor | None = None
    peer: int | None = None
    combine: object = None  # (everyone's given, own index) -> result
    result: object = None
    done: bool = False

    def __str__(self):
        return f"{self.kind}{self.terms} " + (f"on {self.group.ranks}" if self.peer is None else f"with {self.peer}")


@dataclass(eq=False)
class _Work:
    job: "_Job"
    ops: list
    watched: list = field(default_factory=list)

    def wait(self):
        self.job.block(self)
        if any(_bits(x) != bits for x, bits in self.watched):
            raise Violation(f"rank {_here.rank} wrote to a buffer of {self.ops[0]} before waiting for it")
        for op in self.ops:
            if op.out is not None:
                op.out.copy_(op.result.view(op.out.shape))
        self.job.unwaited.remove(self)


@dataclass(frozen=True)
class _Group:
    job: "_Job"
    ranks: tuple
    number: int = -1

    def message(self, kind, x, index):
        sending = kind == "send"
        given, out = (x, None) if sending else (None, x)
        return _Op(kind, self, (x.numel(), x.dtype), given, out, self.ranks[index])

    def _alone(self, kind, tensors, index, tag):
        """gloo's own send and receive, which wait only for the earlier ones on their link."""
        return self.job.issue([self.message(kind, tensors[0], index)], (self, kind, index))

    send, recv = functools.partialmethod(_alone, "send"), functools.partialmethod(_alone, "recv")


class _Job:
    def __init__(self, size, one_stream):
        self.size, self.one_stream = size, one_stream
        self.everyone = _Group(self, tuple(range(size)))
        self.groups_made = [0] * size
        self.streams = [defaultdict(deque) for _ in range(size)]
        self.turn = threading.Condition()  # held by the one rank that is running
        self.running, self.blocked, self.unwaited, self.errors = set(range(size)), {}, set(), []

    def issue(self, ops, stream):
        if _here.rank not in ops[0].group.ranks:
            raise Violation(f"rank {_here.rank} is no member of {ops[0]}")
        tensors = [x for op in ops for x in (op.given, op.out) if isinstance(x, torch.Tensor)]
        if not all(x.is_contiguous() for x in tensors):
            raise Violation(f"rank {_here.rank} gave a strided tensor to {ops[0]}")
        for op in ops:
            op.given = op.given.clone() if isinstance(op.given, torch.Tensor) else op.given
        for op in ops:
            if op.out is not None:
                _poison(op.out)
        work = _Work(self, ops, [(x, _bits(x)) for x in tensors])
        self.streams[_here.rank]["device" if self.one_stream and stream != "host" else stream].append(work)
        self.unwaited.add(work)
        return work

    def _ready(self, rank):
        """What the rank has reached and not finished."""
        return [op for works in self.streams[rank].values() if works for op in works[0].ops if not op.done]

    def _first(self, rank, group, kind=None, peer=None):
        found = (op for op in self._ready(rank) if op.group == group and op.peer == peer and kind in (None, op.kind))
        return next(found, None)

    def _advance(self, rank, op):
        if op.kind == "send" and op is self._first(rank, op.group, "send", op.peer):
            sides = [op, self._first(op.peer, op.group, "recv", rank)]
        elif op.peer is None and rank == op.group.ranks[0]:
            sides = [self._first(member, op.group) for member in op.group.ranks]
        else:
            return False
        if None in sides:
            return False
        if len({(side.terms, side.peer is None and side.kind) for side in sides}) > 1:
            raise Violation(f"mismatch: {'; '.join(map(str, sides))}")
        for index, side in enumerate(sides):
            side.result = side.combine([each.given for each in sides], index) if side.combine else op.given
            side.done = True
        return True

    def _progress(self):
        while sum(self._advance(rank, op) for rank in range(self.size) for op in self._ready(rank)):
            for works in (works for streams in self.streams for works in streams.values()):
                while works and all(op.done for op in works[0].ops):
                    works.popleft()

    def _stuck(self, rank):
        return rank in self.blocked and not all(op.done for op in self.blocked[rank].ops)

    def block(self, work):
        self.blocked[rank := _here.rank] = work
        if self._stuck(rank):
            self._progress()
            self.turn.notify_all()
        while self._stuck(rank):
            if self.errors:
                raise _Stopped
            if all(map(self._stuck, self.running)):
                lines = [f"rank {each} is at {[*map(str, self._ready(each))]}" for each in range(self.size)]
                raise Violation("\n  ".join(["deadlock:", *lines]))
            self.turn.wait()
        del self.blocked[rank]

    def run(self, rank, work, results):
        _here.rank = rank
        with self.turn:
            try:
                results[rank] = pickle.loads(work)()
                self._progress()
            except _Stopped:
                pass
            except BaseException as error:
                error.add_note(f"in simulated rank {rank}")
                self.errors.append(error)
            self.running.remove(rank)
            self.turn.notify_all()

    # What follows stands in for torch.distributed.

    def _on_host(self, kind, terms, item=None):
        op = _Op(kind, self.everyone, terms, pickle.dumps(item), combine=lambda given, _: [*map(pickle.loads, given)])
        self.issue([op], "host").wait()
        return op.result

    def new_group(self, ranks, **_):
        self._on_host("new_group", tuple(ranks))
        self.groups_made[_here.rank] += 1
        return _Group(self, tuple(ranks), self.groups_made[_here.rank])

    def all_gather_object(self, items, item):
        items[:] = self._on_host("all_gather_object", (), item)

    def _collective(self, kind, out, x, op, group, async_op):
        count = len(group.ranks)
        wanted = {"all_reduce": x.numel(), "all_gather": x.numel() * count, "reduce_scatter": x.numel() / count}[kind]
        if out.numel() != wanted:
            raise Violation(f"mismatch: {kind} of {x.numel()} elements into {out.numel()} on {count} ranks")

        def combine(given, index):
            if kind == "all_gather":
                return torch.cat(given)
            total = functools.reduce(next(fn for known, fn in _COMBINE if known == op), given)
            return total if kind == "all_reduce" else total.view(count, out.numel())[index]

        work = self.issue([_Op(kind, group, (x.numel(), x.dtype, str(op)), x, out, combine=combine)], group)
        return work if async_op else work.wait()

    def all_reduce(self, x, op=dist.ReduceOp.SUM, group=None, async_op=False):
        return self._collective("all_reduce", x, x, op, group, async_op)

    def all_gather_single(self, out, x, group, async_op=False):
        return self._collective("all_gather", out, x, None, group, async_op)

    def reduce_scatter_single(self, out, x, op, group, async_op=False):
        return self._collective("reduce_scatter", out, x, op, group, async_op)

    def P2POp(self, op, x, group, group_peer):
        return group.message("send" if op is dist.isend else "recv", x, group_peer)

    def batch_isend_irecv(self, ops):
        return [self.issue(ops, ops[0].group)]


@contextlib.contextmanager
def _installed(job, transport, alike):
    compiled, ranks = Runner.compiled, [object() for _ in range(job.size)]
    jobs, made = [], [0] * job.size

    def made_once(make, mesh):
        if made[_here.rank] == len(jobs):
            jobs.append(make(mesh))
        made[_here.rank] += 1
        return jobs[made[_here.rank] - 1]

    def compiled_for_rank(runner, call, make, variant=None):
        """Runners that the library holds would otherwise hand one rank another's program."""
        found = compiled(
            runner, call, functools.partial(made_once, make) if alike else make, (variant, ranks[_here.rank])
        )
        if wrong := misplaced(found.program):
            raise Violation(f"rank {_here.rank} mixes the host's tensors with the device's in {wrong[0]}")
        return found

    with (
        mock.patch.multiple(
            dist,
            is_initialized=lambda: True,
            get_rank=lambda: _here.rank,
            get_world_size=lambda: job.size,
            **{
                name: getattr(job, name)
                for name in ("new_group", "all_gather_object", "all_reduce", "P2POp", "batch_isend_irecv")
            },
        ),
        mock.patch.multiple(
            compat, all_gather_single=job.all_gather_single, reduce_scatter_single=job.reduce_scatter_single
        ),
        mock.patch.object(transports, "transport_for", lambda device: transport),
        mock.patch.object(world, "_groups", _PerRank(job.size)),
        mock.patch.object(placement, "_compared", _PerRank(job.size)),
        mock.patch.object(Runner, "compiled", compiled_for_rank),
    ):
        yield


class _PerRank:
    def __init__(self, size):
        self._dicts = [{} for _ in range(size)]

    def __contains__(self, key):
        return key in self._dicts[_here.rank]

    def __getitem__(self, key):
        return self._dicts[_here.rank][key]

    def __setitem__(self, key, item):
        self._dicts[_here.rank][key] = item


def simulate(sizes, work, *args, transport=transports.Transport, alike=False):
    """What `harness.on_mesh` gives, with no process started. `transport=Pairwise` runs gloo's path, by gloo's rules.

    Ranks take turns, and change over only where one waits. They share torch's generator and the warning filters.
    If they all make the same calls on the same values, `alike` lets them share each trace.
    """
    mesh = cf.Mesh("cpu", **sizes)
    job, results = _Job(mesh.size, one_stream=transport is transports.Transport), [None] * mesh.size
    sent = pickled(functools.partial(work, mesh, *args))
    threads = [threading.Thread(target=job.run, args=(rank, sent, results), daemon=True) for rank in range(mesh.size)]
    with compat.FakeTensorMode():  # a CUDA build with no GPU keeps a pointer into the thread that first enters one
        pass
    with _installed(job, transport, alike):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    if job.errors:
        raise job.errors[0]
    if job.unwaited:
        raise Violation(f"nobody waited for {[str(work.ops[0]) for work in job.unwaited]}")
    return results


def on_ranks(**sizes):
    """Decorates a test whose body takes the mesh first, and runs on every simulated rank."""

    def decorate(body):
        @functools.wraps(body)
        def test(**options):
            simulate(sizes, lambda mesh: body(mesh, **options))

        test.__signature__ = inspect.Signature([*inspect.signature(body).parameters.values()][1:])
        return test

    return decorate
