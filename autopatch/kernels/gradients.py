"""The way out for a hand-written backward that meets a case it does not cover, such as a second derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gradients_of(
    formula: Callable[..., Tensor], inputs: Sequence[Any], needed: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """One for each input, by autograd. Under ``create_graph`` they can be differentiated in turn."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a node of its own, or a gradient would count twice where one input was computed from another.
        inputs = [part.view_as(part) if wanted else part for part, wanted in zip(inputs, needed, strict=False)]
        output = formula(*inputs)
    wanted_inputs = [part for part, wanted in zip(inputs, needed, strict=False) if wanted]
    found = iter(torch.autograd.grad(output, wanted_inputs, upstream, create_graph=keeps_graph))
    return [next(found) if wanted else None for wanted in needed[: len(inputs)]]
