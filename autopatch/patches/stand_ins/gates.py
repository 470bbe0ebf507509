"""Steers the libraries that test for a package: to its stand-in where that serves them, and otherwise away."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.stand_ins.finders import Finder, unless_ascend_port

# Apex's port to Ascend has an amp_C of its own.
unless_ascend_apex = Finder(hides_installed=True, ascend_ports={"amp_C": unless_ascend_port.ascend_ports["apex"]})


def is_available(*args: Any, **kwargs: Any) -> bool:
    """Replaces one module's import of a test such as ``is_liger_kernel_available``."""
    return True


def with_apex_adam(is_supported: Function) -> Function:
    """Lets ZeRO accept Apex's FusedAdam, which DeepSpeed lists only if its probe has found Apex."""

    @wraps(is_supported)
    def is_zero_supported_optimizer(optimizer: Any) -> bool:
        fused_adam = getattr(sys.modules.get("apex.optimizers"), "FusedAdam", None)
        return type(optimizer) is fused_adam or bool(is_supported(optimizer))

    return is_zero_supported_optimizer


def on_own_loss(original: Function) -> Function:
    """Wraps the ``__init__`` of a TRL trainer that would replace its loss by one of ``liger_kernel.chunked_loss``."""
    signature = inspect.signature(original)
    is_liger_available = inspect.unwrap(original).__globals__.get("is_liger_kernel_available")

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        config = signature.bind_partial(self, *args, **kwargs).arguments.get("args")
        asked = [name for name in ("use_liger_kernel", "use_liger_loss") if getattr(config, name, False)]
        if asked and is_liger_available is not None and not is_liger_available():
            for name in asked:
                setattr(config, name, False)
            context.warn(
                f"{type(self).__name__} computes its own loss in place of Liger's, so {asked[0]} is now False. "
                "That holds the full logits, and takes more memory."
            )
        original(self, *args, **kwargs)

    return __init__
