"""Runs a mixer function for a layer that holds one shard of the sequence."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autopatch.parallel.mixers import by_heads, with_halo
from autopatch.patches.transformers.context_parallel.attention import ShardScope
from autopatch.patches.transformers.context_parallel.mixers.calls import Call, is_offsets, output_of, with_output


def across_ranks(active: ShardScope, call: Call) -> Any:
    """Returns this rank's tokens of what the call gives for the whole sequence."""
    call = call.trimmed()
    shards = {name: x for name, x in call.others.items() if isinstance(x, Tensor) and x.dim() and not is_offsets(name)}
    wholes = {name: active.whole_of(shard) for name, shard in shards.items()}
    if call.mixer.reach is None:
        return _recurrence(active, call.given(**wholes))

    own, reach = active.split.own, call.mixer.reach(call.arguments.values)
    halo, extended = min(reach, own.start), {}
    for name, whole in wholes.items():
        dim = next(dim for dim, size in enumerate(shards[name].shape) if size != whole.size(dim))
        extended[name] = whole.narrow(dim, own.start - halo, halo + len(own)).contiguous()
    for name, (shard, layout) in call.operands.items():
        if layout.tokens is not None:
            extended[name] = with_halo(active.split, shard, layout.tokens, reach)
    result, result_dim = call.given(**extended).run(), call.mixer.result.tokens
    assert result_dim is not None
    return with_output(result, output_of(result).narrow(result_dim, halo, len(own)))


def _recurrence(active: ShardScope, call: Call) -> Any:
    result = None

    def on_own_heads(**shares: Tensor) -> Tensor:
        nonlocal result
        result = call.given(**shares).run()
        return output_of(result)

    output = by_heads(on_own_heads, active.split, call.num_heads, call.operands, call.mixer.result)
    return with_output(result, output)


def padding_mask(active: ShardScope, mask: Tensor) -> Tensor:
    """Cuts a [batch, seq] mask of the whole sequence to this rank's tokens. Any other tensor passes through."""
    own = active.split.own
    return mask[:, own.start : own.stop] if mask.dim() == 2 and mask.size(1) == active.split.total else mask
