"""Attention by torch_npu's operators. Each function gives None for a call that is outside the operator's contract."""

from __future__ import annotations

from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.attention.options import Options, open_blank_rows

_HALF = (torch.float16, torch.bfloat16)
_UNLIMITED = 2**31 - 1
_MASK, _BOTTOM_RIGHT_CAUSAL, _BOTTOM_RIGHT_BAND = 0, 3, 4  # values of sparse_mode
_MOST_PACKED_SEQUENCES = 1000


def attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor | None:
    import torch_npu

    if not _can_train(query, value, options):
        return None
    masking, blank = _masking(query, key, options, "tockens")
    output = torch_npu.npu_fusion_attention(
        query, key, value, query.size(1), "BNSD", scale=options.scale, keep_prob=1 - options.dropout, **masking
    )[0]
    return output if blank is None else output.masked_fill(blank, 0)


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, query_lengths: list[int], key_lengths: list[int], options: Options
) -> Tensor | None:
    import torch_npu

    # The operator forbids a query that sees no key.
    all_see_a_key = all(0 < queries <= keys for queries, keys in zip(query_lengths, key_lengths, strict=True))
    if not (_can_train(query, value, options) and all_see_a_key and len(query_lengths) <= _MOST_PACKED_SEQUENCES):
        return None
    return torch_npu.npu_fusion_attention(
        query, key, value, query.size(1), "TND", scale=options.scale, keep_prob=1 - options.dropout,
        actual_seq_qlen=list(accumulate(query_lengths)), actual_seq_kvlen=list(accumulate(key_lengths)),
        **_band(options, query.device, "tockens"),
    )[0]  # fmt: skip


def infer(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor | None:
    """The operator has no backward."""
    import torch_npu

    _, heads, queries, width = query.shape
    plain = options.bias is None and options.sinks is None and not options.dropout
    one_mask_for_all_heads = options.hidden is None or options.hidden.size(1) == 1
    fits = width == value.size(-1) <= 512 and (queries == 1 or width % 16 == 0) and heads // key.size(1) <= 64
    if not (plain and one_mask_for_all_heads and fits and query.dtype in _HALF):
        return None
    masking, blank = _masking(query, key, options, "tokens")
    output = torch_npu.npu_fused_infer_attention_score(
        query.contiguous(), key.contiguous(), value.contiguous(), num_heads=heads, num_key_value_heads=key.size(1),
        input_layout="BNSD", scale=options.scale, **masking,
    )[0]  # fmt: skip
    return output if blank is None else output.masked_fill(blank, 0)


def _can_train(query: Tensor, value: Tensor, options: Options) -> bool:
    fits = value.size(-1) <= query.size(-1) <= 768 and query.size(1) <= 256
    plain = options.bias is None and options.sinks is None and options.dropout < 1
    return bool(fits and plain and query.dtype in devices.NPU_FLOATS)


def _masking(query: Tensor, key: Tensor, options: Options, spelling: str) -> tuple[dict[str, Any], Tensor | None]:
    """The operator's mask arguments, and the rows to zero afterwards."""
    queries, keys = query.size(2), key.size(2)
    if options.hidden is None and (1 < queries <= keys or not options.has_band):
        return _band(options, query.device, spelling), None
    hidden, blank = open_blank_rows(options.mask(queries, keys, query.device))
    batch = query.size(0) if hidden.size(1) > 1 or queries == 1 else -1
    return {"atten_mask": hidden.expand(batch, -1, queries, keys).contiguous(), "sparse_mode": _MASK}, blank


def _band(options: Options, device: torch.device, spelling: str) -> dict[str, Any]:
    if not options.has_band:
        return {}
    if options.left is None and options.right == 0:
        return {"atten_mask": _compressed_mask(device), "sparse_mode": _BOTTOM_RIGHT_CAUSAL}
    return {
        "atten_mask": _compressed_mask(device),
        "sparse_mode": _BOTTOM_RIGHT_BAND,
        f"pre_{spelling}": _UNLIMITED if options.left is None else options.left,
        f"next_{spelling}": _UNLIMITED if options.right is None else options.right,
    }


@cache
def _compressed_mask(device: torch.device) -> Tensor:
    """Stands for a band of any length. Without it the operator ignores the mode, and says nothing."""
    with torch.inference_mode(False):  # training may need to save it later
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu_(1)
