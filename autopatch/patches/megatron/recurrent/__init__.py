"""Runs Megatron's Mamba and gated delta net on portable kernels, in place of mamba_ssm, causal_conv1d and fla.

Only Megatron's own modules get the names that they would have imported, so other libraries still find no such package.
"""
