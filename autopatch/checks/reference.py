"""Keeps the reference side of a ``--check`` comparison away from the NPU's fused operators.

torch_npu implements some of torch's functions with the same operators that autopatch's kernels call. A bug in one would
then show on both sides, and go unnoticed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopatch.base.types import Function


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if torch.is_autocast_enabled("npu"):  # as autocast does for SDPA
        query, key, value = (part.to(torch.get_autocast_dtype("npu")) for part in (query, key, value))
    with torch.autocast("npu", enabled=False):
        math = torch.ops.aten._scaled_dot_product_attention_math
        return math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    x, dims = input.to(torch.promote_types(input.dtype, torch.float32)), list(range(-len(normalized_shape), 0))
    x = x * (x.square().mean(dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x if weight is None else x * weight).to(input.dtype)


def _grouped_mm(mat_a: Tensor, mat_b: Tensor, offs: Tensor) -> Tensor:
    ends = offs.tolist()
    products = [mat_a[start:end] @ matrix for start, end, matrix in zip([0, *ends], ends, mat_b, strict=False)]
    return F.pad(torch.cat(products), (0, 0, 0, len(mat_a) - ends[-1]))


_FORMULAS: dict[str, Function] = {
    "scaled_dot_product_attention": _attention, "rms_norm": _rms_norm, "_grouped_mm": _grouped_mm,
}  # fmt: skip


class _PlainOperators(TorchFunctionMode):
    """Computes SDPA, RMSNorm and grouped GEMM from matmuls and elementwise operators."""

    def __torch_function__(
        self, function: Function, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        given = {name: value for name, value in (kwargs or {}).items() if value is not None}
        if formula := _FORMULAS.get(getattr(function, "__name__", "")):
            return formula(*args, **given)
        return function(*args, **kwargs or {})


def independent(original: Function) -> Function:
    """Returns the original, made to call none of the NPU's fused operators."""

    def reference(*args: Any, **kwargs: Any) -> Any:
        with _PlainOperators():
            return original(*args, **kwargs)

    return reference
