"""Treats a torch_npu that does not load, as without CANN, as if it were not installed.

Otherwise ``import torch`` dies in its entry point, and transformers dies wherever it finds the package.
"""

from __future__ import annotations

import sys
from types import ModuleType

from autopatch._gate import GATE

NAME = "torch_npu"


def stands_aside(module: ModuleType) -> bool:
    """For a torch_npu whose body has raised. True if it is torch that is loading it, and torch may go on."""
    if "torch" in GATE.loading:
        vars(module)["_autoload"] = lambda: None  # the entry point, which torch calls next
        return True
    hide()
    return False


def hide() -> None:
    """From now on ``find_spec`` gives None, and ``import`` raises ModuleNotFoundError."""
    sys.modules[NAME] = None  # type: ignore[assignment]
