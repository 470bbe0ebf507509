"""No-op layers, which pad a pipeline stage. A distributed checkpoint holds the model without them."""

from __future__ import annotations

import copy
from functools import wraps
from typing import Any

from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import with_known_keywords
from autopatch.patches.megatron import process_groups, settings

_RULE = "megatron-memory.noop-layers"


class NoopLayer(nn.Module):
    is_noop = True
    is_moe_layer = False

    def __init__(self, config: Any, number_in_model: int, **_placement: Any) -> None:
        super().__init__()
        self.config, self.layer_number = config, number_in_model

    def forward(self, hidden_states: Tensor, *_args: Any, context: Any = None, **_kwargs: Any) -> tuple[Tensor, Any]:
        return hidden_states, context

    def sharded_state_dict(self, *_args: Any, **_kwargs: Any) -> dict[str, Any]:
        return {}


class LastNoopLayer(NoopLayer):
    """Ends a stage that has no real layer. It copies its input, since the schedule frees a stage's output."""

    def forward(self, hidden_states: Tensor, *_args: Any, context: Any = None, **_kwargs: Any) -> tuple[Tensor, Any]:
        return hidden_states.clone(), context

    def sharded_state_dict(self, prefix: str = "", *_args: Any, **_kwargs: Any) -> dict[str, Any]:
        from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject

        # This is never saved. Without it, loading would drop the stage's empty dictionary, which the script expects.
        return {f"{prefix}placeholder": LocalNonpersistentObject(None)}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        state.pop(f"{prefix}placeholder", None)
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


def _indices(config: Any) -> list[int]:
    given = settings.value("noop_layers", config)
    items = given.replace(",", " ").split() if isinstance(given, str) else [given] if type(given) is int else given
    try:
        indices = sorted({int(str(item)) for item in items})
    except (TypeError, ValueError):
        raise context.refusal(_RULE, f'noop_layers must be layer numbers, such as "0,3", not {given!r}.') from None
    if outside := [index for index in indices if not 0 <= index < config.num_layers]:
        raise context.refusal(
            _RULE,
            f"noop_layers has {outside[0]}, and the layers are 0 to {config.num_layers - 1}. "
            "num_layers must count the no-op layers too.",
        )
    return indices


def build_in_place(original: Function) -> Function:
    """Makes a block build a ``NoopLayer`` at each index in the ``noop_layers`` setting."""

    @wraps(original)
    def _build_layers(self: Any, *args: Any, **kwargs: Any) -> None:
        if not (noops := _indices(self.config)):
            return original(self, *args, **kwargs)  # type: ignore[no-any-return]
        from megatron.core.transformer.spec_utils import ModuleSpec
        from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

        if getattr(self.config, "overlap_moe_expert_parallel_comm", False):
            raise context.refusal(_RULE, "overlap_moe_expert_parallel_comm schedules the parts of every layer.")
        place = {"vp_stage": getattr(self, "vp_stage", None), "pp_rank": process_groups.of(self).pp.rank()}
        first = with_known_keywords(get_transformer_layer_offset, **place)(self.config)
        specs = dict(enumerate(self.submodules.layer_specs, first))
        for index in specs.keys() & noops:
            kind = LastNoopLayer if index == max(specs) and specs.keys() <= set(noops) else NoopLayer
            specs[index] = ModuleSpec(module=kind, params={"number_in_model": index + 1})
        self.submodules = copy.copy(self.submodules)  # the script may build another model from its spec
        self.submodules.layer_specs = list(specs.values())
        original(self, *args, **kwargs)
        for index, layer in enumerate(self.layers, first):
            before = sum(noop < index for noop in noops)
            layer.place_among_real_layers = (index - before, self.config.num_layers - len(noops))
        return None

    return _build_layers


def renumber_slices(original: Function) -> Function:
    """Numbers layers without the no-op ones, where a checkpoint stacks all layers in one tensor, with no gaps."""

    @wraps(original)
    def sharded_state_dict(self: Any, prefix: str = "", sharded_offsets: Any = (), *args: Any, **kwargs: Any) -> Any:
        if sharded_offsets and (place := getattr(self, "place_among_real_layers", None)):
            sharded_offsets = [(0, *place), *sharded_offsets[1:]]
        return original(self, prefix, sharded_offsets, *args, **kwargs)

    return sharded_state_dict


def renumber_keys(original: Function) -> Function:
    """Numbers layers without the no-op ones, where a checkpoint has the layer's number in its keys."""

    @wraps(original)
    def sharded_state_dict(self: Any, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
        from megatron.core.dist_checkpointing.utils import apply_prefix_mapping

        sharded = original(self, prefix, *args, **kwargs)
        renamed = {
            f"{prefix}layers.{layer.layer_number - 1}.": f"{prefix}layers.{layer.place_among_real_layers[0]}."
            for layer in self.layers
            if hasattr(layer, "place_among_real_layers")
        }
        if renamed:
            apply_prefix_mapping(sharded, renamed)
        return sharded

    return sharded_state_dict
