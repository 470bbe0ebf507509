"""Treats a torch_npu that fails to import, as it does without CANN, as if it were not installed.

Otherwise ``import torch`` fails in torch_npu's entry point, and transformers fails wherever it finds the package.
"""

from __future__ import annotations

import sys
from types import ModuleType

from autopatch._gate import GATE

NAME = "torch_npu"


def handle_failed_import(module: ModuleType) -> bool:
    """Handles a failed import of torch_npu. Returns True to ignore the error, if torch is auto-loading it."""
    if "torch" in GATE.loading:
        vars(module)["_autoload"] = lambda: None  # the entry point, which torch calls next
        return True
    hide()
    return False


def hide() -> None:
    """Hides torch_npu: ``find_spec`` then returns None, and ``import`` raises ``ModuleNotFoundError``."""
    sys.modules[NAME] = None  # type: ignore[assignment]
