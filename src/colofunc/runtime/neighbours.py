"""Finds the ranks of a CPU group that share this host, and opens mailboxes to them.

Two ranks are neighbours if each can reach the other's abstract Unix socket, and both belong to one user. The socket
only hands over descriptors, so nothing has a name that could outlive the job.
"""

import contextlib
import os
import secrets
import socket
import struct
import sys
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist

from colofunc.runtime.mailbox import Ends, Inbox, Outbox, new_ends

_MOST = 32  # neighbours, over all groups. Each takes six descriptors, of the usual 1024.
_GREETING = struct.Struct("16si")  # the listener's secret, and the caller's index
_CREDENTIALS = struct.Struct("iII")


class Neighbour(NamedTuple):
    outbox: Outbox
    inbox: Inbox


_known: weakref.WeakKeyDictionary[Any, dict[int, Neighbour]] = weakref.WeakKeyDictionary()


def neighbours(group: Any) -> dict[int, Neighbour]:
    """By their indices in the group. All its ranks must first ask at the same point."""
    if group not in _known:
        _known[group] = _meet(group) if group.size() <= _MOST else {}
    return _known[group]


def _from_group(group: Any, item: Any) -> list[Any]:
    items = [None] * group.size()
    dist.all_gather_object(items, item, group=group)
    return items


def _meet(group: Any) -> dict[int, Neighbour]:
    own, ranks = group.rank(), dist.get_process_group_ranks(group)
    name, secret = f"\0colofunc {secrets.token_hex(16)}", secrets.token_bytes(16)
    wanted = os.environ.get("COLOFUNC_SHARED_MEMORY", "1").lower() not in ("0", "false", "no", "off")
    room = _MOST - sum(map(len, _known.values()))
    with contextlib.ExitStack() as stack:
        listener = None
        if sys.platform == "linux" and wanted and len(ranks) - 1 <= room:
            with contextlib.suppress(OSError):
                listener = stack.enter_context(_listening(name))
        outboxes = {}
        for peer, address in enumerate(_from_group(group, listener and (name, secret))):
            if listener and address and peer != own:
                with contextlib.suppress(OSError):  # it is on another host, and gloo serves
                    outboxes[peer] = Outbox(_offer(address[0], address[1], own), ranks[peer])
        reached = _from_group(group, set(outboxes))
        found: dict[int, Neighbour] = {}
        while listener and (callers := {peer for peer in outboxes if own in reached[peer]} - set(found)):
            if offered := _accept(listener, secret):
                peer, ends = offered
                if peer in callers:
                    found[peer] = Neighbour(outboxes[peer], Inbox(ends, ranks[peer]))
                else:
                    ends.close()
    return found


def _listening(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(name)
    listener.listen(4 * _MOST)
    return listener


def _is_ours(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _offer(name: str, secret: bytes, index: int) -> Ends:
    """Leaves the receiver's ends of a new mailbox in a listener's queue, and gives the sender's."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connection:
        connection.connect(name)
        if not _is_ours(connection):
            raise PermissionError
        ours, theirs = new_ends()
        try:
            socket.send_fds(connection, [_GREETING.pack(secret, index)], theirs)
        except OSError:
            ours.close()
            raise
        finally:
            theirs.close()
    return ours


def _accept(listener: socket.socket, secret: bytes) -> tuple[int, Ends] | None:
    """The next offer in the queue, unless it is a stranger's."""
    with listener.accept()[0] as connection:
        if not _is_ours(connection):
            return None
        connection.setblocking(False)
        greeting, descriptors, *_ = socket.recv_fds(connection, _GREETING.size, len(Ends._fields))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    given, index = _GREETING.unpack(greeting)
    return (index, Ends(*descriptors)) if secrets.compare_digest(given, secret) else None
