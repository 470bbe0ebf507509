"""Short hashes, by which ranks compare what they hold."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

_SAMPLED = 4096


def of_tensors(named: Mapping[str, Sequence[Tensor]]) -> dict[str, str]:
    """A hash of the tensors of each name, in any order. All of them together cost one host sync."""
    samples = {name: [(tensor.shape, _sample(tensor)) for tensor in tensors] for name, tensors in named.items()}
    for device in {tensor.device for tensors in named.values() for tensor in tensors if not tensor.is_cpu}:
        torch.get_device_module(device).current_stream(device).synchronize()
    return {
        name: " ".join(sorted(of_bytes(repr(shape).encode() + sample.numpy().tobytes()) for shape, sample in parts))
        for name, parts in samples.items()
    }


def _sample(tensor: Tensor) -> Tensor:
    """Starts to copy to the host every integer, but only some floats, which may be whole videos."""
    values = tensor.detach().reshape(-1)
    if values.is_floating_point():
        values = values[:: len(values) // _SAMPLED | 1].float()
    return values.contiguous().to("cpu", non_blocking=True)


def of_bytes(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=7).hexdigest()
