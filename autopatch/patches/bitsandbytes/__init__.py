"""Patches for bitsandbytes."""
