"""Stands in for MindSpeed's patch manager."""

import importlib

from autopatch.mindspeed import MindSpeedPatchesManager
from autopatch.patches.stand_ins import unserved

__all__ = ["MindSpeedPatchesManager", "is_megatron_training_available"]


def is_megatron_training_available() -> bool:
    try:
        importlib.import_module("megatron.training")
    except ModuleNotFoundError:
        return False
    return True


__getattr__ = unserved.names(
    "device-mindspeed.mindspeed",
    __name__,
    "Use MindSpeedPatchesManager.",
    lambda name: name in ("Patch", "get_func_name", "dummy_function_wrapper"),
)
