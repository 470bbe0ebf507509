"""Keeps each rank's shard of a tensor that a script may read later, on any of the ranks, without the others' help.

Most scripts never read it, so nothing is sent until one does. If all ranks of the group then come to read it, they
all-gather it. Otherwise a thread on each rank passes its shard through the key-value store, whatever the rank's main
thread is doing or waiting for. That is slow, so the caller should gather in advance once a script has read.

The threads talk through one log in the store, whose lines are ``[sender, receiver, verb, name]``:

    ask    the receiver is to upload its shard of the tensor ``name``
    leave  the sender is about to exit, so the receiver must fetch what it may still need
    free   the sender needs nothing more from the receiver
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base.errors import AutopatchError
from autopatch.parallel.split import Split

_IDLE_SECONDS, _BUSY_SECONDS = 0.25, 0.005  # between two looks at the store
_MEETING_SECONDS = 2.0  # how long a reader waits for the others to come and read too
_LINGER_SECONDS = 10.0  # how long an exiting rank waits for the others to exit too, before it hands its shards over
_PATIENCE_SECONDS = 120.0  # how long a rank waits for any sign of another's thread
_CHUNK_BYTES = 2**22  # the store refuses values over 8 MB
_ALL = -1  # in place of a receiver


@dataclass(eq=False)
class Ticket:
    """A claim on all shards of one tensor. They are kept for as long as any rank holds its ticket."""

    shelf: Shelf
    name: str
    own: Tensor
    split: Split
    dim: int
    on_read: Callable[[], None]
    is_being_read: bool = False
    received: dict[int, Tensor] = field(default_factory=dict)  # the other ranks' shards, on the host

    def __call__(self, all_gather: Callable[[], Tensor]) -> Tensor:
        """Returns the whole tensor. ``all_gather`` is the collective for it, which runs only if all ranks call this."""
        self.on_read()
        return self.shelf.read(self, all_gather)


@dataclass
class _Item:
    shard: Tensor
    is_written: Any  # on an accelerator, the event after which the shard has its values
    chunks: int = 0  # how many are in the store

    def on_host(self) -> Tensor:
        if self.is_written is None:
            return self.shard
        module = torch.get_device_module(self.shard.device)
        module.set_device(self.shard.device)  # for this thread only
        stream = module.Stream()  # the main one may be waiting for the reader to join a collective
        with module.stream(stream):
            stream.wait_event(self.is_written)
            return self.shard.cpu()


class Shelf:
    """This rank's shards of the tensors that some rank of the group may still read, and the thread that serves them."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._peers = group.rank(), set(range(group.size())) - {group.rank()}
        self._groups, self._pid = (ref(dist.group.WORLD), ref(group)), os.getpid()
        self._base: Any = dist.distributed_c10d._get_default_store()  # may be the server, which must outlive the group
        while isinstance(self._base, dist.PrefixStore):  # type: ignore[attr-defined]
            self._base = self._base.underlying_store
        # A connection of its own, since a wait of the main thread's would block the shared one.
        is_tcp = isinstance(self._base, dist.TCPStore)  # type: ignore[attr-defined]
        self._client = dist.TCPStore(self._base.host, self._base.port) if is_tcp else self._base  # type: ignore[attr-defined]
        self._is_host = is_tcp and dist.get_rank() == 0
        visit = self._client.add(f"autopatch/shelves/{dist.get_rank()}", 1)  # the store outlives a restart of the ranks
        self._open_count = f"autopatch/shelves/open/{visit}"
        self._client.add(self._open_count, 1)
        prefix = f"autopatch/shelf/{dist.get_global_rank(group, 0)}/{group.size()}/{visit}"
        self._store: Any = dist.PrefixStore(prefix, self._client)  # type: ignore[attr-defined]
        self._store.add("lines", 0)

        self._items: dict[str, _Item] = {}
        self._tickets: WeakValueDictionary[str, Ticket] = WeakValueDictionary()
        self._said: set[tuple[int, str, str]] = set()
        self._heard: set[tuple[int, str, str]] = set()
        self._lines, self._last_activity = 0, 0.0
        self._exit_time: float | None = None
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="autopatch shelf", daemon=True)
        self._thread.start()
        Finalize(self, self._close, exitpriority=0)  # unlike atexit, it also runs in a child of multiprocessing

    def put(self, name: str, shard: Tensor, split: Split, dim: int, on_read: Callable[[], None]) -> Ticket:
        """Keeps this rank's shard. All ranks of the group must give it the same ``name``, which is used only once."""
        module = torch.get_device_module(shard.device)
        event = None if shard.is_cpu else module.current_stream(shard.device).record_event()
        with self._lock:
            self._items[name] = _Item(shard, event)
            self._tickets[name] = ticket = Ticket(self, name, shard, split, dim, on_read)
        return ticket

    def wanted(self) -> list[str]:
        """Returns the names for which this rank still holds a ticket."""
        with self._lock:
            return list(self._tickets)

    def keep_only(self, names: Collection[str]) -> None:
        """Frees all other shards. ``names`` are those that any rank of the group has ``wanted``."""
        with self._lock:
            dropped = {name: self._items.pop(name) for name in self._items.keys() - set(names)}
        for name, item in dropped.items():
            for index in range(item.chunks):
                self._store.delete_key(f"{name}/{self._rank}/{index}")

    def read(self, ticket: Ticket, all_gather: Callable[[], Tensor]) -> Tensor:
        if os.getpid() != self._pid:
            raise AutopatchError("autopatch: under --cp, read logits or hidden states before you fork, not after.")
        if not ticket.received and self._all_have_come(ticket.name):
            return all_gather()
        ticket.is_being_read, self._last_activity = True, time.monotonic()
        self._wake.set()
        while missing := self._peers - ticket.received.keys():
            if not self._thread.is_alive() or time.monotonic() - self._last_activity > _PATIENCE_SECONDS:
                raise AutopatchError(
                    f"autopatch: under --cp, these logits or hidden states need a shard from rank {min(missing)} of "
                    "the group, which has died or cannot be reached. Read them before it, or the job's rank 0, ends."
                )
            time.sleep(_BUSY_SECONDS)
        parts = {**ticket.received, self._rank: ticket.own}
        return torch.cat([parts[rank].to(ticket.own.device) for rank in sorted(parts)], ticket.dim)

    def _all_have_come(self, name: str) -> bool:
        """Says whether all ranks read this tensor now, with the same collectives behind them. All get one answer."""
        world, group = (reference() for reference in self._groups)
        is_main = threading.current_thread() is threading.main_thread() and torch._C._current_graph_task_id() == -1
        with suppress(RuntimeError):  # a backend may not count its collectives, and the store may be gone
            if is_main and group is not None and dist.is_initialized() and dist.group.WORLD is world:
                place = "/".join(str(each._get_sequence_number_for_group()) for each in (world, group))  # type: ignore[union-attr]
                is_last = self._store.add(f"{name}/{place}", 1) > len(self._peers)
                deadline = time.monotonic() + _MEETING_SECONDS
                while not (is_last or self._store.check([f"{name}/how"]) or time.monotonic() > deadline):
                    time.sleep(_BUSY_SECONDS)
                return bool(self._store.compare_set(f"{name}/how", "", "all" if is_last else "alone") == b"all")
        return False

    def _close(self) -> None:
        """Delays the process's exit until no other rank can need its shards, unless it is failing."""
        patience = _PATIENCE_SECONDS
        if sys.exc_info()[0] not in (None, SystemExit) or hasattr(sys, "last_value"):
            self._peers, self._is_host, patience = set(), False, 1.0
        self._exit_time = self._last_activity = time.monotonic()
        self._wake.set()
        while self._thread.is_alive() and time.monotonic() - self._last_activity < patience:  # a store may hang
            self._thread.join(0.1)

    # The methods below run in the thread.

    def _serve(self) -> None:
        with suppress(RuntimeError):  # the process that holds the store may end first
            while not self._turn():
                is_busy = self._exit_time is not None or time.monotonic() - self._last_activity < 1
                self._wake.wait(_BUSY_SECONDS if is_busy else _IDLE_SECONDS)
                self._wake.clear()
            self._client.add(self._open_count, -1)
            # If the store is in this process, it ends with it.
            while self._is_host and self._client.add(self._open_count, 0):
                if self._lingered() > _LINGER_SECONDS and time.monotonic() - self._last_activity > 1:
                    break
                time.sleep(_IDLE_SECONDS if self._exit_time is None else _BUSY_SECONDS)
        self._items.clear()
        self._base = None

    def _lingered(self) -> float:
        return 0.0 if self._exit_time is None else time.monotonic() - self._exit_time

    def _turn(self) -> bool:
        """Does what the log asks for, and fetches what is needed. Returns whether the thread may end."""
        self._listen()
        with self._lock:
            tickets = [] if self._exit_time is not None else list(self._tickets.values())
        for peer in self._peers:
            is_leaving = (peer, "leave", "") in self._heard
            needed = [x for x in tickets if (is_leaving or x.is_being_read) and peer not in x.received]
            for ticket in needed:
                self._say(peer, "ask", ticket.name)
                self._download(ticket, peer)
            if is_leaving and not needed:
                self._say(peer, "free")
        if all((peer, "free", "") in self._said for peer in self._peers):
            return True  # they have all left
        is_destroyed = not dist.is_initialized() or dist.group.WORLD is not self._groups[0]()
        if tickets or not (is_destroyed or self._exit_time is not None):
            return False
        self._say(_ALL, "free")
        waited_for = [peer for peer in self._peers if (peer, "free", "") not in self._heard]
        if waited_for and self._lingered() > _LINGER_SECONDS:
            self._say(_ALL, "leave")
            is_asked = any(verb == "ask" and sender in waited_for for sender, verb, _ in self._heard)
            return time.monotonic() - self._last_activity > (_PATIENCE_SECONDS if is_asked else _LINGER_SECONDS)
        return not waited_for

    def _say(self, receiver: int, verb: str, name: str = "") -> None:
        if (receiver, verb, name) not in self._said:
            self._said.add((receiver, verb, name))
            self._store.append("log", json.dumps([self._rank, receiver, verb, name]) + "\n")
            self._store.add("lines", 1)
            self._last_activity = time.monotonic()

    def _listen(self) -> None:
        if self._store.add("lines", 0) <= self._lines:
            return
        lines = self._store.get("log").splitlines()[self._lines :]
        self._lines, self._last_activity = self._lines + len(lines), time.monotonic()
        for sender, receiver, verb, name in map(json.loads, lines):
            if receiver in (self._rank, _ALL):
                self._heard.add((sender, verb, name))
                if verb == "ask" and (item := self._items.get(name)) is not None and not item.chunks:
                    self._upload(name, item)

    def _upload(self, name: str, item: _Item) -> None:
        chunks = item.on_host().contiguous().view(-1).view(torch.uint8).split(_CHUNK_BYTES)
        item.chunks = len(chunks)
        for index, chunk in enumerate(chunks):
            self._store.set(f"{name}/{self._rank}/{index}", chunk.numpy().tobytes())
        self._last_activity = time.monotonic()

    def _download(self, ticket: Ticket, peer: int) -> None:
        shape = list(ticket.own.shape)
        shape[ticket.dim] = ticket.split.sizes[peer]
        count = max(1, -(-torch.Size(shape).numel() * ticket.own.element_size() // _CHUNK_BYTES))
        if not self._store.check([f"{ticket.name}/{peer}/{count - 1}"]):
            return
        shard = torch.empty(shape, dtype=ticket.own.dtype, device="cpu")
        for index, chunk in enumerate(shard.view(-1).view(torch.uint8).split(_CHUNK_BYTES)):
            memoryview(chunk.numpy())[:] = self._store.get(f"{ticket.name}/{peer}/{index}")
            self._last_activity = time.monotonic()
        ticket.received[peer] = shard


_shelves: WeakKeyDictionary[dist.ProcessGroup, Shelf] = WeakKeyDictionary()


def of(group: dist.ProcessGroup) -> Shelf:
    """Returns the group's shelf. All of its ranks must make the first call."""
    if group not in _shelves:
        _shelves[group] = Shelf(group)
    return _shelves[group]


def wanted(group: dist.ProcessGroup) -> list[str]:
    """Returns the names of the tensors that this rank may still read."""
    return _shelves[group].wanted() if group in _shelves else []


def keep_only(group: dist.ProcessGroup, names: Collection[str]) -> None:
    """Frees this rank's shards of all other tensors."""
    if group in _shelves:
        _shelves[group].keep_only(names)
