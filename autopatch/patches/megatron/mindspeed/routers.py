"""MindSpeed's ways to route tokens, as small extensions of Megatron's router.

Weights and routes are [tokens, experts]. A route is True where a token goes to an expert.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.moe.moe_utils import apply_router_token_dropping
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from autopatch.patches.megatron.mindspeed import parsing
from autopatch.patches.megatron.mindspeed.parsing import features

FEATURES = {
    "balance_routed_tokens", "capacity_across_ranks", "fixed_routes", "gshard_gate", "identity_experts",
    "limited_groups", "normalize_routing", "softmax_with_bias",
}  # fmt: skip
_LEAST_GSHARD_CAPACITY = 4


def mask_of(indices: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.int32).scatter(1, indices, 1).bool()


class Router(TopKRouter):  # type: ignore[misc]
    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        own = copy.copy(config)
        own.num_moe_experts += features.get("identity_experts", 0)
        if "capacity_across_ranks" in features:
            own.moe_expert_capacity_factor = None  # so that Megatron's own routing drops nothing
        super().__init__(own, *args, **kwargs)
        self.features, self.capacity_factor = dict(features), config.moe_expert_capacity_factor

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if padding_mask is not None:
            raise parsing.refusal("a batch with a padding mask")
        if "softmax_with_bias" in self.features:
            weights, routes = self._by_biased_softmax(self._scores(logits))
        elif "limited_groups" in self.features:
            weights, routes = self._by_best_groups(self._scores(logits))
        elif "gshard_gate" in self.features:
            weights, routes = self._by_gshard(self._scores(logits))
        else:
            weights, routes = super().routing(logits)
        if "capacity_across_ranks" in self.features:
            routes = routes & self._within_capacity(weights, routes)
            weights = weights * routes
        if "normalize_routing" in self.features:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if "fixed_routes" in self.features:
            turns = torch.arange(len(routes) * self.topk, device=routes.device).view(-1, self.topk)
            routes = mask_of(turns % routes.size(1), routes)
        return weights, routes

    def _scores(self, logits: Tensor) -> Tensor:
        return self.apply_z_loss(logits.flatten(0, -2)).softmax(-1, dtype=torch.float32).type_as(logits)  # type: ignore[no-any-return]

    def _by_biased_softmax(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The bias only picks the experts. Their weights are the softmax's."""
        routes = mask_of((scores + self.expert_bias).topk(self.topk).indices, scores)
        weights = scores * routes
        if not self.config.moe_router_pre_softmax:
            weights = weights / weights.sum(-1, keepdim=True)
        self._apply_expert_bias(routes)
        return weights * (self.config.moe_router_topk_scaling_factor or 1), routes

    def _by_best_groups(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """DeepSeek-V2 ranks a group by its one best expert, and balances the experts, the groups and their traffic."""
        groups, best = self.config.moe_router_num_groups, self.config.moe_router_group_topk
        grouped = scores.unflatten(-1, (groups, -1))
        allowed = mask_of(grouped.amax(-1).topk(best).indices, grouped[..., 0])
        routes = mask_of((grouped * allowed[..., None]).flatten(-2).topk(self.topk).indices, scores)
        weights = scores * routes * (self.config.moe_router_topk_scaling_factor or 1)
        if self.training and torch.is_grad_enabled():
            load = routes.view_as(grouped).float().mean(0) * scores.size(1) / self.topk
            traffic = routes.view_as(grouped).any(-1).float().mean(0) * groups / best
            of_groups = self.features.get("group_balance", 0) * load.mean(-1)
            of_groups = of_groups + self.features.get("traffic_balance", 0) * traffic
            loss = ((self.config.moe_aux_loss_coeff * load + of_groups[:, None]) * grouped.float().mean(0)).sum()
            weights = self.attach_and_log_load_balancing_loss(weights, 1, loss, "load_balancing_loss", self.tp_cp_group)
        return weights, routes

    def _by_gshard(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """An expert takes the tokens whose first choice it is, in order, and then those whose second choice it is."""
        tokens, experts = scores.shape
        # In float32, as in MindSpeed: 1.1 is inexact, and a capacity that rounds up differently drops other tokens.
        wanted = math.ceil(tokens / experts * torch.tensor(2 * self.capacity_factor, device="cpu"))
        choices = torch.cat([mask_of(choice, scores) for choice in scores.topk(2).indices.split(1, dim=1)])
        routes = (choices & (choices.cumsum(0) <= max(wanted, _LEAST_GSHARD_CAPACITY))).unflatten(0, (2, -1)).any(0)
        weights = scores * routes
        return weights / weights.sum(-1, keepdim=True).clamp(min=torch.finfo(weights.dtype).eps), routes

    @torch.no_grad()
    def _within_capacity(self, weights: Tensor, routes: Tensor) -> Tensor:
        """Returns which of this rank's routes remain when all tensor-parallel ranks' tokens compete for the experts."""
        both = gather_from_sequence_parallel_region(torch.cat([weights, routes], -1), group=self.tp_group)
        weights, routes = both.chunk(2, -1)
        policy = self.config.moe_token_drop_policy
        _, kept = apply_router_token_dropping(weights, routes.bool(), self.topk, self.capacity_factor, policy)
        return kept.chunk(self.tp_group.size())[self.tp_group.rank()]  # type: ignore[no-any-return]

    def _counted(self, weights: Tensor, best_experts: Tensor) -> Tensor:
        """Returns the routes that a balancing loss counts."""
        return weights != 0 if "balance_routed_tokens" in self.features else best_experts

    def _apply_aux_loss(self, probs: Tensor, scores: Tensor, routes: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super()._apply_aux_loss(probs, scores, self._counted(probs, routes), *args, **kwargs)

    def _apply_seq_aux_loss(self, probs: Tensor, scores: Tensor, routes: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super()._apply_seq_aux_loss(probs, scores, self._counted(probs, routes), *args, **kwargs)
