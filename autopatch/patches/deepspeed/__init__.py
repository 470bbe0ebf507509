"""Patches for DeepSpeed and its launcher."""
