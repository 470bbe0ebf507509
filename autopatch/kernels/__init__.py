"""Attention, the loss, RMSNorm, rotary, SwiGLU and grouped GEMM, as functions of tensors that know no model.

Each kernel uses a fused operator on an NPU where one fits, and portable torch code everywhere else.
"""
