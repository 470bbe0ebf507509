"""Skips or repairs what Megatron compiles as it starts: JIT fusions, dataset helpers and Triton kernels."""

from __future__ import annotations

import importlib.util
import os
import sys
import sysconfig
from functools import wraps
from types import ModuleType
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron import extensions

NO = False


def uncompiled(*args: Function, **_options: Any) -> Function:
    """Stands in for a JIT decorator, used with or without options, and returns the function unchanged."""
    return args[0] if args else uncompiled


def nothing(*_args: Any, **_kwargs: Any) -> None:
    pass


def only_with_a_makefile(original: Function) -> Function:
    @wraps(original)
    def compile_helpers(*args: Any, **kwargs: Any) -> None:
        folder = os.path.dirname(str(sys.modules[original.__module__].__file__))
        if not os.path.exists(os.path.join(folder, "Makefile")):
            return
        # The Makefile asks python3-config for the extension suffix, and a virtual environment has none of its own.
        flags = os.environ.get("MAKEFLAGS", "")
        os.environ["MAKEFLAGS"] = f"{flags} LIBEXT={sysconfig.get_config_var('EXT_SUFFIX')}"
        try:
            original(*args, **kwargs)
        finally:
            os.environ["MAKEFLAGS"] = flags

    return compile_helpers


def only_with_transformer_engine(original: Function) -> Function:
    return original if extensions.works(extensions.TE) else nothing


def without_triton(package: ModuleType) -> None:
    """Supplies a stub for ``batch_invariant_kernels``, which imports triton, if triton is not installed."""
    name = f"{package.__name__}.batch_invariant_kernels"
    if name in sys.modules or importlib.util.find_spec("triton"):
        context.skip("triton is installed")

    def enable_batch_invariant_mode() -> None:
        raise context.refusal("megatron-training.batch-invariant", "batch_invariant_mode needs triton.")

    module = ModuleType(name)
    vars(module).update(
        enable_batch_invariant_mode=enable_batch_invariant_mode,
        disable_batch_invariant_mode=nothing,
        is_batch_invariant_mode_enabled=lambda: False,
    )
    context.assign_entry(sys.modules, name, module)
    context.assign(package, "batch_invariant_kernels", module)


def muon_without_triton(package: ModuleType) -> None:
    """Supplies ``emerging_optimizers.triton_kernels`` as it is with too old a Triton, which Muon does without."""
    if importlib.util.find_spec("triton"):
        context.skip("triton is installed")
    module = ModuleType(f"{package.__name__}.triton_kernels")
    vars(module).update(HAS_TRITON_340=False)
    context.assign_entry(sys.modules, module.__name__, module)
    context.assign(package, "triton_kernels", module)
