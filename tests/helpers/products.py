"""Counts the work of the matrix products that run in a block of code."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Products(TorchDispatchMode):
    """Sums the multiplications of those products that have a dimension of ``size``."""

    def __init__(self, size):
        super().__init__()
        self.size, self.multiplications = size, 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            left, right = args[-2:]
            self.multiplications += left.numel() * right.size(1) * (self.size in (*left.shape, *right.shape))
        return operator(*args, **kwargs or {})
