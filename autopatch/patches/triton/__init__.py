"""Patches for Triton."""
