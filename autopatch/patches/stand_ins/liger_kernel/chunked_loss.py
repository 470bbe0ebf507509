"""Refuses Liger's fused losses for preference training and distillation."""

from autopatch.patches.stand_ins import unserved

__getattr__ = unserved.whole_module("device-liger.liger", __name__, "Use the trainer's own form of this loss.")
