"""Refuses bitsandbytes' quantization functions."""

from autopatch.patches.stand_ins import unserved

__getattr__ = unserved.whole_module("device-bitsandbytes.bitsandbytes", __name__, "Install bitsandbytes.")
