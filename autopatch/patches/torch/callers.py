"""Tells the script from the libraries.

A script that asks whether CUDA is there wants to know if it can train, and hears yes. A library asks
in order to choose a CUDA-only kernel, and hears no.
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

_OURS = layout.PACKAGE + os.sep
# Libraries even when they run from a source checkout.
_LIBRARIES = {
    "torch", "torch_npu", "torchvision", "torchaudio", "torchao", "triton", "transformers", "accelerate",
    "datasets", "diffusers", "peft", "trl", "deepspeed", "bitsandbytes", "safetensors", "transformers_modules",
}  # fmt: skip
# Megatron has no path for any other device: like a script, it asserts that its tensors are CUDA's.
_WRITTEN_FOR_CUDA = {"megatron"}
# Where torch.compile calls a function on behalf of the code that it is tracing.
_COMPILER_CALLS = ("call_function", "invoke_and_store_as_constant")


def _outside(frame: FrameType | None) -> tuple[CodeType | None, dict[str, Any]]:
    """The code and the globals of the nearest caller that is not ours."""
    while frame is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    if frame is None:
        return None, {}
    if frame.f_code.co_name in _COMPILER_CALLS and hasattr(frame.f_locals.get("tx"), "f_globals"):
        return traced_code(frame.f_locals["tx"])
    return frame.f_code, frame.f_globals


def traced_code(tracer: Any) -> tuple[CodeType | None, dict[str, Any]]:
    """The same, among the frames that torch.compile is simulating."""
    while tracer.f_code.co_filename.startswith(_OURS) and getattr(tracer, "parent", None) is not None:
        tracer = tracer.parent
    return tracer.f_code, tracer.f_globals


@at_trace_time  # torch.compile cannot trace a look at the stack
def calling_module() -> str:
    return str(_outside(sys._getframe())[1].get("__name__"))


def is_torch(module: str) -> bool:
    return module == "torch" or module.startswith("torch.")


class Audience:
    """Who is told that the chosen device is CUDA."""

    def __init__(self) -> None:
        self._named = _WRITTEN_FOR_CUDA | set(str(context.setting("cuda_visible_to")).replace(",", " ").split())
        self._verdicts: dict[str, bool] = {}

    def includes(self, code: CodeType | None, names: dict[str, Any]) -> bool:
        if code is None:
            return False
        verdict = self._verdicts.get(code.co_filename)
        if verdict is None:
            verdict = self._verdicts[code.co_filename] = self._judge(code.co_filename, names)
        return verdict

    def _judge(self, file: str, names: dict[str, Any]) -> bool:
        module = str(names.get("__name__"))
        main = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "")
        package = (main if module == "__main__" and main else module).partition(".")[0]
        if package in self._named:
            return True
        # A package that pip is building asks in order to compile its CUDA extensions.
        if package in _LIBRARIES or os.path.basename(str(names.get("__file__"))) == "setup.py":
            return False
        if package in ("__main__", "__mp_main__", main.partition(".")[0]):
            return True
        installed = (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
        in_environment = any(file.startswith(folder + os.sep) for folder in installed)
        return not in_environment and {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def script_test() -> Callable[[], bool]:
    """A function that tells whether the patch that calls it was called by the script."""
    audience = Audience()

    @at_trace_time
    def called_by_script() -> bool:
        return audience.includes(*_outside(sys._getframe(1)))

    return called_by_script
