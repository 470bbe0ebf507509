"""The output layer and cross-entropy as one kernel, which holds the logits of a few tokens at a time.

``linear`` gives logits that are not built yet. ``F.cross_entropy`` on them, after any reshaping, casting, scaling or
soft-capping, runs in chunks. Every other use builds them, so it gets stock's values and gradients.
"""

from autopatch.kernels.loss.logits import Logits, Origin, Share, linear

__all__ = ["Logits", "Origin", "Share", "linear"]
