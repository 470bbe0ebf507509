"""Applies the settings ``recompute`` and ``offload`` to the layers of any library. See docs/memory.md.

``library`` declares the little that differs between transformers and Megatron. ``layers`` wraps a transformer layer's
``forward``, and ``mlps`` that of its MLP. Both use ``replays`` to run a module again in backward, after ``structure``
has looked at what the module is made of.
"""
