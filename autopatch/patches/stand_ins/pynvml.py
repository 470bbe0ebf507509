"""Stands in for NVIDIA's bindings of NVML, and for their older copies, which have the same names."""

from __future__ import annotations

from typing import Any

from autopatch.base.types import Function
from autopatch.patches.nvml import queries

NVML_SUCCESS = NVML_TEMPERATURE_GPU = NVML_PCIE_UTIL_TX_BYTES = NVML_TEMPERATURE_THRESHOLD_SHUTDOWN = 0
NVML_PCIE_UTIL_RX_BYTES = NVML_TEMPERATURE_THRESHOLD_SLOWDOWN = 1
NVML_CLOCK_GRAPHICS, NVML_CLOCK_SM, NVML_CLOCK_MEM, NVML_CLOCK_VIDEO = range(4)
nvmlMemory_v2 = 0x02000028
c_nvmlDevice_t = queries.Handle
_ERRORS = {
    1: "Uninitialized", 2: "Invalid Argument", 3: "Not Supported", 4: "No Permission", 6: "Not Found",
    9: "Driver Not Loaded", 12: "Library Not Found", 13: "Function Not Found", 15: "Gpu Is Lost",
    18: "Lib Rm Version Mismatch", 999: "Unknown",
}  # fmt: skip


class NVMLError(Exception):
    def __init__(self, value: int) -> None:
        super().__init__(value)
        self.value = value

    def __str__(self) -> str:
        return _ERRORS.get(self.value, f"NVML Error with code {self.value}")


_CLASSES = {code: type("NVMLError_" + text.replace(" ", ""), (NVMLError,), {}) for code, text in _ERRORS.items()}


def _error(code: int) -> Any:
    return _CLASSES[code](code)


def __getattr__(name: str) -> Function:
    if not name.startswith(("nvmlDevice", "nvmlSystem")):
        raise AttributeError(f"autopatch's stand-in for {__name__} has no attribute {name!r}")

    def not_supported(*args: Any, **kwargs: Any) -> Any:
        raise _error(queries.NOT_SUPPORTED)

    return not_supported


globals().update({cls.__name__: cls for cls in _CLASSES.values()})
globals().update({"NVML_ERROR_" + text.upper().replace(" ", "_"): code for code, text in _ERRORS.items()})
globals().update({name: queries.raising(_error, query) for name, query in queries.QUERIES.items()})
__all__ = [name for name in globals() if "nvml" in name.lower()]
