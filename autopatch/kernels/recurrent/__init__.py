"""Portable kernels for recurrent layers: the gated delta rule, Mamba-2's scan, and their convolution and norms.

They are matrix products over chunks of tokens, with a loop only from chunk to chunk, so time and memory grow linearly
with the sequence. Each computes in at least float32, saves only its inputs, and runs again in backward.

``seq_idx`` [batch, seq] numbers the packed sequences. Wherever it changes, the state starts again from zero.
"""

from autopatch.kernels.recurrent.delta_rule import gated_delta_rule
from autopatch.kernels.recurrent.pointwise import causal_conv1d, gated_rms_norm, l2_norm
from autopatch.kernels.recurrent.scan import selective_scan

__all__ = ["causal_conv1d", "gated_delta_rule", "gated_rms_norm", "l2_norm", "selective_scan"]
