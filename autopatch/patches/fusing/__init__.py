"""The tools with which fused kernels replace the standard layers of any model, whatever their names.

``layers`` wraps a candidate function so that it tries a kernel first and falls back to the model's own ("stock") code.
On the first call, ``tracing`` runs that function on ``torch.fx`` proxies, which gives a graph of its operations and
guards on the attributes and globals that it read. ``recognition`` compares the graph's values and gradients with the
standard formula on small random inputs, and caches the verdict for as long as the guards hold.
"""
