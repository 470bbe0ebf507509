"""Follows the numbers that a layer makes by counting its tokens. On a shard they would start again at 0.

A short probe cannot always see that in the values: Llama 4's scale is the same for the first 8,191 positions, and a
dynamic rotary embedding changes only past the length that it was trained on.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from autopatch.patches.transformers.context_parallel.tokens import tensors_in

aten = torch.ops.aten


class Positions(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, length: int, given: list[Tensor]) -> None:
        """``given`` are the layer's arguments with an entry for each token."""
        super().__init__()
        self.took_the_largest = False
        self._positions = [tensor for tensor in given if not tensor.is_floating_point()]
        self._length = length
        self._counted = WeakTensorKeyDictionary()

    def reach(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor in self._counted

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = operator(*args, **kwargs or {})
        if operator.overloadpacket in (aten.max, aten.amax) and any(args[0] is given for given in self._positions):
            self.took_the_largest = True
        sources = [tensor for tensor in tensors_in((args, kwargs)) if tensor in self._counted]
        counts = operator.overloadpacket in (aten.arange, aten.linspace) and output.numel() % self._length == 0
        is_arithmetic = torch.Tag.pointwise in operator.tags or operator.overloadpacket in (aten._to_copy, aten.to)
        # To pick rows by a count, as experts do, leaves their values as they were.
        takes_values = is_arithmetic or any(source.is_floating_point() for source in sources)
        for result in tensors_in(output):
            if counts or (sources and result.dtype != torch.bool and (takes_values or not result.is_floating_point())):
                self._counted[result] = True
        return output
