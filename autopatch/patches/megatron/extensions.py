"""Finds which of Megatron's CUDA extensions can run here, and hides the others from it."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from types import ModuleType

from autopatch.patches import context
from autopatch.patches.stand_ins import hiding

TE = "transformer_engine"
# What must import for Megatron to get any use from a package.
_REQUIRED_MODULES = {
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
    """Says whether the extension can be used: the device is not the CPU, and its modules import."""
    return not _why_unusable(*_REQUIRED_MODULES.get(name, (name,)))


def hide_unusable(_megatron: ModuleType) -> None:
    """Makes the import of each installed but unusable extension fail, which is how Megatron tests for them."""
    hidden = False
    for package, modules in _REQUIRED_MODULES.items():
        installed = sys.modules[package] if package in sys.modules else importlib.util.find_spec(package)
        if installed and not hiding.is_stand_in(package) and (reason := _why_unusable(*modules)):
            context.note(f"{package} is hidden from Megatron: {reason}")
            for name in {package, *(name for name in list(sys.modules) if name.startswith(f"{package}."))}:
                context.assign_entry(sys.modules, name, None)
            hidden = True
    if not hidden:
        context.skip("no unusable extension is installed")


def skip_if_works(name: str) -> None:
    if works(name):
        context.skip(f"{name} works here")
