"""Stands in for MindSpeed's adaptor. The megatron packs do its patching, and need no import."""

from autopatch.mindspeed import MindSpeedPatchesManager, _watch_flags
from autopatch.mindspeed import _repatch as repatch

__all__ = ["patch_features", "repatch"]


def patch_features() -> None:
    """Applies the patches that the program has registered so far, as MindSpeed's adaptor does with its own."""
    MindSpeedPatchesManager.apply_patches()


_watch_flags()
patch_features()
