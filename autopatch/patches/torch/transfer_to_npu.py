"""Makes the real torch_npu load an empty ``transfer_to_npu``, since autopatch maps "cuda" to the device already."""

from __future__ import annotations

import importlib.util
import os
from types import ModuleType

from autopatch.base import layout
from autopatch.patches import context

_OURS = os.path.join(layout.PACKAGE, "patches", "stand_ins", "torch_npu", "contrib")


def emptied(contrib: ModuleType) -> None:
    """Puts our folder first on the path of ``torch_npu.contrib``. Its other modules are still found in its own."""
    if context.adapter():
        context.skip("torch_npu is an adapter over MindSpore")
    if reason := context.why_off("device-torch.device"):
        context.skip(f'autopatch does not map "cuda" ({reason})')
    if importlib.util.find_spec("mindspeed"):
        context.skip("MindSpeed is installed, and relies on the real one")
    context.assign(contrib, "__path__", [_OURS, *contrib.__path__])
