"""Sends a script's ``F.scaled_dot_product_attention`` to the attention kernel, where torch's own code does worse.

That is where torch would fall back to its unfused math, would score the hidden half of a causal mask on a CPU, or would
build a causal mask anew on an NPU.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.kernels.attention import AttentionOptions, attend, blocks
from autopatch.kernels.gradients import with_second_derivatives
from autopatch.kernels.stock import Stock
from autopatch.patches.fusing import recognition
from autopatch.patches.stock_torch import Replaced
from autopatch.patches.torch.kernels import calls

RULE = "kernels-torch.attention"
SHORTEST = 512  # with fewer queries or keys the scores are small, and examining a call costs more than it saves
_AS_GOOD = Stock("torch's own kernel is as good")
_REPLACED = Replaced("scaled_dot_product_attention")


def fused(original: Function) -> Function:
    return calls.for_the_script(original, _kernel, RULE)


def _kernel(
    query: Any = None,
    key: Any = None,
    value: Any = None,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *more: Any,
    scale: Any = None,
    enable_gqa: Any = False,
    **others: Any,
) -> Any:
    if reason := recognition.why_no_kernel(query, key, value, replaces=_REPLACED):
        return Stock(reason)
    if more or others or type(is_causal) is not bool or not isinstance(scale, int | float | None):
        return Stock("it is called in another way")
    if not (query.dim() == key.dim() == value.dim() and query.dim() in (3, 4)):
        return Stock("its inputs are not 3-D or 4-D")
    # For is_causal, torch_npu builds a mask of 4 MiB in each call, however short, and saves it for backward.
    saves_npu_mask = is_causal and devices.is_npu(query)
    if min(query.size(-2), key.size(-2)) < SHORTEST and not saves_npu_mask:
        return Stock(f"it had fewer than {SHORTEST} queries or keys")
    if dropout_p:
        return Stock("it has dropout, for which the kernel would draw other random numbers")
    if not torch.backends.cuda.flash_sdp_enabled():
        return Stock("sdpa_kernel has ruled out flash attention")
    if reason := _why_no_fit(query, key, value, attn_mask, is_causal, enable_gqa):
        return Stock(reason)

    is_unfused = _torch_is_unfused(query, key, value, attn_mask, is_causal, enable_gqa)
    options = AttentionOptions(query.size(-1) ** -0.5 if scale is None else scale, right=0 if is_causal else None)
    is_square = attn_mask is not None and attn_mask.shape[-2:] == (query.size(-2), key.size(-2))
    if not (is_unfused or saves_npu_mask or (is_square and not devices.is_npu(query))):
        return _AS_GOOD
    if attn_mask is not None:
        if (hidden := _hidden_keys(attn_mask)) is None:
            return Stock("its mask holds a bias")
        options = replace(options, attn_mask=hidden[(None,) * (4 - hidden.dim())], shared={})
        options = options.with_causal_mask_as_window(query.size(-2), key.size(-2))
        if not (is_unfused or options.has_window):
            return _AS_GOOD

    parts = [part if part.dim() == 4 else part[None] for part in devices.autocast_inputs(query, key, value)]
    output = attend(parts[0], parts[1], parts[2], options)
    if not is_unfused:
        return output if devices.is_npu(query) else _with_layout_of(query, output)
    if output.requires_grad and not devices.is_npu(query):  # torch's math has second derivatives
        output = with_second_derivatives(output, partial(blocks.by_formula, options=options), *parts)
    # As from torch's math, the result is contiguous and the script may overwrite it.
    return (output if query.dim() == 4 else output[0]).clone(memory_format=torch.contiguous_format)


def _why_no_fit(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, enable_gqa: bool) -> str:
    """Says why the kernel cannot take these shapes and dtypes. torch then broadcasts them, or raises its own error."""
    heads, kv_heads = query.size(-3), key.size(-3)
    fits = key.shape[:-1] == value.shape[:-1] and query.shape[:-3] == key.shape[:-3] and query.size(-1) == key.size(-1)
    if not (fits and query.numel() and value.numel()) or len(set(map(devices.matmul_dtype, (query, key, value)))) > 1:
        return "its keys or values do not match its queries"
    if heads % kv_heads or not (enable_gqa or kv_heads in (1, heads)):
        return "its keys or values do not match its queries"
    if is_causal and (mask is not None or query.size(-2) != key.size(-2)):
        return "it sets is_causal with a mask, or with unequal lengths"
    if mask is None:
        return ""
    if type(mask) is not Tensor or mask.requires_grad or mask.device != query.device:
        return "its mask is not a constant"
    scores = (*query.shape[:-1], key.size(-2))
    broadcasts = all(size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False))
    is_valid = mask.dtype in (torch.bool, torch.float32, query.dtype) and 2 <= mask.dim() <= query.dim()
    return "" if broadcasts and is_valid else "its mask does not fit"


def _torch_is_unfused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool
) -> bool:
    """Says whether torch would build the full matrix of scores for this call, and keep it for backward."""
    if devices.is_npu(query):  # torch_npu cannot be asked. These are the cases that its 2.13 leaves unfused.
        return query.dim() == 3 or query.size(-1) > 512 or (mask is not None and mask.dtype != torch.bool)
    if torch.is_autocast_enabled(query.device.type) and len({query.dtype, key.dtype, value.dtype}) > 1:
        query, key, value = devices.autocast_inputs(query, key, value)
    choice = torch._fused_sdp_choice(query, key, value, mask, 0.0, is_causal, enable_gqa=enable_gqa)
    return bool(choice == SDPBackend.MATH.value)


def _hidden_keys(mask: Tensor) -> Tensor | None:
    """Converts SDPA's mask to booleans in which True hides a key, or returns None if it is a bias."""
    if mask.dtype == torch.bool:
        return ~mask
    hidden = mask <= torch.finfo(mask.dtype).min
    # A query whose keys are all hidden gives zeros only if -inf hides them.
    is_bias = (hidden != (mask != 0)).any() | (hidden.all(-1) & mask.isfinite().any(-1)).any()
    return None if is_bias else hidden


def _with_layout_of(query: Tensor, output: Tensor) -> Tensor:
    """Gives the output the strides that torch's flash kernel would, on which a script's ``view`` may rely."""
    sample = query.detach()[:, :, :2]  # the layout follows the query's in some releases, and is fixed in others
    order = F.scaled_dot_product_attention(sample, sample, sample).dim_order()
    return output.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
