"""The attention kernel for code under ``torch.compile``, which cannot trace its choice of back end or its loops.

Plain attention becomes SDPA. Most other calls become one opaque operator, so that the graph does not break.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels import attention, devices
from autopatch.kernels.attention import AttentionOptions, Packing

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_q, Tensor? cu_k, Tensor? slopes, float scale, int? left, int? right, "
    "float softcap"
)


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Is the kernel's ``attend``, on [batch, heads, seq, head_dim], in compiled and in eager code."""
    if not torch.compiler.is_compiling():
        return attention.attend(query, key, value, options)
    is_causal = options.right == 0 and query.size(2) == key.size(2)
    is_plain = options.left is None and (is_causal or options.right is None) and not options.changes_scores
    if is_plain and not _has_tensors(options):
        return F.scaled_dot_product_attention(
            query, key, value, None, options.dropout, is_causal, scale=options.scale,
            enable_gqa=query.size(1) != key.size(1),
        )  # fmt: skip
    if takes(options):
        return operator(query, key, value, None, None, options)
    output: Tensor = torch.compiler.disable(attention.attend)(query, key, value, options)
    return output


def takes(options: AttentionOptions) -> bool:
    return not options.dropout and not _has_tensors(options)


def _has_tensors(options: AttentionOptions) -> bool:
    return options.sinks is not None or options.bias is not None or options.attn_mask is not None


def operator(
    query: Tensor, key: Tensor, value: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Attends within packed sequences, or without ``cu_q`` and ``cu_k`` on a batch."""
    settings = (options.alibi_slopes, options.scale, options.left, options.right, options.softcap)
    output: Tensor = _forward(*devices.autocast_inputs(query, key, value), cu_q, cu_k, *settings)
    return output


def _attend(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, cu_k: Tensor | None, *settings: Any) -> Tensor:
    slopes, scale, left, right, softcap = settings
    options = AttentionOptions(scale, left, right, softcap=softcap, alibi_slopes=slopes)
    with torch.autocast(q.device.type, enabled=False):
        if cu_q is None or cu_k is None:
            return attention.attend(q, k, v, options).contiguous()
        queries, keys = Packing.from_edges(cu_q.tolist()), Packing.from_edges(cu_k.tolist())
        return attention.attend_packed(q, k, v, queries, keys, options).contiguous()


def _gradients(grad_output: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Runs the forward pass again, to differentiate it. An operator's body has autograd turned off, so it is let in."""
    keys, let_in = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with let_in(keys.AutogradFunctionality, False), let_in(keys.ADInplaceOrView, False), torch.enable_grad():
        inputs = [part.detach().requires_grad_() for part in (q, k, v)]
        gradients = torch.autograd.grad(_attend(*inputs, *others), inputs, grad_output)
    return tuple(gradient.contiguous() for gradient in gradients)


_forward = torch.library.custom_op("autopatch::attention", _attend, mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor")
_backward = torch.library.custom_op(
    "autopatch::attention_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor grad_output, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
)
_forward.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.size(-1)))
_backward.register_fake(lambda _, *inputs: tuple(part.new_empty(part.shape) for part in inputs[:3]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return (*_backward(grad_output, *ctx.saved_tensors, *ctx.settings), *[None] * 7)


_forward.register_autograd(_differentiate, setup_context=_save)
