"""Tracks, in a run on the CPU, each tensor's side: whether on CUDA it would be on the host or on the device.

The side is marked on the storage, so views share it. Copies and casts of a host tensor keep it too. The results of
other operators are unmarked, as marking them would be slow.
"""

from __future__ import annotations

from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.patches.torch.names import WAS_CUDA, map_device


class Side(Enum):
    DEVICE = "device"
    HOST = "host"
    PINNED = "pinned"
    UNMOVED = "unmoved"  # made by a library with no device. The library may skip a move, as both sides look equal.


ON_HOST = (Side.HOST, Side.PINNED)
_CPU_LITERAL = "cpu"  # all "cpu" literals are this one interned object, and x.device.type is not
_devices: dict[tuple[Side, int | None], torch.device] = {}
_side_and_index: dict[int, tuple[Side, int | None]] = {}  # by id, as a torch.device takes no attribute
script = SimpleNamespace(has_used_cuda=False, has_cuda_as_default=False)
# What the script gets for x.device if x is on the host. Only its name shows that: as a destination it is unmarked.
HOST_TENSORS_DEVICE = torch.empty(0, device="cpu").device
UNMOVED_TENSORS_DEVICE = torch.empty(0, device="cpu").device


def mark_device(device: torch.device, side: Side, index: int | None = None) -> torch.device:
    """Returns a device equal to ``device``, from which ``of_device`` and ``index_of`` recover the side and index."""
    device = _devices.setdefault((side, index), device)
    _side_and_index[id(device)] = side, index
    return device


def of_device(device: Any) -> Side | None:
    """Returns the side that a device argument names, or None if it may be either, as ``x.device`` may."""
    if id(device) in _side_and_index:
        return _side_and_index[id(device)][0]
    if map_device(device, "cpu") is WAS_CUDA:
        return Side.DEVICE
    return Side.HOST if device is _CPU_LITERAL else None


def stands_for_cuda(device: Any) -> bool:
    """Says whether a CPU device, or its name, stands for CUDA. An unmarked one does once the script uses CUDA."""
    side = Side.HOST if device is HOST_TENSORS_DEVICE else of_device(device)
    return side is Side.DEVICE or (side is None and bool(script.has_used_cuda))


def index_of(device: Any) -> int | None:
    """Returns the CUDA index that a device argument names, or None if it names none."""
    if id(device) in _side_and_index:
        return _side_and_index[id(device)][1]
    index = device.partition(":")[2] if isinstance(device, str) else getattr(device, "index", device)
    return int(index) if str(index).isdecimal() else None


def is_plain(tensor: Any) -> bool:
    """Says whether this is an ordinary CPU tensor or parameter, whose storage can be marked."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and torch._C._has_storage(tensor)


def of(tensor: Any) -> Side | None:
    """Returns the tensor's side, or None if it is unmarked."""
    return getattr(tensor.untyped_storage(), "_autopatch_side", None) if is_plain(tensor) else None


def mark(tensor: Tensor, side: Side | None) -> Tensor:
    """Marks the tensor's storage with a side, and returns the tensor."""
    if is_plain(tensor):
        tensor.untyped_storage()._autopatch_side = side  # type: ignore[attr-defined]
        script.has_used_cuda |= side is Side.DEVICE
    return tensor


def is_on_host(tensor: Any) -> bool:
    return not torch.compiler.is_compiling() and of(tensor) in ON_HOST


def mark_copy(source: Tensor, copy: Tensor) -> Tensor:
    """Returns a copy or a cast of ``source``, marked as on the host if ``source`` is."""
    return mark(copy, Side.HOST) if copy is not source and is_on_host(source) else copy


def stays_whoever_asks(tensor: Tensor) -> bool:
    """Says whether ``finish_transfer`` leaves this tensor as it is, when the destination may be either side."""
    return not is_plain(tensor) or (side := of(tensor)) is Side.DEVICE or (side is None and tensor.is_floating_point())


def finish_transfer(source: Tensor, result: Tensor, side: Side | None, by_script: bool) -> Tensor:
    """Returns the result of moving ``source`` to ``side``, as a copy wherever CUDA would have made one.

    ``result`` is what torch returned for the CPU-to-CPU move. ``side`` is None if the destination may be either.
    """
    if result is not source or not is_plain(source):
        return result if result is source or side is None else mark(result, side)
    source_side = of(source)
    if side is Side.HOST:
        is_copy = source_side not in ON_HOST
    elif side is Side.DEVICE:  # an unmarked tensor that needs a gradient is taken to be on the device
        is_copy = source_side is not Side.DEVICE and (source_side is not None or not source.requires_grad)
    else:  # an unmarked integer tensor is taken for token ids or labels, made on the host
        is_copy = by_script and (
            source_side in ON_HOST or (source_side is not Side.DEVICE and not source.is_floating_point())
        )
        if not is_copy and source_side not in (None, Side.DEVICE):
            mark(source, None)
    return mark(source.clone(), side) if is_copy else source


def move_weights(module: nn.Module, side: Side) -> None:
    """Replaces the module's parameters and buffers by copies marked with ``side``, unless they are there already."""

    def move(tensor: Tensor) -> Tensor:
        if not is_plain(tensor) or of(tensor) is side:
            return tensor
        # A part of a larger buffer belongs to a wrapper, such as DeepSpeed, which trains the buffer.
        is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
        return tensor if is_part else mark(tensor.clone(), side)

    module._apply(move)
