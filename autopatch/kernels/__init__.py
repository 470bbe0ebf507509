"""Tensors in, tensors out. Each kernel has an NPU form and a portable one, and knows no model."""
