"""The tools of the kernels for transformers: finding layers, recognising what they compute, and deferred weights."""
