"""Stands in for bitsandbytes where it is not installed: its optimizers, with 32-bit state."""

from autopatch.patches.stand_ins import unserved

from . import nn, optim

__all__ = ["nn", "optim"]
__version__ = "0.51.0+autopatch"  # the release whose interface this follows
__getattr__ = unserved.names(
    "device-bitsandbytes.bitsandbytes", __name__, "Install bitsandbytes.", lambda name: name.startswith("matmul")
)
