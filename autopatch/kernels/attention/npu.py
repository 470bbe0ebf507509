"""Attention on torch_npu's fused operators. A function returns None for a call that they do not support."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, Literal, cast

import torch
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.attention import tiles
from autopatch.kernels.attention.options import AttentionOptions, unmask_empty_rows

_TRAINING = "npu_fusion_attention"
_HALF = (torch.float16, torch.bfloat16)
_UNLIMITED = 2**31 - 1
_MASK, _BOTTOM_RIGHT_CAUSAL, _BOTTOM_RIGHT_BAND = 0, 3, 4  # values of sparse_mode
_LANES = 8  # softmax_max and softmax_sum are [batch, num_heads, q_len, 8], with 8 copies of each number
_MASKED_ROWS = 4096  # queries for each call on a block with a dense mask, which takes a byte for each score
_Spelling = Literal["tockens", "tokens"]  # the training operator says pre_tockens, the inference one pre_tokens


def supports(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Says whether ``npu_fusion_attention`` can take a call. If not, the report counts a fallback."""
    return devices.is_supported(_TRAINING, _training_limits(query, value, options))


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
    """Runs ``npu_fusion_attention`` on [batch, heads, seq, head_dim] tensors."""
    import torch_npu

    if not supports(query, value, options):
        return None
    masking, fully_masked = _mask_arguments(query, key, options, "tockens")
    keywords = _softmax_arguments(options) | masking
    output = devices.first_order_only(
        torch_npu.npu_fusion_attention(query, key, value, query.size(1), "BNSD", **keywords)[0]
    )
    return output if fully_masked is None else output.masked_fill(fully_masked, 0)


def attend_packed(
    query: Tensor, key: Tensor, value: Tensor, query_sizes: list[int], key_sizes: list[int], options: AttentionOptions
) -> Tensor | None:
    """Runs ``npu_fusion_attention`` on packed [total_tokens, heads, head_dim] tensors.

    Each list of sizes holds the lengths [padding, sequence, padding, ..., sequence, padding].
    """
    import torch_npu

    query_lengths, key_lengths = query_sizes[1::2], key_sizes[1::2]
    lengths = zip(query_lengths, key_lengths, strict=True)
    limits = {
        "padding between packed sequences": any(query_sizes[::2] + key_sizes[::2]),
        "a packed sequence with no query, or fewer keys": not all(0 < queries <= keys for queries, keys in lengths),
        "over 1,000 packed sequences": len(query_lengths) > 1000,
    }
    if not devices.is_supported(_TRAINING, _training_limits(query, value, options) | limits):
        return None
    output = torch_npu.npu_fusion_attention(
        query, key, value, query.size(1), "TND", **_softmax_arguments(options),
        actual_seq_qlen=list(accumulate(query_lengths)), actual_seq_kvlen=list(accumulate(key_lengths)),
        **_window_arguments(options, query.device, "tockens"),
    )[0]  # fmt: skip
    return devices.first_order_only(output)


def infer(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
    """Runs ``npu_fused_infer_attention_score``, which has no backward, on [batch, heads, seq, head_dim] tensors."""
    import torch_npu

    _, num_heads, q_len, head_dim = query.shape
    limits = {
        "a dtype other than float16 or bfloat16": query.dtype not in _HALF,
        "a bias, sinks or dropout": options.bias is not None or options.sinks is not None or options.dropout > 0,
        "soft-capping or ALiBi": options.changes_scores,
        "a mask for each head": options.attn_mask is not None and options.attn_mask.size(1) > 1,
        "unequal head sizes": head_dim != value.size(-1),
        "a head size over 512, or no multiple of 16": head_dim > 512 or (q_len > 1 and head_dim % 16 > 0),
        "over 256 heads": num_heads > 256,
        "over 64 query heads for each key head": num_heads // key.size(1) > 64,
    }
    if not devices.is_supported("npu_fused_infer_attention_score", limits):
        return None
    masking, fully_masked = _mask_arguments(query, key, options, "tokens")
    output: Tensor = torch_npu.npu_fused_infer_attention_score(
        query.contiguous(), key.contiguous(), value.contiguous(), num_heads=num_heads, num_key_value_heads=key.size(1),
        input_layout="BNSD", scale=options.scale, **masking,
    )[0]  # fmt: skip
    return output if fully_masked is None else output.masked_fill(fully_masked, 0)


def _tiles(query: Tensor, key: Tensor, options: AttentionOptions) -> Iterator[tiles.Tile]:
    q_len, kv_len = query.size(2), key.size(2)
    size = _MASKED_ROWS if _needs_dense_mask(options, q_len, kv_len) else q_len
    return options.query_blocks(q_len, kv_len, size)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor, dict[str, int]]:
    import torch_npu

    masking, fully_masked = _mask_arguments(query, key, options, "tockens")
    output, largest, total, _, seed, offset, numels = torch_npu.npu_fusion_attention(
        query, key, value, query.size(1), "BNSD", **_softmax_arguments(options), **masking
    )
    lse = largest[..., :1] + total[..., :1].log()
    if fully_masked is not None:
        output, lse = output.masked_fill(fully_masked, 0), lse.masked_fill(fully_masked, -torch.inf)
    return output, lse[..., 0], {"seed": seed, "offset": offset, "numels": numels}


