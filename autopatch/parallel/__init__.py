"""Sequences split over the ranks of a group, on ``torch.distributed``. Knows no model.

Every backward here is the exact adjoint of its forward. All N ranks of a group end in the same loss, so a shard's
gradient is N times its own part, and the mean over the group is the loss's gradient. ``gradients`` takes that mean.
"""
