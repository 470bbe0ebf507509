"""Reduces the memory that autograd holds between forward and backward, without changing a gradient.

``graph`` lists the tensors that a layer's operators have saved, once the layer has returned. ``recipes`` finds those
that a few elementwise operators can rebuild from the others, and ``offload`` moves the others to the host. Both replace
a saved tensor by one of the ``values``, through saved-tensor hooks on that tensor alone. ``replay`` runs a whole module
again in backward, with ``torch.utils.checkpoint``, and ``state`` keeps that second run from having any effect.
"""
