"""On a CPU, whether a tensor would be on the host or on the GPU.

The side is noted on the storage, so views share it. An operator's result has none, as to follow each would be slow.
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
    UNMOVED = "unmoved"  # a library made it without a device. It may skip a move, as both sides look equal to it.


ON_HOST = (Side.HOST, Side.PINNED)
_WRITTEN_CPU = "cpu"  # Python keeps one object for all literals of this text, and x.device.type is another
_devices: dict[tuple[Side, int | None], torch.device] = {}
_meanings: dict[int, tuple[Side, int | None]] = {}  # by id, as a torch.device takes no attribute
script = SimpleNamespace(has_used_cuda=False, has_cuda_as_default=False)


def remembered(device: torch.device, side: Side, index: int | None = None) -> torch.device:
    """An equal device, whose side and index can be asked for later."""
    device = _devices.setdefault((side, index), device)
    _meanings[id(device)] = side, index
    script.has_used_cuda |= side is Side.DEVICE
    return device


def named_by(device: Any) -> Side | None:
    """None for a device that may be either, such as ``x.device``."""
    if id(device) in _meanings:
        return _meanings[id(device)][0]
    if map_device(device, "cpu") is WAS_CUDA:
        return Side.DEVICE
    return Side.HOST if device is _WRITTEN_CPU else None


def index_of(device: Any) -> int | None:
    if id(device) in _meanings:
        return _meanings[id(device)][1]
    index = device.partition(":")[2] if isinstance(device, str) else getattr(device, "index", device)
    return int(index) if str(index).isdecimal() else None


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and torch._C._has_storage(tensor)


def of(tensor: Any) -> Side | None:
    return getattr(tensor.untyped_storage(), "_autopatch_side", None) if is_plain(tensor) else None


def put(tensor: Tensor, side: Side | None) -> Tensor:
    if is_plain(tensor):
        tensor.untyped_storage()._autopatch_side = side
        script.has_used_cuda |= side is Side.DEVICE
    return tensor


def is_on_host(tensor: Any) -> bool:
    return not torch.compiler.is_compiling() and of(tensor) in ON_HOST


def moved(source: Tensor, result: Tensor, side: Side | None, by_script: bool) -> Tensor:
    """Makes the result of a transfer from the CPU to the CPU a copy, where CUDA's would be one."""
    if result is not source or not is_plain(source):
        return result if result is source or side is None else put(result, side)
    now = of(source)
    if side is Side.HOST:
        is_copy = now not in ON_HOST
    elif side is Side.DEVICE:  # what needs a gradient is a weight or an activation, and is there already
        is_copy = now is not Side.DEVICE and (now is not None or not source.requires_grad)
    else:  # integers are token ids and labels, which a tokenizer has made
        is_copy = by_script and (now in ON_HOST or (now is not Side.DEVICE and not source.is_floating_point()))
        if not is_copy and now not in (None, Side.DEVICE):
            put(source, None)
    return put(source.clone(), side) if is_copy else source


def move_weights(module: nn.Module, side: Side) -> None:
    def move(tensor: Tensor) -> Tensor:
        if not is_plain(tensor) or of(tensor) is side:
            return tensor
        # A part of a larger buffer belongs to a wrapper, such as DeepSpeed, which trains the buffer.
        is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
        return tensor if is_part else put(tensor.clone(), side)

    module._apply(move)
