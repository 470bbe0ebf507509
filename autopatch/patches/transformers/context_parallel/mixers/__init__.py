"""Splits the layers of hybrid models: those that mix tokens by a recurrence or a short convolution.

transformers gives each such model its own copy of a few functions, which do all of the mixing. ``calls`` says how to
read their arguments, ``check`` tests that a function can be split in the way that its name suggests, and ``routing``
takes over their calls in a layer's dry run and on a shard.
"""

RULE = "context-parallel-hybrids.mixers"
