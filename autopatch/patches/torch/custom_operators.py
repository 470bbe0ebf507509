"""Lets the kernels that a script registers for CUDA with ``torch.library`` run on the chosen device."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import callers
from autopatch.patches.torch.names import map_keeping_type

_REGISTRARS = ("autopatch.", "torch.library", "torch._library.", "functools")
_BACKEND_KEYS = {"cpu": "CPU", "npu": "PrivateUse1"}
# The dispatcher prefers a device's own kernel to one under this key, whichever was registered first.
_ANY_DEVICE = "CompositeExplicitAutograd"


def _is_registered_by_script(audience: callers.Audience) -> bool:
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_REGISTRARS):
        frame = frame.f_back
    return audience.includes(frame.f_code, frame.f_globals)


def _qualified_name(library: Any, operator: Any) -> str:
    name = operator if isinstance(operator, str) else operator.name()
    return name if "::" in name else f"{library.ns}::{name}"


def _has_kernel(name: str, *keys: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(name) and any(has_kernel(name, key) for key in keys)


def kernel(original: Function) -> Function:
    """Wraps ``Library.impl`` to make a CUDA kernel the default of an operator that has no other for the device.

    Any other kernel wins, as it is meant for this device while CUDA's may launch Triton.
    """
    audience, backend = callers.Audience(), _BACKEND_KEYS[context.device()]

    @wraps(original)
    def impl(self: Any, op_name: Any, fn: Function, dispatch_key: str = "", **kwargs: Any) -> None:
        original(self, op_name, fn, dispatch_key, **kwargs)
        cuda_key = dispatch_key or self.dispatch_key
        if not cuda_key.endswith("CUDA") or not _is_registered_by_script(audience):
            return
        name, key = _qualified_name(self, op_name), cuda_key.replace("CUDA", backend)
        if name.startswith("aten::"):
            context.warn(f"the script replaces the CUDA kernel of {name}. This device keeps torch's own kernel.")
        elif cuda_key != "CUDA":  # AutogradCUDA, AutocastCUDA or SparseCUDA
            if not _has_kernel(name, key):
                self.m.impl(name, key, fn, kwargs.get("with_keyset", False))
        elif not _has_kernel(name, key, _ANY_DEVICE, "CompositeImplicitAutograd"):
            self.m.impl(name, _ANY_DEVICE, fn, kwargs.get("with_keyset", False))

    return impl


def kernel_by_device_argument(original: Function) -> Function:
    """Wraps ``CustomOpDef.register_kernel`` for an operator that takes no tensor, and picks a kernel by device name."""
    audience, target = callers.Audience(), context.device()

    @wraps(original)
    def register_kernel(self: Any, device_types: Any, fn: Function | None = None, /) -> Any:
        names = [device_types] if isinstance(device_types, str) else list(device_types or ())
        needs_name = "cuda" in names and target not in (*names, *self._backend_fns)
        if needs_name and not torch._library.utils.has_tensor_arg(self._opoverload._schema):
            device_types = [*names, target] if _is_registered_by_script(audience) else device_types
        return original(self, device_types, fn)

    return register_kernel


def autocast_rule(original: Function) -> Function:
    audience, target = callers.Audience(), context.device()

    @wraps(original)
    def register(operator: Any, device_type: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_registered_by_script(audience):
            device_type = map_keeping_type(device_type, target)
        return original(operator, device_type, *args, **kwargs)

    return register
