"""MindSpeed-LLM's ways to route tokens, as small extensions of Megatron's router."""

from __future__ import annotations

import copy
from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from autopatch.patches.megatron.mindspeed.parsing import features

FEATURES = {"normalize_routing", "softmax_with_bias", "balance_routed_tokens", "fixed_routes", "identity_experts"}


def _mask_of(indices: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.int32).scatter(1, indices, 1).bool()


class Router(TopKRouter):  # type: ignore[misc]
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        if identities := features.get("identity_experts"):
            config = copy.copy(config)
            config.num_moe_experts += identities
        super().__init__(config, *args, **kwargs)
        self.features = set(features)

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns each token's weights and its experts, both as [tokens, experts]."""
        route = self._route_by_biased_softmax if "softmax_with_bias" in self.features else super().routing
        weights, routes = route(logits, padding_mask=padding_mask)
        if "normalize_routing" in self.features:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if "fixed_routes" in self.features:
            turns = torch.arange(len(routes) * self.topk, device=routes.device).view(-1, self.topk)
            routes = _mask_of(turns % routes.size(1), routes)
        return weights, routes

    def _route_by_biased_softmax(self, logits: Tensor, padding_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The bias only picks the experts. Their weights are the softmax's."""
        padding_mask = None if padding_mask is None else padding_mask.reshape(-1)
        logits = self.apply_z_loss(logits.flatten(0, -2), padding_mask=padding_mask)
        scores = logits.softmax(-1, dtype=torch.float32).type_as(logits)
        routes = _mask_of((scores + self.expert_bias).topk(self.topk).indices, scores)
        weights = scores * routes
        if not self.config.moe_router_pre_softmax:
            weights = weights / weights.sum(-1, keepdim=True)
        self._apply_expert_bias(routes, padding_mask=padding_mask)
        return weights * (self.config.moe_router_topk_scaling_factor or 1), routes

    def _counted(self, weights: Tensor, best_experts: Tensor) -> Tensor:
        """Returns the routes that a balancing loss counts. A padding token has no best experts, and is not counted."""
        if "balance_routed_tokens" not in self.features:
            return best_experts
        return (weights != 0) & best_experts.any(-1, keepdim=True)

    def _apply_aux_loss(self, probs: Tensor, scores: Tensor, routes: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super()._apply_aux_loss(probs, scores, self._counted(probs, routes), *args, **kwargs)

    def _apply_seq_aux_loss(self, probs: Tensor, scores: Tensor, routes: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super()._apply_seq_aux_loss(probs, scores, self._counted(probs, routes), *args, **kwargs)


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
        return weights[:, :held].contiguous(), _mask_of(chosen, routes[:, :held])

    def postprocess(self, *args: Any, **kwargs: Any) -> Any:
        return super().postprocess(*args, **kwargs) + self._passed_on.pop()
