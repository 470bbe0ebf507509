"""Moves saved tensors to pinned host memory while forward goes on, and back while backward is a layer away.

Each layer's tensors form a batch. The copies run on a side stream, and the device holds at most two batches at a time.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from autopatch.kernels.memory.graph import has_memory, is_weight
from autopatch.kernels.memory.values import Kept

FEWEST_BYTES = 2**14  # a smaller tensor is not worth two copies
_latest: weakref.WeakValueDictionary[torch.device, _Batch] = weakref.WeakValueDictionary()


def can_move(tensor: Tensor) -> bool:
    """Says whether this is an activation on an accelerator, and large enough to move."""
    is_on_accelerator = tensor.device.type not in ("cpu", "meta")
    return is_on_accelerator and not is_weight(tensor) and has_memory(tensor) and tensor.nbytes >= FEWEST_BYTES


def move(values: Iterable[Kept]) -> None:
    """Starts to copy the values' tensors to the host as one batch. Views of one storage are copied once."""
    groups: defaultdict[tuple[torch.device, int, torch.dtype], list[Kept]] = defaultdict(list)
    for value in dict.fromkeys(values):
        groups[value.tensor.device, value.tensor.untyped_storage().data_ptr(), value.tensor.dtype].append(value)
    for device in {device for device, _, _ in groups}:
        batch = _Batch(device)
        for group in (group for key, group in groups.items() if key[0] == device):
            block = _Block(batch, group[0].tensor)
            for value in group:
                value.move_to(_View(block, value.tensor))


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class _Batch:
    def __init__(self, device: torch.device) -> None:
        self.runtime, self.device, self.stream = torch.get_device_module(device), device, _side_stream(device)
        self.blocks: weakref.WeakSet[_Block] = weakref.WeakSet()
        self.is_needed = False
        previous, _latest[device] = _latest.get(device), self
        self._previous = previous and weakref.ref(previous)
        if previous is not None and not previous.is_needed:
            # Its copies have had a whole layer's time. Waiting for them keeps forward from outrunning the bus.
            self.computing().wait_stream(self.stream)
            for block in previous.blocks:
                block.on_device = None
        self.stream.wait_stream(self.computing())

    def computing(self) -> Any:
        return self.runtime.current_stream(self.device)

    def note_use(self) -> None:
        """At the first use in backward, fetches what is missing of this batch, and then the batch before it."""
        if not self.is_needed:
            self.is_needed = True
            for batch in (self, self._previous and self._previous()):
                for block in batch.blocks if batch else ():
                    block.fetch()


class _Block:
    """One storage, as a flat tensor."""

    def __init__(self, batch: _Batch, tensor: Tensor) -> None:
        flat = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
        self.batch, self._arrival = batch, None
        self.on_device: Tensor | None = flat.data  # not a view, whose base would be the tensor itself
        self._on_host = torch.empty(flat.shape, dtype=flat.dtype, device="cpu", pin_memory=True)
        with batch.runtime.stream(batch.stream):
            self._on_host.copy_(flat, non_blocking=True)
        batch.blocks.add(self)

    def fetch(self) -> None:
        if self.on_device is None:
            self.on_device, self._arrival = self._copy_back()

    def _copy_back(self) -> tuple[Tensor, Any]:
        batch = self.batch
        flat = torch.empty_like(self._on_host, device=batch.device)
        batch.stream.wait_stream(batch.computing())  # which may still be using that memory
        with batch.runtime.stream(batch.stream):
            flat.copy_(self._on_host, non_blocking=True)
        flat.record_stream(batch.stream)  # backward may free it unread
        return flat, batch.stream.record_event()

    def get(self) -> Tensor:
        self.batch.note_use()
        self.fetch()
        if self._arrival is not None:
            self.batch.computing().wait_event(self._arrival)
        assert self.on_device is not None
        return self.on_device

    def peek(self) -> Tensor:
        flat, arrival = self._copy_back()
        self.batch.computing().wait_event(arrival)
        return flat


class _View:
    def __init__(self, block: _Block, like: Tensor) -> None:
        self._block, self._layout = block, (like.shape, like.stride(), like.storage_offset())

    def get(self) -> Tensor:
        return self._block.get().as_strided(*self._layout)

    def peek(self) -> Tensor:
        return self._block.peek().as_strided(*self._layout)
