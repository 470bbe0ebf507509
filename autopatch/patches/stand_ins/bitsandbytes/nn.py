"""Refuses bitsandbytes' quantized layers. Scripts name them in ``isinstance`` even when they quantize nothing."""

from autopatch.patches.stand_ins import unserved

__getattr__ = unserved.names(
    "device-bitsandbytes.bitsandbytes", __name__, "Install bitsandbytes.", lambda name: name[:1].isupper()
)
