"""Sends the attention, norms and loss of a plain PyTorch model to the kernels, for the calls where those win."""
