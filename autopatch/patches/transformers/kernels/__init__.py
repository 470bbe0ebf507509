"""Finds the standard layers in a transformers model, and sends their calls to ``autopatch.kernels``."""
