"""Refuses Apex's manual mixed precision, which Apex itself has removed."""

from autopatch.patches.stand_ins import unserved

__getattr__ = unserved.whole_module("device-apex.apex", __name__, "Use torch.autocast and torch.amp.GradScaler.")
