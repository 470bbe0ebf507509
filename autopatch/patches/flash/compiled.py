"""Variable-length attention as one opaque operator, so that ``torch.compile`` needs no graph break for the lengths."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.attention import AttentionOptions, Packing, attend_packed

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, float scale, int? left, int? right, float softcap"


def takes(options: AttentionOptions) -> bool:
    return not options.dropout and options.alibi_slopes is None and options.sinks is None


def varlen(query: Tensor, key: Tensor, value: Tensor, cu_q: Tensor, cu_k: Tensor, options: AttentionOptions) -> Tensor:
    settings = (options.scale, options.left, options.right, options.softcap)
    output: Tensor = _forward(*devices.autocast_inputs(query, key, value), cu_q, cu_k, *settings)
    return output


def _attend(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, *settings: Any) -> Tensor:
    scale, left, right, softcap = settings
    queries, keys = Packing.from_edges(cu_q.tolist()), Packing.from_edges(cu_k.tolist())
    with torch.autocast(q.device.type, enabled=False):
        return attend_packed(q, k, v, queries, keys, AttentionOptions(scale, left, right, softcap=softcap)).contiguous()


def _gradients(grad_output: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Runs the forward pass again, to differentiate it. An operator's body has autograd turned off, so it is let in."""
    keys, let_in = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with let_in(keys.AutogradFunctionality, False), let_in(keys.ADInplaceOrView, False), torch.enable_grad():
        inputs = [part.detach().requires_grad_() for part in (q, k, v)]
        gradients = torch.autograd.grad(_attend(*inputs, *others), inputs, grad_output)
    return tuple(gradient.contiguous() for gradient in gradients)


_forward = torch.library.custom_op(
    "autopatch::varlen_attention", _attend, mutates_args=(), schema=f"({_ARGUMENTS}) -> Tensor"
)
_backward = torch.library.custom_op(
    "autopatch::varlen_attention_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor grad_output, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
)
_forward.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.size(2)))
_backward.register_fake(lambda _, *inputs: tuple(part.new_empty(part.shape) for part in inputs[:3]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return (*_backward(grad_output, *ctx.saved_tensors, *ctx.settings), *[None] * 6)


_forward.register_autograd(_differentiate, setup_context=_save)
