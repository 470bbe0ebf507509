"""Which of Megatron's CUDA extensions can run here."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType

from autopatch.patches import context

TE = "transformer_engine"
# What must import for Megatron to get any use from a package.
_PROOF = {
    TE: ("transformer_engine.pytorch",),
    "apex": ("apex", "amp_C", "fused_layer_norm_cuda"),
    "grouped_gemm": ("grouped_gemm",),
}


def _why_unusable(*modules: str) -> str:
    if context.device() == "cpu":
        return "the device is cpu"
    try:
        for name in modules:
            importlib.import_module(name)
    except Exception as error:  # a missing driver shows as OSError or RuntimeError, which Megatron does not catch
        return f"{type(error).__name__}: {error}"
    return ""


def works(name: str) -> bool:
    return not _why_unusable(*_PROOF.get(name, (name,)))


def hide_unusable(_megatron: ModuleType) -> None:
    """Megatron asks in dozens of places, each time by importing."""
    hidden = False
    for package, proof in _PROOF.items():
        installed = sys.modules[package] if package in sys.modules else importlib.util.find_spec(package)
        if installed and (reason := _why_unusable(*proof)):
            context.note(f"{package} is hidden from Megatron: {reason}")
            for name in {package, *(name for name in list(sys.modules) if name.startswith(f"{package}."))}:
                context.assign_entry(sys.modules, name, None)
            hidden = True
    if not hidden:
        context.skip("no unusable extension is installed")


def skip_if_works(name: str) -> None:
    if works(name):
        context.skip(f"{name} works here")