def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    options: AttentionOptions,
    draws: dict[str, int] | None,
) -> Sequence[Tensor]:
    """The operator's weights are exp(score - softmax_max) / softmax_sum, so the logsumexp and a sum of 1 serve."""
    import torch_npu

    masking, fully_masked = _mask_arguments(query, key, options, "tockens")
    largest = lse[..., None] if fully_masked is None else lse[..., None].masked_fill(fully_masked, tiles.NO_WEIGHTS)
    largest = largest.expand(-1, -1, -1, _LANES).contiguous()
    grads: Sequence[Tensor] = torch_npu.npu_fusion_attention_grad(
        query, key, value, grad_output, query.size(1), "BNSD", softmax_max=largest,
        softmax_sum=torch.ones_like(largest), attention_in=output, scale_value=options.scale,
        keep_prob=1 - options.dropout, **masking, **(draws or {}),
    )  # fmt: skip
    return grads[:3]


KERNEL = tiles.Kernel(_tiles, _forward, _backward)


def _training_limits(query: Tensor, value: Tensor, options: AttentionOptions) -> dict[str, bool]:
    return {
        devices.NOT_AN_NPU_FLOAT: query.dtype not in devices.NPU_FLOATS,
        "a bias": options.bias is not None,
        "soft-capping or ALiBi": options.changes_scores,
        "sinks, which need CANN 8.5 and a torch_npu that takes them": options.sinks is not None and not _has_sinks(),
        "a dropout of 1": options.dropout >= 1,
        "values wider than queries": value.size(-1) > query.size(-1),
        "a head size over 768": query.size(-1) > 768,
        "over 256 heads": query.size(1) > 256,
    }


@cache
def _has_sinks() -> bool:
    import torch_npu

    arguments = torch.ops.npu.npu_fusion_attention.default._schema.arguments
    if not any(argument.name == "sink" for argument in arguments):
        return False
    version = re.match(r"(\d+)\.(\d+)", torch_npu.utils.get_cann_version())
    return version is not None and (int(version[1]), int(version[2])) >= (8, 5)


def _softmax_arguments(options: AttentionOptions) -> dict[str, Any]:
    sinks = {} if options.sinks is None else {"sink": options.sinks.float()}
    return {"scale": options.scale, "keep_prob": 1 - options.dropout, **sinks}


def _needs_dense_mask(options: AttentionOptions, q_len: int, kv_len: int) -> bool:
    return options.attn_mask is not None or (options.has_window and not 1 < q_len <= kv_len)


def _mask_arguments(
    query: Tensor, key: Tensor, options: AttentionOptions, spelling: _Spelling
) -> tuple[dict[str, Any], Tensor | None]:
    """Returns the operator's mask arguments, and the fully masked query rows, whose output the caller must zero."""
    q_len, kv_len = query.size(2), key.size(2)
    if not _needs_dense_mask(options, q_len, kv_len):
        return _window_arguments(options, query.device, spelling), None

    def dense_mask() -> tuple[Tensor, Tensor]:
        attn_mask, fully_masked = unmask_empty_rows(cast("Tensor", options.mask(q_len, kv_len, query.device)))
        batch = query.size(0) if attn_mask.size(1) > 1 or q_len == 1 else -1
        return attn_mask.expand(batch, -1, q_len, kv_len).contiguous(), fully_masked

    mask, fully_masked = options.once((len(query), q_len, kv_len, query.device), dense_mask)
    return {"atten_mask": mask, "sparse_mode": _MASK}, fully_masked


def _window_arguments(options: AttentionOptions, device: torch.device, spelling: _Spelling) -> dict[str, Any]:
    if not options.has_window:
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
    """Returns the fixed 2048 x 2048 causal mask that the sparse modes take, whatever the sequence length.

    Without it the operator silently ignores ``sparse_mode``.
    """
    with torch.inference_mode(False):  # training may need to save it later
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu_(1)
