"""Gives each group of a tower that is smaller than ``--cp`` a share of the batch's samples, and gathers the outputs.

With ``--cp 4 --set cp.vit=2`` there are two such groups. A rank's peers are the ranks at its place in the other groups.
The samples of a packed batch are its sequences. The groups repeat the whole batch unless its samples are independent,
which is known of Megatron's own layers: only their routers look across samples, and they get the logits of all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel import rendezvous
from autopatch.parallel.split import Split
from autopatch.patches import compiling, context
from autopatch.patches.arguments import editing
from autopatch.patches.megatron import own_code, process_groups
from autopatch.patches.megatron.context_parallel import batches, gradients, streams, support, towers

_RULE = "context-parallel-megatron.shares"
# The arguments that may have an entry for each sample: how many dimensions they have, and which is the samples'.
_PER_SAMPLE = {
    "hidden_states": (3, 1), "context": (3, 1), "rotary_pos_emb": (4, 1), "attention_mask": (4, 0),
    "context_mask": (4, 0), "attention_bias": (4, 0), "padding_mask": (2, 0),
}  # fmt: skip
_UNPACKED_ONLY = ("context", "context_mask", "attention_bias")
_BATCH_WIDE = ("fp8", "fp4", "qk_clip", "log_max_attention_logit", "moe_pad_expert_input_to_capacity")


@dataclass(frozen=True)
class _Share:
    """The part of a batch that this rank's group computes."""

    split: Split  # over this rank's peers
    dim: int  # of the hidden states: 1, or 0 for a packed batch
    computed: range  # a group whose share is empty computes the first sample, as FSDP and experts wait for it
    edges: list[int]  # where each sample starts along that dimension, and where the last one ends

    def cut(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.narrow(dim, self.computed.start, len(self.computed))

    def gather(self, computed: Tensor) -> Tensor:
        return self.split.gather(computed.narrow(self.dim, 0, len(self.split.own)), self.dim)


_current: ContextVar[_Share | None] = ContextVar("share", default=None)


@contextmanager
def _working_on(share: _Share | None) -> Iterator[None]:
    token = _current.set(share)
    try:
        yield
    finally:
        _current.reset(token)


def run(block: Any, given: dict[str, Any], compute: Callable[[dict[str, Any], bool], Tensor]) -> Tensor:
    """Returns the block's output for the whole batch. ``given["hidden_states"]`` is its input, on any stage.

    ``compute`` takes the arguments for some samples, and whether the ranks are known to have the same.
    """
    tower = towers.of(block)
    assert tower.cp_groups is not None
    peers = tower.cp_groups.peers[tower.size]
    reason, is_same = _agree(block, tower, given)
    share = None if reason else _share_of(given, peers)
    outcomes.count_layer(
        _RULE, tower.name, reason or ("it has one sample, or tokens outside its sequences" if share is None else "")
    )
    if share is None:
        return compute(given, is_same)
    if torch.is_grad_enabled():
        gradients.average_unreduced(block, peers)
    given = {name: gradients.shared(value, peers) for name, value in given.items()}
    own = _own_samples(given, share) if share.dim else _own_sequences(given, share)
    own["hidden_states"] = own["hidden_states"].clone(memory_format=torch.contiguous_format)  # frees the whole batch
    with _working_on(share), streams.rank_local_rng(peers.rank()):
        return share.gather(compute(own, True))


def _agree(block: Any, tower: towers.Tower, given: dict[str, Any]) -> tuple[str, bool]:
    """Returns why all groups must repeat the batch, or "", and whether their inputs are known to be the same."""
    from megatron.core.tensor_parallel import checkpoint
    from megatron.core.transformer.moe.router import TopKRouter

    assert tower.cp_groups is not None
    everyone, tensor_parallel = tower.cp_groups.by_size[context.cp_size()], process_groups.of(block).tp
    if not (_is_applied(_RULE, TopKRouter.routing) and _is_applied(f"{_RULE}-recompute", checkpoint)):
        return "a rule that it needs is off, or does not serve this release of megatron-core", False
    if tower.size == tensor_parallel.size() == 1 and not torch.is_grad_enabled():
        # Such a tower needs no other rank, so a script may evaluate it on only some.
        purpose, patience = rendezvous.Purpose.EVALUATION, float(context.setting("cp_wait"))
        if rendezvous.wait_for_group(tower.cp_groups.prepared_to_meet, purpose, None, patience) is None:
            return "not all ranks made the call", False
    reason = _why_layers_may_mix(block) or _why_arguments_may_mix(block, given)
    objects = bool(reason) or _has_hidden_sample(block, given)
    packing = [getattr(given.get("packed_seq_params"), name, None) for name in ("cu_seqlens_q", "cu_seqlens_q_padded")]
    differ, any_objects = batches.compare(given["hidden_states"], everyone, packing, objects, tensor_parallel)
    if differ:
        return "the ranks have different inputs", False
    return reason or ("a sample is all masked, or another rank has a hook" if any_objects else ""), True


def _is_applied(name: str, function: Function) -> bool:
    return any(rule.name == name for rule in context.rules_on(function))


def _why_layers_may_mix(block: Any) -> str:
    config, groups = block.config, process_groups.of(block)
    if switch := next((switch for switch in _BATCH_WIDE if getattr(config, switch, None)), ""):
        return f"{switch} is set"
    if getattr(config, "cuda_graph_impl", "none") != "none":
        return "cuda_graph_impl is set"
    gathers_tokens = config.num_moe_experts and config.moe_token_dispatcher_type == "allgather"
    if gathers_tokens and groups.tp_ep.size() > groups.tp.size():
        return "the allgather dispatcher needs as many tokens from each rank"
    cp_groups = towers.of(block).cp_groups
    if cp_groups and any(len(cp_groups.ranks & {*dist.get_process_group_ranks(x)}) > 1 for x in (groups.tp, groups.pp)):
        return "its own process groups give the ranks other weights"
    hooked = (name for name, module in block.named_modules() if name and own_code.is_hooked(module))
    return next((f"{name} has a hook" for name in hooked), "") or why_code_may_mix(block)


def why_code_may_mix(block: Any) -> str:
    """Names a module whose code is not known, or returns "". It looks again whenever the modules have changed."""
    from megatron.core.transformer.attention import Attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe.router import Router, TopKRouter

    def is_unknown(module: Any) -> bool:
        if isinstance(module, Attention) and not isinstance(module.core_attention, DotProductAttention):
            return True
        if isinstance(module, Router) and type(module).routing is not TopKRouter.routing:
            return True
        return bool(support.why_whole(block) if module is block else support.why_own_code_is_unsafe(module))

    modules = [(id(module), type(module), id(vars(module).get("forward"))) for module in block.modules()]
    seen, unknown = vars(block).get("_autopatch_unknown_code", (None, ""))
    if modules != seen and not unknown:
        unknown = next((name or "the block" for name, module in block.named_modules() if is_unknown(module)), "")
        block._autopatch_unknown_code = modules, unknown
    return unknown and f"{unknown} runs code that may mix samples"


def _why_arguments_may_mix(block: Any, given: dict[str, Any]) -> str:
    samples, packed = given["hidden_states"].size(1), given.get("packed_seq_params")
    for name, value in given.items():
        if name == "packed_seq_params" or value is None:
            continue
        if name not in _PER_SAMPLE or (packed is not None and name in _UNPACKED_ONLY):
            return f"it was given {name}"
        dims, dim = _PER_SAMPLE[name]
        for tensor in filter(torch.is_tensor, tree_leaves(value)):
            is_lazy = (
                name != "hidden_states" and not isinstance(tensor, torch.nn.Parameter) and type(tensor) is not Tensor
            )
            if is_lazy or tensor.dim() != dims or tensor.size(dim) not in (1, samples):
                return f"its {name} has no plain dimension of samples"
    if packed is None:
        return ""
    if packed.qkv_format != "thd" or packed.cu_seqlens_q is None or samples != 1:
        return "its packing is not one row of sequences"
    if block.config.sequence_parallel or block.config.multi_latent_attention or not hasattr(block, "final_layernorm"):
        return "it packs sequences under sequence parallelism, or for other layers than standard attention"
    return ""


def _has_hidden_sample(block: Any, given: dict[str, Any]) -> Tensor | bool:
    """Says whether the mask hides each token of only some samples from itself, without a host sync.

    In a share of only those samples, Transformer Engine's stand-in would take the mask for a placeholder.
    """
    found: Tensor | bool = False
    masks = filter(torch.is_tensor, tree_leaves([given.get("attention_mask"), given.get("context_mask")]))
    for mask in masks if any(hasattr(module, "real_mask") for module in block.modules()) else ():
        diagonal = mask if mask.size(2) == 1 else mask.diagonal(mask.size(3) - mask.size(2), 2, 3)
        is_hidden = diagonal.flatten(1).bool().all(1)
        found = (is_hidden.any() & ~is_hidden.all()) | found
    return found


def _share_of(given: dict[str, Any], peers: dist.ProcessGroup) -> _Share | None:
    """Divides the batch, or returns None if it cannot be divided."""
    states, packed = given["hidden_states"], given.get("packed_seq_params")
    edges = list(range(states.size(1) + 1)) if packed is None else _packed_edges(packed, len(states))
    if len(distinct := sorted(set(edges))) < 3:
        return None
    split = Split(peers, tuple(stop - start for start, stop in pairwise(_cuts(distinct, peers.size()))))
    return _Share(split, int(packed is None), split.own or range(distinct[1]), edges)


def _cuts(edges: list[int], parts: int) -> list[int]:
    """Returns ``parts + 1`` of the edges. Each part has about as many tokens, and a sample as long as any are left."""
    chosen = [0]
    for left in range(parts, 0, -1):
        first, last = min(chosen[-1] + 1, len(edges) - 1), len(edges) - left
        wanted = edges[chosen[-1]] + (edges[-1] - edges[chosen[-1]]) / left
        chosen.append(min((abs(edges[index] - wanted), index) for index in range(first, max(first, last) + 1))[1])
    return [edges[index] for index in chosen]


def _packed_edges(packed: Any, tokens: int) -> list[int]:
    """Returns where sequences start and end, or nothing unless they cover all tokens, as queries and as keys."""
    queries, keys = (_padded(packed, kind) for kind in ("q", "kv"))
    if keys is not None and keys.shape != queries.shape:
        return []
    edges, key_edges = torch.stack([queries, queries if keys is None else keys]).tolist()
    return edges if edges == key_edges and (edges[0], edges[-1]) == (0, tokens) else []


def _padded(packed: Any, kind: str) -> Any:
    padded = getattr(packed, f"cu_seqlens_{kind}_padded")
    return getattr(packed, f"cu_seqlens_{kind}") if padded is None else padded


def _own_samples(given: dict[str, Any], share: _Share) -> dict[str, Any]:
    def cut(name: str) -> Any:
        dim = _PER_SAMPLE[name][1]
        return tree_map_only(Tensor, lambda x: share.cut(x, dim) if x.size(dim) > 1 else x, given[name])

    return given | {name: cut(name) for name in given if name in _PER_SAMPLE}


def _own_sequences(given: dict[str, Any], share: _Share) -> dict[str, Any]:
    packed, edges, tokens = given["packed_seq_params"], share.edges, share.computed
    sequences = slice(edges.index(tokens.start), edges.index(tokens.stop) + 1)
    fields = {
        name: value for name, value in vars(packed).items() if name.startswith("cu_seqlens") and value is not None
    }
    own = {name: value[sequences] - value[sequences.start] for name, value in fields.items()}

    def row_for_each_token(table: Tensor) -> Tensor:
        # Megatron tells the two kinds of table apart by their length, which a share's could equal by chance.
        if len(table) == edges[-1]:
            return share.cut(table, 0)
        return torch.cat([table[: stop - start] for start, stop in pairwise(edges[sequences])])

    cut = {
        "hidden_states": lambda states: share.cut(states, 0),
        "padding_mask": lambda mask: share.cut(mask, 1),
        "rotary_pos_emb": row_for_each_token,
    }
    arguments = {name: tree_map_only(Tensor, cut[name], given[name]) for name in cut if name in given}
    return given | arguments | {"packed_seq_params": replace(packed, **own)}


def routing_all_samples(original: Function) -> Function:
    """Wraps ``TopKRouter.routing``, whose losses, capacity and Sinkhorn depend on the whole batch."""

    compiling.prepare()

    def among_all(share: _Share, router: Any, logits: Tensor, padding_mask: Tensor | None = None) -> Any:
        logits = share.gather(logits)
        masks = () if padding_mask is None else (share.gather(padding_mask.to(torch.uint8)).bool(),)
        routed = original(router, logits, *masks)
        return tuple(share.cut(x.unflatten(0, logits.shape[:2]), share.dim).flatten(0, 1).clone() for x in routed)

    @wraps(original)
    def routing(*args: Any, **kwargs: Any) -> Any:
        return uncompiled(*args, **kwargs)

    @compiling.outside_graphs
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        share = _current.get()
        return original(*args, **kwargs) if share is None else among_all(share, *args, **kwargs)

    return routing


def also_in_recompute(original: Function) -> Function:
    """Wraps Megatron's ``checkpoint``, so that routers know their share in backward too."""
    return editing(original, function=lambda function: _working_on(_current.get())(function))
