"""Refuses Apex's data parallelism, which Apex itself has removed."""

from autopatch.patches.stand_ins import unserved

__getattr__ = unserved.whole_module("device-apex.apex", __name__, "Use torch's DDP and SyncBatchNorm.")
