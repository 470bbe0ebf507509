"""Makes NVIDIA's own bindings answer for the chosen device, once they have found that there is no NVIDIA driver."""

from __future__ import annotations

import importlib.util
import sys
from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.nvml import queries

_NO_DRIVER = (9, 12)  # NVML_ERROR_DRIVER_NOT_LOADED and NVML_ERROR_LIBRARY_NOT_FOUND


def _error_class(function: Function) -> Any:
    bindings = sys.modules[function.__module__]
    if not hasattr(bindings, "_nvmlGetFunctionPointer"):
        context.skip("this pynvml is not NVIDIA's")
    return bindings.NVMLError


def starting_without_driver(original: Function) -> Function:
    error_class = _error_class(original)

    @wraps(original)
    def start(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except error_class as error:
            if error.value not in _NO_DRIVER or importlib.util.find_spec("torch") is None:
                raise
            importlib.import_module("torch")  # only torch can tell the device
            if context.device() not in ("npu", "cpu"):
                raise
            queries.nvmlInit()

    return start


def answering(original: Function) -> Function:
    ours = queries.raising(_error_class(original), queries.QUERIES[original.__name__])

    @wraps(original)
    def query(*args: Any, **kwargs: Any) -> Any:
        return (ours if queries.is_initialized() else original)(*args, **kwargs)

    return query


def not_supported(original: Function) -> Function:
    """Wraps the lookup of NVML's C functions, which only the queries that are not answered get as far as."""

    @wraps(original)
    def look_up(name: str) -> Any:
        if queries.is_initialized():
            raise _error_class(original)(queries.NOT_SUPPORTED)
        return original(name)

    return look_up
