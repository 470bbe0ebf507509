"""Runs a part of a layer on the gathered sequence, and Megatron's own modules inside that part on shards again.

Inside such a part all ranks have the same values, dropout masks and gradients, as if nothing were split. Only hidden
states are gathered: masks, rotary tables and packing are whole until Megatron's own attention cuts them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron.context_parallel import attention, shard, streams
from autopatch.patches.megatron.context_parallel.shard import Gathered, Shard


class Interface(NamedTuple):
    """Says where a module's call has the tokens. They are always in dimension 0."""

    inputs: tuple[str, ...] = ("hidden_states",)  # the first arguments, by position or by these names
    keywords: tuple[str, ...] = ()  # more of them, which the caller may give
    returns_bias: bool = True  # a later output is a bias, which may have an entry for each token
    is_router: bool = False  # all outputs have a row for each token of each sample


LAYER = Interface(returns_bias=False)  # its second output is the context of cross-attention
CORE_ATTENTION = Interface(("query", "key", "value"), ("x", "qr"))  # the last two are for sparse attention's indexer
ROUTER = Interface(is_router=True)


def run_whole(
    name: str, interface: Interface, is_sequence_parallel: bool, forward: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Gathers the inputs of ``forward``, and returns this rank's tokens of its outputs."""
    if (local := shard.current()) is None:
        return forward(*args, **kwargs)
    if "packed_seq_params" in kwargs and interface is CORE_ATTENTION:
        kwargs["packed_seq_params"] = local.packed
    try:
        args, kwargs = _with_inputs(interface, partial(_join, local), args, kwargs)
    except ValueError as error:
        raise context.refusal(attention.COUNTED_AS, f"in {local.tower}, the input of {name} {error}.") from None
    with shard.working_on(Gathered(local, torch.is_grad_enabled())), streams.shared_rng(is_sequence_parallel):
        output = forward(*args, **kwargs)
    try:
        return _with_outputs(interface, partial(_cut, local), output, local.split.total)
    except ValueError as error:
        cause = f"in {local.tower}, the output of {name} {error}. A part that changes the length cannot run under --cp."
        raise context.refusal(attention.COUNTED_AS, cause) from None


def split_again(interface: Interface, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Inside a part that runs whole, runs ``forward`` on this rank's tokens and gathers its outputs."""
    if (local := shard.around()) is None or not _takes_the_sequence(interface, local, args, kwargs):
        return forward(*args, **kwargs)
    if interface is CORE_ATTENTION:
        local = replace(local, packed=args[6] if len(args) > 6 else kwargs.get("packed_seq_params"))
    args, kwargs = _with_inputs(interface, partial(_cut, local), args, kwargs)
    with shard.working_on(local), streams.rank_local_rng(local.split.rank):
        output = forward(*args, **kwargs)
    return _with_outputs(interface, partial(_join, local), output, len(local.split.own))


def _takes_the_sequence(interface: Interface, local: Shard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Says whether the call has as many tokens as the block's input, and no KV cache."""
    total = (local.layout.split if interface is CORE_ATTENTION else local.split).total
    inputs = [*args[: len(interface.inputs)], *map(kwargs.get, interface.inputs[len(args) :])]
    has_cache = any("Inference" in type(argument).__name__ for argument in (*args, *kwargs.values()))
    return not has_cache and all(isinstance(x, Tensor) and x.dim() >= 3 and len(x) == total for x in inputs)


def _with_inputs(
    interface: Interface, change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    count = len(interface.inputs)
    names = [*interface.inputs[len(args) :], *(name for name in interface.keywords if name in kwargs)]
    return (*map(change, args[:count]), *args[count:]), {**kwargs, **{name: change(kwargs[name]) for name in names}}


def _with_outputs(interface: Interface, change: Callable[[Tensor], Tensor], output: Any, tokens: int) -> Any:
    if not isinstance(output, (tuple, list)):
        return change(output)
    if interface.is_router:
        return tuple(change(part.reshape(tokens, -1, part.size(-1))).flatten(0, 1) for part in output)
    first, *others = output
    if interface.returns_bias:
        others = [change(x) if isinstance(x, Tensor) and x.dim() == 3 and len(x) == len(first) else x for x in others]
    return change(first), *others


# Between a column-parallel and a row-parallel layer, sequence parallelism has gathered the tokens of its own ranks.
# The length tells those tensors from the others.


def _join(local: Shard, tokens: Tensor) -> Tensor:
    if _has_length(tokens, len(local.split.own), len(local.layout.split.own)):
        return local.split.gather(tokens, 0)
    return local.layout.gather(tokens, 0)


def _cut(local: Shard, whole: Tensor) -> Tensor:
    if _has_length(whole, local.split.total, local.layout.split.total):
        return local.split.scatter(whole, 0)
    return local.layout.split.scatter(local.layout.to_rank_order(whole), 0)


def _has_length(tensor: Any, first: int, second: int) -> bool:
    """Says whether a tensor has the first of two lengths, and raises if it has neither."""
    if not isinstance(tensor, Tensor) or not tensor.dim() or len(tensor) not in (first, second):
        found = (
            f"has the shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else f"is a {type(tensor).__name__}"
        )
        raise ValueError(f"{found}, where a tensor of {first} tokens is expected")
    return len(tensor) == first
