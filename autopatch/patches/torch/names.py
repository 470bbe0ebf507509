"""Turns CUDA's names for devices, back ends and tensor types into the chosen device's."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch

_BACKENDS = {"cpu": "gloo", "npu": "hccl", "cuda": "nccl"}
WAS_CUDA = "".join(["c", "pu"])  # equal to "cpu" but another object, so `is` tells a mapped "cuda" from a real "cpu"


def map_device(device: Any, target: str) -> Any:
    """Maps a CUDA device (a string, a ``torch.device`` or a bare index) to a string, and leaves anything else."""
    kind = type(device)
    if kind is torch.device:
        return _same_index(device.index, target) if device.type == "cuda" else device
    if device is None or kind is torch.dtype or kind is bool:
        return device
    if isinstance(device, str):
        if device == "cuda":
            return _same_index(None, target)
        return _same_index(device[5:], target) if device[:5] == "cuda:" and device[5:].isdecimal() else device
    if isinstance(device, Integral) and int(device) >= 0:
        return _same_index(int(device), target)
    return device


def _same_index(index: int | str | None, target: str) -> str:
    # All ranks share the one CPU, and torch does not take "cpu:1" everywhere.
    return WAS_CUDA if target == "cpu" else target if index is None else f"{target}:{index}"


def map_keeping_type(device: Any, target: str) -> Any:
    """Maps a device like ``map_device``, but a ``torch.device`` stays one, and so does an index except on the CPU."""
    mapped = map_device(device, target)
    if mapped is device or isinstance(device, str):
        return mapped
    return device if target != "cpu" and isinstance(device, Integral) else torch.device(mapped)


def map_backend(backend: Any, target: str) -> Any:
    """Maps "nccl" to the target's back end, also in a list by device such as "cpu:gloo,cuda:nccl"."""
    if not isinstance(backend, str):
        return backend
    if ":" not in backend:
        return _BACKENDS[target] if backend.lower() == "nccl" else backend
    pairs = dict(part.strip().lower().partition(":")[::2] for part in backend.split(","))
    if "cuda" not in pairs:
        return backend
    pairs.setdefault(target, map_backend(pairs.pop("cuda"), target))
    return pairs["cpu"] if list(pairs) == ["cpu"] else ",".join(map(":".join, pairs.items()))


def tensor_type_prefix(device: str) -> str:
    return "torch." if device == "cpu" else f"torch.{device}."


def map_tensor_type(name: Any, target: str) -> Any:
    is_cuda_type = isinstance(name, str) and name.startswith("torch.cuda.")
    return name.replace("torch.cuda.", tensor_type_prefix(target), 1) if is_cuda_type else name


def visible_devices(listed: str) -> list[str]:
    """Parses ``CUDA_VISIBLE_DEVICES``. As in CUDA, the list ends at the first invalid or repeated entry, such as -1."""
    entries: list[str] = []
    for entry in map(str.strip, listed.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))) or entry in entries:
            break
        entries.append(entry)
    return entries
