"""Stands in for ``flash_attn.modules``."""
