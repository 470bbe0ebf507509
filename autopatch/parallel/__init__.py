"""Context parallelism on ``torch.distributed``: splits a sequence over the ranks of a group, and knows no model.

All N ranks of a context-parallel group end with the same loss, and each runs backward on it. Inside the split code, a
rank's gradients are therefore N times its own part, and their mean over the group is the true gradient. ``split`` has
the collectives, and ``gradients`` takes that mean. ``ulysses`` and ``ring`` are the two methods of attention.
"""
