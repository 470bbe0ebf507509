"""Checks that an attention function treats each head independently, so that its heads can be divided among ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.parallel.dependence import NotPerToken
from autopatch.parallel.ulysses import Heads
from autopatch.patches.transformers.context_parallel import attention


def check(function: Function, module: nn.Module, cp_size: int, /, *tensors: Tensor, **keywords: Any) -> None:
    """Raises ``NotPerToken`` unless each rank's heads, run alone on random inputs, give what they give among all heads.

    ``tensors`` are the query, key and value, each [batch, heads, seq, head_dim], and the mask.
    """
    query, key, value, mask = tensors
    if mask is not None:  # some functions need a mask, so give one that hides nothing
        shape = (1, 1, query.size(2), key.size(2))
        mask = torch.full(shape, not mask.is_floating_point(), dtype=mask.dtype, device=mask.device)
    noise = torch.Generator().manual_seed(0)  # the layer's own inputs may be all zeros, if its weights are
    query, key, value = (torch.randn(x.shape, generator=noise, device="cpu").to(x) for x in (query, key, value))
    without_dropout = object.__new__(type(module))
    vars(without_dropout).update(vars(module), training=False)
    keywords = {name: 0.0 if name == "dropout" else item for name, item in keywords.items()}

    expected, parts = function(without_dropout, query, key, value, mask, **keywords)[0], []
    for heads in Heads.of_each_rank(query.size(1), key.size(1), cp_size):
        inputs = heads.of_queries(query, 1), heads.of_keys(key, 1), heads.of_keys(value, 1), mask
        try:
            output = attention.on_some_heads(function, without_dropout, heads, query.size(1), *inputs, **keywords)
        except (RuntimeError, IndexError, ValueError, AssertionError):  # as from a [heads, heads] weight
            raise NotPerToken("its attention needs all of its heads") from None
        parts.append(output[:, :, : len(heads.kept)])
    is_half = torch.is_autocast_enabled(query.device.type) or query.element_size() < 4
    errors = (torch.cat(parts, 2) - expected).float().flatten(2).norm(dim=-1)
    limits = (3e-2 if is_half else 3e-3) * expected.float().flatten(2).norm(dim=-1)  # float32 may run in TF32
    if not (errors <= limits).all():
        raise NotPerToken("its attention mixes heads")
