"""Stands in for flash-attn 2."""
