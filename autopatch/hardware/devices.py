"""Finds the device that a script's "cuda" is mapped to, without importing torch before the script does."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from typing import cast

from autopatch._gate import GATE
from autopatch.base.errors import UsageError
from autopatch.base.types import Device, Requested

# The device cannot be asked for while one of these is half imported.
PACKAGES = ("torch", "torch_npu")
# An adapter implements torch's API on MindSpore, and makes ``import torch`` return that.
ADAPTERS = ("msadapter", "mindtorch")
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_MINDSPORE_TARGETS: dict[Requested, str] = {"npu": "Ascend", "cuda": "GPU", "cpu": "CPU"}


class Choice:
    """Resolves the requested device: from the installed files at first, and by asking torch once that has loaded."""

    def __init__(self, requested: Requested) -> None:
        self.requested = requested
        self.npu_failure: str | None = None  # what torch_npu raised as it loaded
        self._device: Device | None = None
        self._is_confirmed = False

    def check(self) -> None:
        """Raises if the installed files alone show that the requested device is not available."""
        if "torch" not in sys.modules:
            _from_files(self.requested)

    def if_known(self) -> Device | None:
        """Returns the expected device, or None if "auto" cannot be resolved without importing torch."""
        if self._device is not None:
            return self._device
        if self.requested == "auto":
            return _from_files(self.requested)
        return "mindspore" if _has_only_mindspore() else self.requested

    def if_certain(self) -> Device | None:
        """Returns the device, or None if torch may yet report that it is not available."""
        if self._is_confirmed:
            return self._device
        known = self.if_known()
        return known if known == "mindspore" or (known == "cpu" and not _has_an_adapter()) else None

    def get(self) -> Device:
        """Returns the device. It must not be called while torch or torch_npu is being imported."""
        if not self._is_confirmed and "torch" in sys.modules:
            self._device, self._is_confirmed = from_torch(self.requested, self.npu_failure), True
        if self._device is None:
            self._device = _from_files(self.requested) or _from_child_process()
        return self._device

    def fallback_warning(self) -> str | None:
        """Returns a warning if "auto" chose the CPU while torch_npu failed to load, as it does without CANN."""
        if (self.requested, self._device) != ("auto", "cpu") or self.npu_failure is None:
            return None
        return f"{_does_not_load(self.npu_failure)}, so this runs on the CPU. To choose that, use --device cpu."


def _from_files(requested: Requested) -> Device | None:
    """Returns the device as far as the installed files tell, or None if only torch can tell."""
    if requested == "mindspore" and _folders("mindspore") is None:
        raise _absent("mindspore", "mindspore is not installed")
    if _has_only_mindspore():
        return "mindspore"
    if _has_an_adapter():
        return None if requested == "auto" else requested
    has_npu_plugin = _folders("torch_npu") is not None
    has_cuda_build = any(
        os.path.exists(os.path.join(folder, "lib", library))
        for folder in _folders("torch") or ()
        for library in ("libtorch_cuda.so", "libtorch_hip.so", "torch_cuda.dll")
    )
    if requested == "npu" and not has_npu_plugin:
        raise _absent("npu", "torch_npu is not installed")
    if requested == "cuda" and not has_cuda_build:
        raise _absent("cuda", "no CUDA build of torch is installed")
    if requested != "auto":
        return requested
    return None if has_npu_plugin or has_cuda_build else "cpu"


def from_torch(requested: Requested, npu_failure: str | None = None) -> Device:
    """Returns the device by asking torch, which must be fully imported. Raises if the requested one is absent."""
    if adapter() and requested in _MINDSPORE_TARGETS:
        target = sys.modules["mindspore"].get_context("device_target")
        if target != _MINDSPORE_TARGETS[requested]:
            raise UsageError(f"device {requested} was asked for, but torch is MindSpore here, and that is on {target}.")
    if adapter() or requested == "mindspore":
        return "mindspore"
    reasons: dict[Device, Callable[[], str]] = {"npu": _why_no_npu, "cuda": _why_no_cuda, "cpu": lambda: ""}
    if npu_failure is not None:
        reasons["npu"] = lambda: _does_not_load(npu_failure)
    if requested == "auto":
        return next(device for device, why_absent in reasons.items() if not why_absent())
    if reason := reasons[requested]():
        raise _absent(requested, reason)
    return requested


def adapter() -> str | None:
    """Returns the name of the MindSpore adapter that is imported as ``torch``, or None if there is none."""
    loaded = [name for name in ADAPTERS if name in sys.modules]
    tensor = getattr(sys.modules.get("torch"), "Tensor", None) if loaded else None
    is_mindspore = any(cls.__module__.startswith("mindspore.") for cls in getattr(tensor, "__mro__", ()))
    return loaded[0] if is_mindspore else None


def _has_an_adapter() -> bool:
    return any(_folders(name) is not None for name in ADAPTERS)


def _has_only_mindspore() -> bool:
    return "torch" not in sys.modules and _folders("torch") is None and _folders("mindspore") is not None


def _from_child_process() -> Device:
    """Resolves "auto" in a child process, so that this one need not import torch."""
    import subprocess

    from autopatch.base.layout import PACKAGE

    path = [*sys.path, os.path.dirname(PACKAGE)]
    code = f"import sys; sys.path[:] = {path!r}; import torch, {__name__} as d; print(d.from_torch('auto'))"
    child = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, "AUTOPATCH": "0", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if child.returncode != 0:
        cause = child.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"cannot find the device, because torch does not load ({cause}). Name it with --device.")
    return cast(Device, child.stdout.split()[-1])


def _folders(package: str) -> list[str] | None:
    spec = GATE.find_unhooked(package, None)
    return None if spec is None else list(spec.submodule_search_locations or ())


def _why_no_npu() -> str:
    if "torch_npu" not in sys.modules and _folders("torch_npu") is None:
        return "torch_npu is not installed"
    try:
        importlib.import_module("torch_npu")
        # Unlike is_available(), this does not start the runtime, so the script can still set visible devices.
        if sys.modules["torch"].npu.device_count():
            return ""
        chosen = [f"{name}={os.environ[name]!r}" for name in _VISIBLE_DEVICES if name in os.environ]
        return "torch_npu finds no NPU" + f" ({', '.join(chosen)})" * bool(chosen)
    except Exception as error:
        return _does_not_load(str(error))


def _does_not_load(error: str) -> str:
    cause = error.strip().partition("\n")[0].rstrip(". ")
    return f"torch_npu does not load ({cause})"


def _why_no_cuda() -> str:
    # Unlike is_available(), this does not start the driver, which would break a later fork.
    return "" if sys.modules["torch"].cuda.device_count() else "torch finds no GPU"


def _absent(device: Device, reason: str) -> UsageError:
    return UsageError(f"device {device} was asked for, but {reason}. To run on the CPU, use --device cpu.")
