"""Stands in for NVIDIA's Apex: its fused optimizers and norms."""

from . import normalization, optimizers

__all__ = ["normalization", "optimizers"]
