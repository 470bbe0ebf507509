"""Splits the gated delta net and Mamba-2, whose portable functions ask ``recurrent.splits`` for the layout."""

from __future__ import annotations

from functools import partial, wraps
from types import ModuleType
from typing import Any

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron import extensions
from autopatch.patches.megatron.context_parallel import attention, shard, support, te_indices, zigzag
from autopatch.patches.megatron.recurrent import layers, splits

_RULE = "megatron-recurrent.delta-net-context-parallel"


def why_whole(mixer: Any) -> str:
    return "" if layers.is_portable(mixer) else "it does not run on autopatch's recurrent kernels"


def on_shards(mixer: Any, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a mixer's forward under ``--cp``."""
    if (local := shard.current()) is None:
        return forward(*args, **kwargs)
    outcomes.count_layer(attention.COUNTED_AS, f"{type(mixer).__name__} in {local.tower}")
    with splits.over(local.layout):
        return forward(*args, **kwargs)


def number_all_tokens(mixer: Any, packed: Any, tokens: int) -> Any:
    """Makes Mamba number the packed sequences of all ranks' tokens, and not of as many as this rank has."""
    return type(mixer)._create_packed_seq_idx(mixer, packed, splits.total(tokens))


def supply_partitioned_indices(module: ModuleType) -> None:
    """Gives Mamba's context parallelism the one function of Transformer Engine that it needs for packed sequences."""
    extensions.skip_if_works(extensions.TE)
    te_indices.supply(module, "megatron-recurrent.packed-context-parallel")
    context.assign(module, "is_te_min_version", lambda *args, **kwargs: True)


def allow_delta_net(original: Function) -> Function:
    """Hides ``context_parallel_size`` from the config's check, which refuses it for the gated delta net."""

    @wraps(original)
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> None:
        size = self.context_parallel_size
        # Without the rule that splits the layer, each rank would take its tokens for a whole sequence.
        if self.experimental_attention_variant == "gated_delta_net" and not context.why_off(_RULE):
            self.context_parallel_size = 1
        try:
            original(self, *args, **kwargs)
        finally:
            self.context_parallel_size = size

    return __post_init__


def with_own_size(original: Function) -> Function:
    """Splits the gated delta net under the script's own ``context_parallel_size``."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (size := self.config.context_parallel_size) == 1:
            return
        self.cp_group = zigzag.group_of(self)
        cause = zigzag.why_wrong_size(self) or why_whole(self) or support.why_part_is_whole(self, "self_attention")
        if cause:
            raise context.refusal(
                _RULE, f"context_parallel_size={size} cannot split the gated delta net: {cause}. Use --cp instead."
            )
        if self.cp_group.size() > 1:
            self.forward = partial(_in_zigzag, self)

    return __init__


def _in_zigzag(mixer: Any, hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    packed = args[4] if len(args) > 4 else kwargs.get("packed_seq_params")
    try:
        layout = zigzag.layout_of(mixer.cp_group, len(hidden_states) * mixer.sp_size, packed)
    except ValueError as error:
        raise context.refusal(_RULE, f"in layer {mixer.layer_number}, {error}.") from None
    with splits.over(layout):
        return type(mixer).forward(mixer, hidden_states, *args, **kwargs)
