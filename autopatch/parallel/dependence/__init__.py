"""Proves that code treats each token independently, so that running it on a shard of the sequence is safe.

This is taint tracking. The code runs on a few tokens while a ``Tracker`` sees every operator. Each element of each
tensor has a shadow: an int64 with one bit for each token that the element may depend on. A propagation rule for each
operator gives its results' shadows from its operands'. For ``x`` of shape [3 tokens, hidden_size], the three rows have
these shadows:

    x                 001 010 100
    silu(x @ weight)  001 010 100  each token depends on itself alone: safe
    x.roll(1, 0)      100 001 010  each depends on another token
    x - x.mean(0)     111 111 111  each depends on all

The proof follows operators and does not compare values, so it also finds mixing that weights of zero would hide. An
operator without a rule makes its results depend on all that its operands do. Where the proof fails, ``NotPerToken`` is
raised with the reason.
"""

from autopatch.parallel.dependence.shadows import NotPerToken
from autopatch.parallel.dependence.tracker import Tracker

__all__ = ["NotPerToken", "Tracker"]
