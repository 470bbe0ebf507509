"""Sequences split over the ranks of a group, on ``torch.distributed``. Knows no model.

Every backward here is the exact adjoint of its forward. So where all ranks of a group end in the same loss, the mean
of their gradients is that loss's gradient, which is what data-parallel training takes anyway.
"""
