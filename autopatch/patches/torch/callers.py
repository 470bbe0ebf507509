"""Tells whether a patched function was called by the user's script or by a library.

A script that asks whether CUDA is available wants to know if it can train, and is told yes. A library asks in order to
choose a CUDA-only kernel, and is told no.
"""

from __future__ import annotations

import os
import site
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from autopatch.base import layout
from autopatch.base.compiling import at_trace_time
from autopatch.patches import context

_AUTOPATCH_DIR = layout.PACKAGE + os.sep
# These count as libraries even when they run from a source checkout.
_LIBRARIES = {
    "torch", "torch_npu", "torchvision", "torchaudio", "torchao", "triton", "transformers", "accelerate",
    "datasets", "diffusers", "peft", "trl", "deepspeed", "bitsandbytes", "safetensors", "transformers_modules",
}  # fmt: skip
# Megatron has no path for any other device: like a script, it asserts that its tensors are CUDA's.
_WRITTEN_FOR_CUDA = {"megatron"}
# The frames in which torch.compile calls a function on behalf of the code that it is tracing.
_COMPILER_CALLS = ("call_function", "invoke_and_store_as_constant")


def _first_outside_caller(frame: FrameType | None) -> tuple[CodeType | None, dict[str, Any]]:
    """Returns the code and the globals of the nearest caller outside autopatch."""
    while frame is not None and frame.f_code.co_filename.startswith(_AUTOPATCH_DIR):
        frame = frame.f_back
    if frame is None:
        return None, {}
    if frame.f_code.co_name in _COMPILER_CALLS and hasattr(frame.f_locals.get("tx"), "f_globals"):
        return traced_code(frame.f_locals["tx"])
    return frame.f_code, frame.f_globals


def traced_code(tracer: Any) -> tuple[CodeType | None, dict[str, Any]]:
    """Returns the code and the globals of the nearest frame outside autopatch that torch.compile is tracing."""
    while tracer.f_code.co_filename.startswith(_AUTOPATCH_DIR) and getattr(tracer, "parent", None) is not None:
        tracer = tracer.parent
    return tracer.f_code, tracer.f_globals


@at_trace_time  # torch.compile cannot trace stack inspection
def calling_module() -> str:
    """Returns the module name of the nearest caller outside autopatch."""
    return str(_first_outside_caller(sys._getframe())[1].get("__name__"))


def is_torch(module: str) -> bool:
    return module == "torch" or module.startswith("torch.")


class Audience:
    """The code that is told that the chosen device is CUDA: the script, Megatron and ``cuda_visible_to``'s packages."""

    def __init__(self) -> None:
        self._listed_packages = _WRITTEN_FOR_CUDA | set(
            str(context.setting("cuda_visible_to")).replace(",", " ").split()
        )
        self._by_file: dict[str, bool] = {}

    def includes(self, code: CodeType | None, module_globals: dict[str, Any]) -> bool:
        if code is None:
            return False
        is_script = self._by_file.get(code.co_filename)
        if is_script is None:
            is_script = self._by_file[code.co_filename] = self._is_script(code.co_filename, module_globals)
        return is_script

    def _is_script(self, file: str, module_globals: dict[str, Any]) -> bool:
        module = str(module_globals.get("__name__"))
        main = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
        package = (main if module == "__main__" and main else module).partition(".")[0]
        if package in self._listed_packages:
            return True
        # A package that pip is building asks in order to compile its CUDA extensions.
        if package in _LIBRARIES or os.path.basename(str(module_globals.get("__file__"))) == "setup.py":
            return False
        if package in ("__main__", "__mp_main__", main.partition(".")[0]):
            return True
        installed = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
        in_environment = any(file.startswith(folder + os.sep) for folder in installed)
        return not in_environment and {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def script_test() -> Callable[[], bool]:
    """Returns a function that a patch calls to learn whether its own caller is the script, and not a library."""
    audience = Audience()

    @at_trace_time
    def called_by_script() -> bool:
        return audience.includes(*_first_outside_caller(sys._getframe(1)))

    return called_by_script
