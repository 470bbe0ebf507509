"""Keeps attention within each document of a sample (``--reset-attention-mask``), with no [seq, seq] mask.

The dataset gives a ``DocumentMask``, which holds only the documents' lengths. ``batches`` carries it to every tensor-
and context-parallel rank, ``schedules`` to every pipeline stage, and attention runs each document as a packed sequence.
"""
