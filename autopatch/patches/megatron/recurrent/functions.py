"""The functions that Megatron calls in mamba_ssm, causal_conv1d and fla, with those packages' arguments."""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels import recurrent
from autopatch.kernels.recurrent import by_token
from autopatch.kernels.recurrent.chunks import upcast
from autopatch.patches import context
from autopatch.patches.megatron.recurrent import splits

_CHECKED_TOKENS = 300
# The documents of the running layer's mask, [batch, seq]. Megatron gives the kernels no mask.
documents: ContextVar[Tensor | None] = ContextVar("documents", default=None)


def _refuse_given(rule: str, function: str, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise context.refusal(f"megatron-recurrent.{rule}", f"the portable {function} does not support {name}.")


def _sample(tensor: Tensor, heads: int = 2) -> Tensor:
    """Returns the part of [batch, seq, heads, ...] that ``--check`` uses, as its reference is slow and large."""
    return tensor[:1, :_CHECKED_TOKENS, :heads]


def _check(rule: str, kernel: Function, reference: Function, seq_idx: Tensor | None, *args: Any) -> None:
    keywords = {"seq_idx": None if seq_idx is None else seq_idx[:1, :_CHECKED_TOKENS]}

    def output(*args: Any, **kwargs: Any) -> Any:
        return kernel(*args, **kwargs)[0]

    context.passes_check(f"megatron-recurrent.{rule}", output, reference, args, keywords, can_fall_back=False)


def _or_documents(seq_idx: Tensor | None) -> Tensor | None:
    return documents.get() if seq_idx is None else seq_idx


def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, seq_idx: Tensor | None = None, *,
    activation: str | None = None, **others: Any,
) -> Tensor:  # fmt: skip
    """Takes and returns [batch, channels, seq]."""
    unknown = {} if activation in (None, "silu", "swish") else {f"activation={activation!r}": True}
    _refuse_given("mamba", "causal_conv1d_fn", others | unknown)
    return splits.causal_conv1d(x.mT, weight, bias, _or_documents(seq_idx), activation is not None).mT


def l2norm(x: Tensor, eps: float = 1e-6, **others: Any) -> Tensor:
    _refuse_given("gated-delta-net", "l2norm", others)
    return recurrent.l2_norm(x, eps)


def chunk_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    _refuse_given("gated-delta-net", "chunk_gated_delta_rule", others)
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    scale = q.size(-1) ** -0.5 if scale is None else scale

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        kernel, seq_idx = recurrent.gated_delta_rule, documents.get()
        if context.is_checking():
            sample = map(_sample, (q, k, v, g, beta))
            _check("gated-delta-net", kernel, by_token.gated_delta_rule, seq_idx, *sample, scale)
        return kernel(q, k, v, g, beta, scale, initial_state, seq_idx)

    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    output, state = splits.recurrence(run, tokens, {}, initial_state is not None or output_final_state)
    return output, state if output_final_state else None


def mamba_chunk_scan_combined(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, D: Tensor | None = None,
    z: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None, *, dt_softplus: bool = False, return_final_states: bool = False, **others: Any,
) -> Any:  # fmt: skip
    """Returns the output, and also the last state if that is asked for."""
    _refuse_given("mamba", "mamba_chunk_scan_combined", others)
    dt = upcast(dt) if dt_bias is None else upcast(dt) + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt.clamp(min=0)
    scan, seq_idx = partial(recurrent.selective_scan, chunk_size=chunk_size), _or_documents(seq_idx)

    def run(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Any = None, z: Any = None) -> Any:
        if context.is_checking():
            sample = _sample(x), _sample(dt), A[:2], _sample(B, 1), _sample(C, 1)
            _check("mamba", scan, by_token.selective_scan, seq_idx, *sample)
        return scan(x, dt, A, B, C, D, z, initial_states, seq_idx)

    tokens, has_state = {"x": x, "dt": dt, "B": B, "C": C, "z": z}, initial_states is not None or return_final_states
    output, state = splits.recurrence(run, tokens, {"A": A, "D": D}, has_state)
    return (output, state) if return_final_states else output


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, dt_bias: Tensor, A: Tensor, D: Tensor,
    chunk_size: int, *, seq_idx: Tensor | None = None, activation: str | None = "silu", headdim: int | None = None,
    ngroups: int = 1, norm_before_gate: bool = True, **others: Any,
) -> Tensor:  # fmt: skip
    """Runs the convolution, the scan and the gate on the input projection, and returns [batch, seq, channels].

    ``norm_before_gate`` has a meaning only with ``rmsnorm_weight``, which Megatron does not pass.
    """
    _refuse_given("mamba", "mamba_split_conv1d_scan_combined", others)
    heads = len(A)
    channels = heads * (headdim or D.size(1))
    z, xbc, dt = zxbcdt.split([channels, len(conv1d_weight), heads], -1)
    xbc = causal_conv1d_fn(xbc.mT, conv1d_weight, conv1d_bias, seq_idx, activation=activation).mT
    B, C = xbc[..., channels:].unflatten(-1, (2, ngroups, -1)).unbind(2)
    x, z = (part.unflatten(-1, (heads, -1)) for part in (xbc[..., :channels], z))
    output: Tensor = mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D, z, dt_bias, seq_idx=seq_idx, dt_softplus=True
    )
    return output.flatten(2)
