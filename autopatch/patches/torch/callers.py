"""Tells whether a patched function was called by the user's script or by a library.

A script that asks whether CUDA is available wants to know if it can train, and is told yes. A library asks in order to
choose a CUDA-only kernel, and is told no. An installed package may be either, and its source shows which.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any

from autopatch.base import layout
from autopatch.base.compiling import at_trace_time
from autopatch.patches import context
from autopatch.patches.torch import installed

_AUTOPATCH_DIR = layout.PACKAGE + os.sep
# These count as libraries even when they run from a source checkout.
_LIBRARIES = {
    "torch", "torch_npu", "torchvision", "torchaudio", "torchao", "triton", "transformers", "accelerate",
    "datasets", "diffusers", "peft", "trl", "deepspeed", "bitsandbytes", "safetensors", "transformers_modules",
}  # fmt: skip
# These have no path for an NPU. Like a script, they put tensors on "cuda" and check that they are there.
_WRITTEN_FOR_CUDA = {"megatron", "lightning", "lightning_fabric", "pytorch_lightning"}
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


def is_known_library(module: str) -> bool:
    """Says whether a module belongs to one of the libraries that find the chosen device without being told of CUDA."""
    return module.partition(".")[0] in _LIBRARIES


@cache
def _package_of_command(file: str) -> str:
    """Returns the package whose console script this file is, or "" if it is none."""
    if os.path.basename(os.path.dirname(file)) not in ("bin", "Scripts"):
        return ""
    from importlib.metadata import entry_points

    commands = entry_points(group="console_scripts", name=os.path.basename(file))
    return next((command.module.partition(".")[0] for command in commands), "")


def _started_package() -> str:
    """Returns the package that the user started, with ``-m`` or through its console script, or else ""."""
    main = sys.modules.get("__main__")
    name = getattr(getattr(main, "__spec__", None), "name", "")
    # A spawned process has no main file until it has imported the script.
    return name.partition(".")[0] or _package_of_command(getattr(main, "__file__", None) or "".join(sys.argv[:1]))


class Audience:
    """The code that is told that the chosen device is CUDA: the script, trainers and ``cuda_visible_to``'s packages."""

    def __init__(self) -> None:
        self._listed_packages = _WRITTEN_FOR_CUDA | set(
            str(context.setting("cuda_visible_to")).replace(",", " ").split()
        )
        self._by_file: dict[str, bool | frozenset[str]] = {}

    def includes(self, code: CodeType | None, module_globals: dict[str, Any]) -> bool:
        if code is None:
            return False
        told = self._by_file.get(code.co_filename)
        if told is None:
            told = self._by_file[code.co_filename] = self._who_is_told(code.co_filename, module_globals)
        return told if isinstance(told, bool) else code.co_name in told

    def _who_is_told(self, file: str, module_globals: dict[str, Any]) -> bool | frozenset[str]:
        """Returns whether a file's code is told, or the names of its functions that are."""
        module, started = str(module_globals.get("__name__")), _started_package()
        package = (started if module == "__main__" and started else module).partition(".")[0]
        if package in self._listed_packages:
            return True
        # A package that pip is building asks in order to compile its CUDA extensions.
        if package in _LIBRARIES or os.path.basename(str(module_globals.get("__file__"))) == "setup.py":
            return False
        if package in ("__main__", "__mp_main__", started) or not layout.is_installed(file):
            return True
        return installed.is_trainer(file, module) or installed.choosers(file)


def script_test() -> Callable[[], bool]:
    """Returns a function that a patch calls to learn whether its own caller is the script, and not a library."""
    audience = Audience()

    @at_trace_time
    def called_by_script() -> bool:
        return audience.includes(*_first_outside_caller(sys._getframe(1)))

    return called_by_script
