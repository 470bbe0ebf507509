"""Stands in for Liger Kernel: its losses, norms, activations and rotary embedding run on autopatch's kernels."""
