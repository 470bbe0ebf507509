"""The numbers that a layer makes by counting its tokens, which on a shard would start again at 0.

A short probe cannot always see that in the values: Llama 4's scale is the same for the first 8,191 positions, and a
dynamic rotary embedding changes only past the length that it was trained on.
"""

from __future__ import annotations

import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from autopatch.patches.transformers.context_parallel.tokens import tensors_in

aten = torch.ops.aten
Place = tuple[CodeType, int]  # a line of a layer's code
Places = frozenset[Place]


def _place() -> Place:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_npu", "autopatch"):
        frame = frame.f_back
    return frame.f_code, frame.f_lineno


class Following(TorchDispatchMode):  # type: ignore[misc]
    """Finds the counts that go into a layer's values."""

    def __init__(self, given: list[Tensor]) -> None:
        """``given`` are the layer's arguments with an entry for each token."""
        super().__init__()
        self.took_the_largest = False
        self.lengths: dict[Place, int] = {}
        self._positions = [tensor for tensor in given if not tensor.is_floating_point()]
        self._counts = WeakTensorKeyDictionary()

    def counts_in(self, tensors: list[Tensor]) -> Places:
        return frozenset().union(*(self._counts.get(tensor, ()) for tensor in tensors))

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, kind = operator(*args, **kwargs or {}), operator.overloadpacket
        if kind in (aten.max, aten.amax) and any(args[0] is given for given in self._positions):
            self.took_the_largest = True
        if kind in (aten.arange, aten.linspace):
            place = _place()
            self._counts[output], self.lengths[place] = frozenset([place]), len(output)
            return output
        inputs = list(tensors_in((args, kwargs)))
        is_arithmetic = torch.Tag.pointwise in operator.tags or kind in (aten._to_copy, aten.to)
        for result in tensors_in(output):
            # To pick rows by a count, as experts do, leaves their values as they were.
            picks = result.is_floating_point() and not is_arithmetic
            places = self.counts_in([tensor for tensor in inputs if tensor.is_floating_point() or not picks])
            if places and result.dtype != torch.bool:
                self._counts[result] = places
        return output


class Shifting(TorchFunctionMode):  # type: ignore[misc]
    """Makes those counts begin where the tokens do. A probe spreads them out by ``stride``, so that they matter."""

    def __init__(self, places: Places, tokens: range, stride: int = 1) -> None:
        super().__init__()
        self.shifted: Places = frozenset()
        self._places, self._tokens, self._stride = places, tokens, stride

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") != "arange" or len(output) != len(self._tokens) or output.itemsize < 4:
            return output
        if (place := _place()) not in self._places:
            return output
        self.shifted |= {place}
        return (output + self._tokens.start) * self._stride
