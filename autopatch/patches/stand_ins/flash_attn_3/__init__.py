"""Stands in for the package of flash-attn 3."""

__version__ = "3.0.0"
