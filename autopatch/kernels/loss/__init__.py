"""Fused linear cross-entropy: the output layer and the loss as one kernel, which holds only a chunk of the logits.

``linear`` returns logits that are not computed yet. ``F.cross_entropy`` on them, after any reshaping, casting, scaling
or soft-capping, runs in chunks of tokens. Every other use computes them in full, and gets the same values and gradients
as from ``F.linear``.
"""

from autopatch.kernels.loss.logits import Logits, Origin, Share, Usage, can_fuse, linear, sharded_cross_entropy

__all__ = ["Logits", "Origin", "Share", "Usage", "can_fuse", "linear", "sharded_cross_entropy"]
