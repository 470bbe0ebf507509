"""Gives Megatron's recurrent layers their kernels, the boundaries of documents, and right gradients."""

from __future__ import annotations

import inspect
import sys
from functools import partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.kernels import recurrent
from autopatch.patches import context
from autopatch.patches.megatron.documents import batches, masks
from autopatch.patches.megatron.recurrent import functions, splits


class GatedRMSNorm(nn.Module):
    """Takes the place of Mamba's ``ExtendedRMSNorm``, whose weight is split over the tensor-parallel ranks."""

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = True,
        device: Any = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return recurrent.gated_rms_norm(x, self.weight, z, self.eps, self.group_size, self.norm_before_gate)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        from megatron.core import parallel_state
        from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True), prefix, {"weight": 0}, sharded_offsets,
            tp_group=getattr(self, "tp_group", None) or parallel_state.get_tensor_model_parallel_group(),
            dp_cp_group=metadata["dp_cp_group"],
        )  # fmt: skip


def _supply(module: ModuleType, is_installed: str, *names: str) -> None:
    if getattr(module, is_installed) and context.device() != "cpu":
        context.skip("the real package is installed")
    context.assign(module, is_installed, True)
    for name in names:
        context.assign(module, name, getattr(functions, name))


def supply_fla(module: ModuleType) -> None:
    _supply(module, "HAVE_FLA", "l2norm", "chunk_gated_delta_rule", "causal_conv1d_fn")


def supply_mamba_ssm(module: ModuleType) -> None:
    _supply(
        module, "HAVE_MAMBA_SSM", "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined", "causal_conv1d_fn"
    )
    context.assign(module, "ExtendedRMSNorm", GatedRMSNorm)
    context.assign(module, "_check_mamba_sequence_packing_support", _packing_support)
    for name in ("selective_state_update", "causal_conv1d_update"):  # Megatron then decodes in plain torch
        context.assign(module, name, None)


def _packing_support(for_inference_not_training: bool = True) -> tuple[bool, str | None]:
    if for_inference_not_training:
        raise context.refusal(
            "megatron-recurrent.mamba", "dynamic batching needs the real mamba_ssm. Use StaticInferenceContext."
        )
    return True, None


def within_documents(original: Function) -> Function:
    """Wraps the forward of a layer that ignores its ``attention_mask``, to restart its state at each document."""
    signature = inspect.signature(original)

    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(self, *args, **kwargs)
        given = call.arguments
        if (packed_ids := _packed_ids(self, given)) is not None:
            given["packed_seq_params"] = None
            return _with_documents(packed_ids, original, *call.args, **call.kwargs)
        mask = given.get("attention_mask")
        has_documents = isinstance(mask, masks.DocumentMask) or batches.arguments_with_reset()
        if not has_documents or given.get("packed_seq_params") is not None:
            return original(self, *args, **kwargs)
        mixer = getattr(self, "mixer", self)
        if not is_portable(mixer):
            context.warn(
                f"{type(mixer).__name__} does not run on autopatch's kernels here, so it ignores "
                "--reset-attention-mask and carries its state into the next document, as it does without autopatch."
            )
            return original(self, *args, **kwargs)
        if not isinstance(mask, masks.DocumentMask):
            raise context.refusal(
                "megatron-recurrent.documents",
                f"layer {self.layer_number} cannot tell where the documents of --reset-attention-mask end, since its "
                "mask is not from Megatron's dataset. Pass the batch's own mask, or remove the flag.",
            )
        return _with_documents(mask.document_ids(), original, self, *args, **kwargs)

    return forward


def _with_documents(ids: Tensor, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = functions.documents.set(ids)
    try:
        return forward(*args, **kwargs)
    finally:
        functions.documents.reset(token)


def _packed_ids(layer: Any, given: dict[str, Any]) -> Tensor | None:
    """Returns the number of each token's packed sequence for a gated delta net, which would refuse such a batch."""
    packed, hidden_states = given.get("packed_seq_params"), given["hidden_states"]
    if packed is None or packed.qkv_format != "thd" or hidden_states.size(1) != 1:
        return None
    if hasattr(layer, "mixer") or not is_portable(layer):
        return None
    edges = packed.cu_seqlens_q if packed.cu_seqlens_q_padded is None else packed.cu_seqlens_q_padded
    places = torch.arange(splits.total(len(hidden_states) * layer.sp_size), device=hidden_states.device)
    return torch.searchsorted(edges.to(places), places, right=True)[None]


def is_portable(mixer: Any) -> bool:
    """Says whether a Mamba mixer or a gated delta net calls the portable kernels."""
    for module in (sys.modules.get(kind.__module__) for kind in type(mixer).__mro__):
        if getattr(module, "causal_conv1d_fn", None) is functions.causal_conv1d_fn:
            # In deterministic mode, the gated delta net runs a formula of Megatron's own.
            return not (hasattr(module, "chunk_gated_delta_rule") and mixer.config.deterministic_mode)
    return False


def prepare_delta_net(original: Function) -> Function:
    """Checks the activation, and sums the gradient of the output norm, which all heads share, over the ranks."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if is_portable(self) and self.activation not in ("silu", "swish"):  # Megatron asserts it, with no message
            raise context.refusal(
                "megatron-recurrent.delta-net-layer",
                f"the gated delta net's convolution needs the activation SiLU, not {self.activation}. Pass --swiglu.",
            )
        if self.tp_size > 1 and not self.config.sequence_parallel:  # which sums every norm's gradient already
            for parameter in self.out_norm.parameters():
                parameter.register_hook(partial(_summed, group=self.pg_collection.tp))

    return __init__


def _summed(gradient: Tensor, group: torch.distributed.ProcessGroup) -> Tensor:
    total = gradient.clone()
    torch.distributed.all_reduce(total, group=group)
    return total
