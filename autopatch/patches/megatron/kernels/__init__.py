"""Sends Megatron's attention, pointwise operations and optimizer to faster kernels."""
