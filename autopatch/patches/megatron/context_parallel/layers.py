"""Prepares a block's modules for shards: attention, rotary embeddings, routers, mixers and the parts that run whole.

It patches instances, so their classes and other blocks are untouched. Outside a split call the patches do nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.patches import compiling, context
from autopatch.patches.megatron.context_parallel import attention, gathered, mixers, norms, rotary, shard, support
from autopatch.patches.megatron.context_parallel.survey import Survey
from autopatch.patches.megatron.kernels.attention import AttentionCall

_ATTENTION_ARGUMENTS = (
    "hidden_states", "attention_mask", "key_value_states", "inference_context", "rotary_pos_emb", "rotary_pos_cos",
    "rotary_pos_sin",
)  # fmt: skip


def prepare(block: Any, tower: str) -> None:
    """Patches the modules of a block, once, before its first split call."""
    survey = Survey(tower)
    for name, module in (children := list(support.slots(block))):
        _prepare(module, name, survey, block.config.sequence_parallel)
    if survey.has_whole_parts:
        for name, module in children:
            _wrap(module, survey.measure, name == children[-1][0])


def _wrap(module: Any, wrapper: Function, *bound: Any) -> None:
    """Puts ``wrapper(*bound, forward, *args, **kwargs)`` around the module's forward. A deep copy gets its own."""
    forward = _forward_of(module)
    # Wrappers communicate and read the shard, so torch.compile gets only the forwards, and of those not these four's.
    if wrapper not in (_attend, mixers.on_shards, rotary.for_local_tokens, norms.unless_per_token):
        forward = partial(_compiled, forward)
    module.forward = partial(compiling.outside_graphs(wrapper), *bound, forward)


def _compiled(forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    return compiling.resumed(forward)(*args, **kwargs)


def _forward_of(module: Any) -> Function:
    return vars(module).get("forward") or partial(_class_forward, module)


def _class_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _interface(module: Any, name: str) -> gathered.Interface:
    if name.endswith(".core_attention") or support.is_a(module, "DotProductAttention"):
        return gathered.CORE_ATTENTION
    if support.is_layer(module) or name.endswith("transformer_layer") or name.rpartition(".")[0] == "layers":
        return gathered.LAYER
    return gathered.ROUTER if name.endswith(".router") else gathered.Interface()


def _why_whole(module: Any, name: str) -> str:
    reason = support.why_part_is_whole(module, name.rpartition(".")[2])
    return reason or (mixers.why_whole(module) if support.is_a(module, *support.MIXERS) else "")


def _prepare(module: Any, name: str, survey: Survey, is_sequence_parallel: bool) -> None:
    """Prepares a module that is called on shards."""
    if support.is_prepared(module):  # it is in the block twice, or in two blocks
        return
    if reason := _why_whole(module, name):
        on_a_shard = _forward_of(module)
        for inner_name, inner in _splittable(module, name):
            _prepare(inner, inner_name, survey, is_sequence_parallel)
            _wrap(inner, survey.split)
            _wrap(inner, gathered.split_again, _interface(inner, inner_name))
        _wrap(module, survey.whole, type(module).__name__, reason, name)
        _wrap(module, gathered.run_whole, name, _interface(module, name), is_sequence_parallel)
        if support.is_norm(name):
            _wrap(module, norms.unless_per_token, module, {}, on_a_shard)
        survey.has_whole_parts = True
        return
    for slot, child in support.slots(module):
        _prepare(child, f"{name}.{slot}", survey, is_sequence_parallel)
    if support.is_a(module, "Attention"):
        _wrap(module, _with_local_arguments, module.attention_type == "cross")
        if (table := getattr(module, "rotary_pos_emb", None)) is not None:  # latent attention has its own
            _wrap(table, rotary.for_local_tokens)
    elif support.is_a(module, "DotProductAttention"):
        _wrap(module, _attend, module)
    elif support.is_a(module, "Router"):
        module.routing = partial(compiling.outside_graphs(_route), module)
    elif support.is_a(module, *support.MIXERS):
        _wrap(module, mixers.on_shards, module)
        if hasattr(module, "_create_packed_seq_idx"):
            module._create_packed_seq_idx = partial(mixers.number_all_tokens, module)


def _splittable(whole: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields the outermost of Megatron's own modules in a part that runs whole, which can go back to shards."""
    if support.is_a(whole, "BaseMoELayer") or support.is_block(whole):  # each rank's experts may have other tokens
        return
    for slot, child in whole.named_children():
        is_self_attention = support.is_a(child, "Attention", "DotProductAttention") and child.attention_type != "cross"
        is_mlp = slot == "mlp" and support.is_a(child, "MLP", "MoELayer")
        is_known = is_self_attention or is_mlp or support.is_layer(child) or support.is_a(child, *support.MIXERS)
        if is_known and not _why_whole(child, slot):
            yield f"{name}.{slot}", child
        elif getattr(child, "attention_type", None) != "cross":
            yield from _splittable(child, f"{name}.{slot}")


def _with_local_arguments(is_cross: bool, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Gives attention the rotary table, packing and mask of this rank's tokens. Its core takes the whole mask."""
    if (local := shard.current()) is None:
        return forward(*args, **kwargs)
    if len(args) > len(_ATTENTION_ARGUMENTS):  # releases differ from there on
        raise context.refusal(attention.COUNTED_AS, f"in {local.tower}, pass attention its later arguments by name.")
    given = {**dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)), **kwargs}
    local = replace(local, packed=given.get("packed_seq_params"))
    if given.get("rotary_pos_emb") is not None:
        given["rotary_pos_emb"] = rotary.local_table(given["rotary_pos_emb"], local)
    if local.packed is not None:
        given["packed_seq_params"] = rotary.local_packing(local)
    mask = given.get("attention_mask")
    if is_cross and torch.is_tensor(mask) and mask.dim() > 1 and mask.size(-2) == local.layout.split.total:
        given["attention_mask"] = local.layout.local_part(mask, -2)
    with shard.working_on(local):
        return forward(**given)


def _attend(module: Any, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    if (local := shard.current()) is None:
        return forward(*args, **kwargs)
    try:
        call = replace(AttentionCall(module, *args, **kwargs), packed_seq_params=local.packed)
        output = attention.attend(call, local.layout)
    except ValueError as error:
        cause = f"in {local.tower}, layer {module.layer_number}, {error}."
        raise context.refusal(attention.COUNTED_AS, cause) from None
    outcomes.count_layer(attention.COUNTED_AS, local.tower)
    return output


def _route(router: Any, logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Routes the whole sequence, and returns the probabilities and routing map of this rank's tokens."""
    # Load-balancing losses, capacity and Sinkhorn depend on all tokens, and the logits are cheap to gather.
    if (local := shard.current()) is None:
        return type(router).routing(router, logits, *args, **kwargs)
    own, batch = local.split.own, logits.size(1)
    routed = type(router).routing(router, local.split.gather(logits, 0), *args, **kwargs)
    return tuple(part[own.start * batch : own.stop * batch].clone() for part in routed)
