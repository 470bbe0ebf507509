"""Patches that only an Ascend NPU needs."""
