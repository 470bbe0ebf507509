"""Apex's layer norm for large hidden sizes."""

from .layer_norm import FastLayerNorm

__all__ = ["FastLayerNorm"]
