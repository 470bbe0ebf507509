"""Tensors in, tensors out. A kernel knows no model, and runs on any device."""
