"""Implements ``torch.cuda.memory`` on a CPU, from the resident set, as torch keeps no count of CPU tensors."""

from __future__ import annotations

import gc
import os
import pickle
import resource
import sys
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from autopatch.patches import context
from autopatch.patches.torch.cpu import sides

_MOMENTS = ("current", "peak", "allocated", "freed")
_SIZES = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
# These describe the blocks and the events of a caching allocator. The CPU has none, so they are 0.
_BLOCKS = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
_OVERSIZE = ("oversize_allocations", "oversize_segments")
_EVENTS = (
    "num_alloc_retries", "num_ooms", "num_oom_rejections", "num_sync_all_streams", "num_device_alloc",
    "num_device_free",
)  # fmt: skip
_PINNED = ("allocations", "allocated_bytes", "active_requests", "active_bytes")


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


empty_cache = empty_host_cache = set_per_process_memory_fraction = _set_allocator_settings = (
    caching_allocator_enable
) = _nothing
reset_accumulated_memory_stats = reset_accumulated_host_memory_stats = reset_peak_host_memory_stats = _nothing


def get_per_process_memory_fraction(device: Any = None) -> float:
    return 1.0


def get_allocator_backend() -> str:
    return "native"


class MemPool:
    """Stands in for a pool of the caching allocator. The CPU caches nothing, so a pool changes nothing."""

    def __init__(self, allocator: Any = None, *args: Any, **kwargs: Any) -> None:
        if allocator is not None:
            raise context.refusal("device-torch.allocator-classes", "the CPU cannot use a MemPool's CUDA allocator.")
        self.id = (0, id(self))

    def snapshot(self, *args: Any, **kwargs: Any) -> list[dict[str, Any]]:
        return []


def use_mem_pool(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    return nullcontext()


caching_allocator_disabled = use_mem_pool


# Statistics


def _read_proc_bytes(file: str, label: str) -> int | None:
    with suppress(OSError), open(file) as lines:
        return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(label)), None)
    return None


def max_memory_allocated(device: Any = None) -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    peak = _read_proc_bytes("/proc/self/status", "VmHWM:")
    return peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def memory_allocated(device: Any = None) -> int:
    return _read_proc_bytes("/proc/self/status", "VmRSS:") or max_memory_allocated()


def reset_peak_memory_stats(device: Any = None) -> None:
    with suppress(OSError), open("/proc/self/clear_refs", "w") as control:
        control.write("5")


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def mem_get_info(device: Any = None) -> tuple[int, int]:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _read_proc_bytes("/proc/meminfo", "MemAvailable:") or total - memory_allocated(), total


def _zeros() -> dict[str, int]:
    return dict.fromkeys(_MOMENTS, 0)


def memory_stats_as_nested_dict(device: Any = None) -> dict[str, Any]:
    now = memory_allocated()
    peak = max(now, max_memory_allocated())
    resident = {"current": now, "peak": peak, "allocated": peak, "freed": peak - now}
    return {
        **{kind: {"all": dict(resident), "large_pool": dict(resident), "small_pool": _zeros()} for kind in _SIZES},
        **{kind: {pool: _zeros() for pool in ("all", "large_pool", "small_pool")} for kind in _BLOCKS},
        **{kind: _zeros() for kind in _OVERSIZE},
        **dict.fromkeys(_EVENTS, 0),
        "max_split_size": -1,
    }


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    times = {name: dict.fromkeys(("total", "max", "min", "count", "avg"), 0) for name in ("alloc", "free")}
    return {
        **{kind: _zeros() for kind in _PINNED},
        **{f"host_{name}_time": figures for name, figures in times.items()},
        **{f"num_host_{name}": 0 for name in times},
    }


def _flatten(stats: dict[str, Any], prefix: str = "") -> OrderedDict[str, int]:
    flat: OrderedDict[str, int] = OrderedDict()
    for key, value in sorted(stats.items()):
        flat.update(_flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def memory_stats(device: Any = None) -> dict[str, int]:
    return _flatten(memory_stats_as_nested_dict())


def host_memory_stats() -> dict[str, int]:
    return _flatten(host_memory_stats_as_nested_dict())


def memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    now, peak = memory_allocated() >> 20, max_memory_allocated() >> 20
    return f"CPU process memory: {now} MiB now, {peak} MiB at its peak"


# Snapshots


def _record_memory_history(enabled: Any = "all", *args: Any, **kwargs: Any) -> None:
    if enabled:
        context.warn("the CPU keeps no history of allocations, so a memory snapshot lists only the live tensors.")


def memory_snapshot(*args: Any, **kwargs: Any) -> list[dict[str, Any]]:
    """Returns one segment for the storage of each tensor that Python holds and that is not marked as the host's."""
    storages = [
        item.untyped_storage() for item in gc.get_objects() if sides.is_plain(item) and not sides.is_on_host(item)
    ]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}
    return [_segment(address, size) for address, size in sorted(sizes.items())]


def _segment(address: int, size: int) -> dict[str, Any]:
    block = {"address": address, "size": size, "requested_size": size, "state": "active_allocated", "frames": []}
    return {
        **dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size),
        "device": torch.cuda.current_device(),
        "address": address,
        "stream": 0,
        "segment_type": "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": [],
        "blocks": [block],
    }


def _snapshot(*args: Any, **kwargs: Any) -> dict[str, Any]:
    return {"segments": memory_snapshot(), "device_traces": [[] for _ in range(torch.cuda.current_device() + 1)]}


def _dump_snapshot(filename: Any = "dump_snapshot.pickle", *args: Any, **kwargs: Any) -> None:
    with open(filename, "wb") as file:
        pickle.dump(_snapshot(), file)
