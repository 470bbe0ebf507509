"""The layers of Gemma 2, GLM-4, MiniMax and LongCat, as small extensions of Megatron's, and the specs that use them."""

from __future__ import annotations

from dataclasses import is_dataclass, replace
from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from autopatch.patches.megatron import norms
from autopatch.patches.megatron.mindspeed import parsing, routers, sparse
from autopatch.patches.megatron.mindspeed.parsing import features


class PostNormLayer(TransformerLayer):  # type: ignore[misc]
    """Normalises the outputs of attention and of the MLP before they join the residual stream."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.post_attn_norm = norms.build(config, config.hidden_size, config.layernorm_epsilon)
        self.post_mlp_layernorm = norms.build(config, config.hidden_size, config.layernorm_epsilon)
        self.self_attention.register_forward_hook(self._normalize)
        self.mlp.register_forward_hook(self._normalize)

    def _normalize(self, module: nn.Module, _inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        norm = self.post_mlp_layernorm if module is self.mlp else self.post_attn_norm
        return norm(output[0]), output[1]


class WithIdentityExperts(MoELayer):  # type: ignore[misc]
    """Has a router with more experts than the layer holds. The others return their input."""

    def route(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        weights, routes = super().route(hidden_states, *args, **kwargs)
        weights, held = weights * routes, self.config.num_moe_experts
        share = weights[:, held:].sum(-1).view(*hidden_states.shape[:-1], 1)
        self._passed_on = [hidden_states * share.to(hidden_states.dtype)]
        # Megatron's dispatchers expect k experts for each token, so others fill the gaps, in turn and with no weight.
        numbers = torch.arange(held, device=routes.device)
        turns = (numbers - torch.arange(len(routes), device=routes.device)[:, None]) % held
        chosen = (routes[:, :held] * held - turns).float().topk(self.router.topk).indices
        return weights[:, :held].contiguous(), routers.mask_of(chosen, routes[:, :held])

    def postprocess(self, *args: Any, **kwargs: Any) -> Any:
        return super().postprocess(*args, **kwargs) + self._passed_on.pop()


class ShortcutLayer(TransformerLayer):  # type: ignore[misc]
    """Is two dense layers. Experts read the input of the first MLP, and their output is added after the second."""

    def __init__(self, config: Any, submodules: Any, *args: Any, **kwargs: Any) -> None:
        if submodules.mlp.module is not MoELayer:
            raise parsing.refusal("a layer without experts")
        linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        dense = replace(submodules, mlp=ModuleSpec(module=MLP, submodules=linears))
        super().__init__(config, dense, *args, **kwargs)
        self.second = TransformerLayer(config, dense, *args, **kwargs)
        kind = WithIdentityExperts if features.get("identity_experts") else MoELayer
        self.shortcut = kind(config, submodules.mlp.submodules, pg_collection=self.pg_collection)
        self.shortcut.set_layer_number(self.layer_number)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inference_context") is not None:  # both attention layers would use one entry of the cache
            raise parsing.refusal("generation with a KV cache")
        hidden_states, _ = self._forward_attention(hidden_states, *args, **kwargs)
        padding = {"padding_mask": kwargs.get("padding_mask")}
        shortcut, _ = self.shortcut(self.pre_mlp_layernorm(hidden_states), **padding)
        hidden_states, context = self.second(self._forward_mlp(hidden_states, **padding), *args, **kwargs)
        return hidden_states + shortcut, context


class _NormAcrossHeads:
    """Builds a norm of [seq, batch, num_heads, head_dim] that takes its last two dimensions as one."""

    def __new__(cls, config: Any, hidden_size: int, eps: float, heads: str) -> Any:
        norm = norms.build(config, hidden_size * getattr(config, heads), eps)
        norm.register_forward_pre_hook(lambda _norm, inputs: inputs[0].flatten(-2))
        norm.register_forward_hook(lambda _norm, _inputs, output: output.unflatten(-1, (-1, hidden_size)))
        return norm


def edited(spec: Any) -> Any:
    """Returns a copy of a spec of a layer or a block, at any depth, with the parts that the features replace."""
    if isinstance(spec, list):
        return [edited(each) for each in spec]
    if not is_dataclass(spec) or isinstance(spec, type):
        return spec
    parts = ("layer_specs", "submodules", "transformer_layer", "self_attention", "mlp")
    copy: Any = replace(spec, **{name: edited(getattr(spec, name)) for name in parts if hasattr(spec, name)})
    if isinstance(copy, MoESubmodules) and not routers.FEATURES.isdisjoint(features):
        copy.router = routers.Router
    if hasattr(copy, "k_layernorm") and "norm_across_heads" in features:
        copy.q_layernorm = ModuleSpec(module=_NormAcrossHeads, params={"heads": "num_attention_heads"})
        copy.k_layernorm = ModuleSpec(module=_NormAcrossHeads, params={"heads": "num_query_groups"})
    if "gated_delta_net" in features and hasattr(getattr(copy, "submodules", None), "out_norm"):
        copy.params = {**copy.params, "A_init_range": (0, 16)}
    if "sparse_attention" in features and getattr(copy, "module", None) is MLASelfAttention:
        copy.module = sparse.SparseAttention
    for feature, layer in (("post_norm", PostNormLayer), ("shortcut_experts", ShortcutLayer)):
        if feature in features and hasattr(getattr(copy, "submodules", None), "self_attention"):
            if copy.module is not TransformerLayer:
                raise parsing.refusal(copy.module.__name__)
            copy.module = layer
    return copy
