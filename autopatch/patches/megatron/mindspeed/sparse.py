"""The sparse attention of DeepSeek-V3.2 and GLM-5, as MindSpeed-LLM computes it, through a mask on latent attention.

Megatron 0.16 has parts of its own version, but no way to build them. A mask is True where a query may not attend.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexerLossLoggingHelper
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autopatch.patches.megatron.mindspeed import parsing
from autopatch.patches.megatron.mindspeed.parsing import features

_QUERIES_AT_ONCE = 256  # each has a score for every head and key


def _index_scores(queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """Returns [batch, queries, keys]."""
    return torch.einsum("bqhk,qbh->bqk", torch.einsum("qbhd,kbd->bqhk", queries, keys).relu(), weights)


def _divergence(queries: Tensor, weights: Tensor, keys: Tensor, mask: Tensor, target: Tensor) -> Tensor:
    predicted = _index_scores(queries, weights, keys).masked_fill(mask, -torch.inf).softmax(-1)
    return ((target + 1e-8) * ((target + 1e-8) / (predicted + 1e-8)).log()).sum()


class Indexer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.heads, size = config.dsa_indexer_n_heads, config.dsa_indexer_head_dim
        self.pairs_neighbours = "index_rotates_neighbours" in features
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        placement: dict[str, Any] = {"device": device, "dtype": config.params_dtype}
        self.wq_b = nn.Linear(config.q_lora_rank, self.heads * size, bias=False, **placement)
        self.wk = nn.Linear(config.hidden_size, size, bias=False, **placement)
        self.weights_proj = nn.Linear(config.hidden_size, self.heads, bias=False, **placement)
        self.k_norm = nn.LayerNorm(size, eps=1e-6, **placement)
        for linear in (self.wq_b, self.wk, self.weights_proj):
            config.init_method(linear.weight)

    def forward(self, hidden_states: Tensor, latent_queries: Tensor, angles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the arguments of ``_index_scores``, in float32."""
        queries = self._rotate(self.wq_b(latent_queries).unflatten(-1, (self.heads, -1)).float(), angles)
        keys = self._rotate(self.k_norm(self.wk(hidden_states))[:, :, None].float(), angles)[:, :, 0]
        return queries, self.weights_proj(hidden_states).float() * self.wq_b.out_features**-0.5, keys

    def _rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        size = angles.size(-1)
        first, second = (x[..., 0:size:2], x[..., 1:size:2]) if self.pairs_neighbours else x[..., :size].chunk(2, -1)
        cos, sin = angles[..., : size // 2].cos(), angles[..., : size // 2].sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., size:]], -1)


class SparseAttention(MLASelfAttention):  # type: ignore[misc]
    """Attends to the keys that an indexer scores best. The indexer learns to predict the attention's weights."""

    mixes_tokens = "its indexer scores every key for every query"  # so --cp runs it whole

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.reads_norm, self.slot = "index_reads_norm" in features, 0
        # Of each group of layers only the first has an indexer.
        every, first = features.get("index_sharing", (1, 1))
        self.dsa_indexer = None if max(self.layer_number - first, 0) % every else Indexer(config)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inference_context") is not None or kwargs.get("packed_seq_params") is not None:
            raise parsing.refusal("a KV cache or packed sequences")
        shared = kwargs.pop("rotary_pos_emb", None)  # see share_masks
        if self.dsa_indexer is None:
            return super().forward(hidden_states, shared[self.slot].clone(), *args, **kwargs)
        self._index = self.dsa_indexer(*self._indexer_inputs(hidden_states))
        self._mask = self._select(attention_mask)
        if shared is not None:
            shared.data[self.slot, :, 0] = self._mask
        try:
            return super().forward(hidden_states, self._mask[:, None], *args, **kwargs)
        finally:
            del self._index, self._mask

    def get_query_key_value_tensors(self, *args: Any, **kwargs: Any) -> Any:
        query, key, value, *others = super().get_query_key_value_tensors(*args, **kwargs)
        if self.dsa_indexer is not None and self.training and torch.is_grad_enabled():
            loss = self._loss(query.detach(), key.detach()) * self.config.dsa_indexer_loss_coeff
            layers = self.config.num_layers  # the log has no place for a layer of multi-token prediction
            DSAIndexerLossLoggingHelper.save_loss_to_tracker(loss, min(self.layer_number, layers), layers)
            value = MoEAuxLossAutoScaler.apply(value, loss)
        return query, key, value, *others

    @torch.no_grad()
    def _indexer_inputs(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every tensor-parallel rank indexes the whole sequence. No gradient flows back from the indexer."""
        latent = tensor_parallel.gather_from_tensor_model_parallel_region(self.linear_q_down_proj(hidden_states)[0])
        if self.config.sequence_parallel:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
        angles = self.rotary_pos_emb(len(latent))
        latent = self.q_layernorm(latent) if self.reads_norm else latent
        return hidden_states.detach(), latent, angles[0] if isinstance(angles, tuple) else angles

    @torch.no_grad()
    def _select(self, given: Tensor | None) -> Tensor:
        queries, weights, keys = self._index
        length, batch = keys.shape[:2]
        mask = torch.ones(batch, length, length, dtype=torch.bool, device=keys.device).triu(1)
        mask = mask if given is None else mask | given[:, 0]
        for start in range(0, length, _QUERIES_AT_ONCE):
            rows = slice(start, start + _QUERIES_AT_ONCE)
            scores = _index_scores(queries[rows], weights[rows], keys).masked_fill(mask[:, rows], -torch.inf)
            best = scores.topk(min(self.config.dsa_indexer_topk, length)).indices
            mask[:, rows] |= torch.ones_like(scores, dtype=torch.int32).scatter(-1, best, 0).bool()
        return mask

    def _loss(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns the mean KL divergence of the indexer's softmax from the mean of all heads' attention weights."""
        (queries, weights, keys), parts = self._index, []
        for start in range(0, len(query), _QUERIES_AT_ONCE):
            rows = slice(start, start + _QUERIES_AT_ONCE)
            scores = torch.einsum("qbhd,kbhd->hbqk", query[rows].float(), key.float()) * self.softmax_scale
            target = scores.masked_fill(self._mask[:, rows], -torch.inf).softmax(-1).sum(0).contiguous()
            dist.all_reduce(target, group=self.pg_collection.tp)
            inputs = queries[rows], weights[rows], keys, self._mask[:, rows], target / self.config.num_attention_heads
            parts.append(checkpoint(_divergence, *inputs, use_reentrant=False, preserve_rng_state=False))
        return torch.stack(parts).sum() / query.shape[:2].numel()


def prepare(model: Any) -> None:
    # Logging sums over the pipeline, which a stage that has recorded no loss would not take part in.
    if len(DSAIndexerLossLoggingHelper.tracker.get("values", ())) < (layers := model.config.num_layers):
        DSAIndexerLossLoggingHelper.tracker["values"] = torch.zeros(layers, device=torch.cuda.current_device())
    if "index_sharing" in features:
        share_masks(model.decoder)


def share_masks(block: Any) -> None:
    """Gives each call of the block room for one mask for each group of layers.

    It travels as ``rotary_pos_emb``, which latent attention does not use. Recomputed layers get that argument again,
    and so the masks of their own micro-batch.
    """
    groups = 0
    for attention in (module for module in block.modules() if isinstance(module, SparseAttention)):
        groups += attention.dsa_indexer is not None
        if not groups:
            raise parsing.refusal(f"a pipeline stage that starts with layer {attention.layer_number}, inside a group")
        attention.slot = groups - 1

    def make_room(_block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        given = kwargs["hidden_states"] if block.pre_process else block.input_tensor
        length = len(given) * (block.config.tensor_model_parallel_size if block.config.sequence_parallel else 1)
        room = given.new_empty((groups, given.size(1), 1, length, length), dtype=torch.bool)
        return args, {**kwargs, "rotary_pos_emb": room}

    block.register_forward_pre_hook(make_room, with_kwargs=True)
