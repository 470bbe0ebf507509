"""Guards that hold real torch to a back end's documented limits."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Ascend(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name.startswith("scatter_add") and not args[2].is_contiguous():
            raise RuntimeError("the index is not contiguous")
        if name.rstrip("_") == "masked_scatter" and args[0].element_size() == 2:
            raise RuntimeError("no half-precision masked_scatter")
        if name.startswith("_fft"):
            raise RuntimeError("no stft")
        result = function(*args, **(kwargs or {}))
        if any(torch.is_tensor(leaf) and leaf.dim() > 8 for leaf in tree_leaves(result)):
            raise RuntimeError("more than 8 dimensions")
        return result


@contextmanager
def no_vmap():
    def refuse(*args, **kwargs):
        raise RuntimeError("no vmap")

    real, torch.vmap = torch.vmap, refuse
    try:
        yield
    finally:
        torch.vmap = real
