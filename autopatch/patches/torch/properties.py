"""Gives the chosen device every field of ``torch.cuda.get_device_properties``."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

# Scripts test for 8.0 before they choose bfloat16, which the CPU and the NPU have.
CAPABILITY = (8, 0)
# The limits that CUDA documents for that capability. They only size kernels, which never run here.
_LIMITS = {
    "warp_size": 32, "max_threads_per_block": 1024, "max_threads_per_multi_processor": 2048,
    "regs_per_multiprocessor": 65536, "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 163 * 1024, "shared_memory_per_multiprocessor": 164 * 1024,
}  # fmt: skip
# These are 0 unless the device gives a value.
_ZERO_BY_DEFAULT = (
    "multi_processor_count", "L2_cache_size", "is_integrated", "is_multi_gpu_board", "clock_rate", "memory_clock_rate",
    "memory_bus_width", "pci_bus_id", "pci_device_id", "pci_domain_id",
)  # fmt: skip


def complete(native: Any, capability: tuple[int, int]) -> SimpleNamespace:
    """Returns the device's native properties, with a default for each of CUDA's fields that is absent or None."""
    given = {name: value for name in dir(native) if name[0] != "_" and (value := getattr(native, name)) is not None}
    names = {"gcnArchName": native.name, "uuid": "00000000-0000-0000-0000-000000000000"}
    version = dict(zip(("major", "minor"), capability, strict=True))
    return SimpleNamespace(**{**dict.fromkeys(_ZERO_BY_DEFAULT, 0), **_LIMITS, **names, **given, **version})
