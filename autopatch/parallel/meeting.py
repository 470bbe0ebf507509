"""Whether the ranks of a group have all come to one call, with the same batch."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

PATIENCE_SECONDS = 10
_SAMPLED = 4096


@dataclass
class _History:
    meetings: int = 0  # the same on all ranks of the group
    is_apart: bool = False


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


def digests(named: Mapping[str, Sequence[Tensor]]) -> dict[str, str]:
    """A hash of the tensors of each name, in any order. All of them together cost one host sync."""
    samples = {name: [(tensor.shape, _sample(tensor)) for tensor in tensors] for name, tensors in named.items()}
    for device in {tensor.device for tensors in named.values() for tensor in tensors if not tensor.is_cpu}:
        torch.get_device_module(device).current_stream(device).synchronize()
    return {
        name: " ".join(sorted(_hashed(repr(shape).encode() + sample.numpy().tobytes()) for shape, sample in parts))
        for name, parts in samples.items()
    }


def _sample(tensor: Tensor) -> Tensor:
    """Starts to copy to the host every integer, but only some floats, which may be whole videos."""
    values = tensor.detach().reshape(-1)
    if values.is_floating_point():
        values = values[:: len(values) // _SAMPLED | 1].float()
    return values.contiguous().to("cpu", non_blocking=True)


def _hashed(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=7).hexdigest()


def _summary(digests: Mapping[str, str]) -> str:
    return _hashed(repr(sorted(digests.items())).encode())


def differences(group: Any, digests: Mapping[str, str], device: torch.device) -> list[str]:
    """The names whose digests are not the same on all ranks. It waits for them as any collective does."""
    history = _histories.setdefault(group, _History())
    history.meetings, history.is_apart = history.meetings + 1, False
    own = torch.tensor([int(_summary(digests), 16)], device=device)
    everyone = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(everyone, own, group=group)
    if len(set(torch.cat(everyone).tolist())) == 1:
        return []
    tables: list[Any] = [None] * group.size()
    dist.all_gather_object(tables, dict(digests), group=group)
    return sorted(name for name in set().union(*tables) if len({table.get(name) for table in tables}) > 1)


def all_came(group: Any, digests: Mapping[str, str]) -> bool:
    """For a call that a script may make on one rank alone, so it goes through the store and gives up in time.

    All ranks that come get the same answer. After a no, so is every answer until ``differences`` is next called.
    """
    history = _histories.setdefault(group, _History())
    if history.is_apart:
        return False
    store = dist.distributed_c10d._get_default_store()
    key = f"autopatch/{dist.get_global_rank(group, 0)}/{group.size()}/{history.meetings}/{_summary(digests)}"
    count, verdict = f"{key}/count", f"{key}/verdict"
    if store.add(count, 1) == group.size():
        store.compare_set(verdict, "", "yes")
    started = time.monotonic()
    while not store.check([verdict]) and (waited := time.monotonic() - started) < PATIENCE_SECONDS:
        time.sleep(waited / 10)
    if store.compare_set(verdict, "", "no") != b"yes":  # the first to write decides
        history.is_apart = True
        return False
    history.meetings += 1
    if store.add(count, 1) == 2 * group.size():
        store.delete_key(count)
        store.delete_key(verdict)
    return True
