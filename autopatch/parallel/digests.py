"""Short hashes, by which ranks check that they hold the same tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

_SAMPLED = 4096


def of_tensors(named: Mapping[str, Sequence[Tensor]]) -> dict[str, str]:
    """Returns a hash for each name's tensors, whatever their order. It costs one host sync for each device."""
    samples = {name: [(tensor.shape, _sample(tensor)) for tensor in tensors] for name, tensors in named.items()}
    for device in {tensor.device for tensors in named.values() for tensor in tensors if not tensor.is_cpu}:
        torch.get_device_module(device).current_stream(device).synchronize()
    return {
        name: " ".join(sorted(of_bytes(repr(shape).encode() + sample.numpy().tobytes()) for shape, sample in parts))
        for name, parts in samples.items()
    }


def _sample(tensor: Tensor) -> Tensor:
    """Starts an asynchronous copy to the host. Float tensors, which may be whole videos, are subsampled."""
    values = tensor.detach().reshape(-1)
    if values.is_floating_point():
        values = values[:: len(values) // _SAMPLED | 1].float()
    return values.contiguous().to("cpu", non_blocking=True)


def of_bytes(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=7).hexdigest()
