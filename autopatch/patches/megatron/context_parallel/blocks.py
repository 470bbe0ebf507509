"""Under ``--cp``, makes a ``TransformerBlock`` split its input sequence across ranks and gather its output.

A block's ``Tower`` holds its name in the model and its context-parallel size.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel.gradients import mark_averaged
from autopatch.parallel.split import Split
from autopatch.patches import context
from autopatch.patches.megatron import process_groups
from autopatch.patches.megatron.context_parallel import batches, gradients, shard, streams, support, towers
from autopatch.patches.megatron.context_parallel.attention import COUNTED_AS as _RULE
from autopatch.patches.megatron.context_parallel.layout import Layout


def split_sequences(original: Function) -> Function:
    positional = list(inspect.signature(original).parameters)[1:]

    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        tower = towers.of(self)
        if not tower.has_run:
            _prepare_once(self, tower)
        if (group := _group(self, tower)) is None:
            return original(self, *args, **kwargs)
        if torch.is_grad_enabled():
            gradients.average_unreduced(self, group)
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        if reason := _why_not_split(self, given, group):
            outcomes.count_layer(_RULE, tower.name, reason)
            return original(self, **given)
        local = _make_shard(self, tower, given, group)
        with (
            local.region.part() as close,
            _local_arguments(self, given, local) as arguments,
            shard.working_on(local),
            streams.rank_local_rng(group.rank()),
        ):
            output = close(original(self, **arguments))
        return local.split.gather(output, 0)

    return forward


def _group(block: Any, tower: towers.Tower) -> dist.ProcessGroup | None:
    """Returns the group to split this block's input over, or None if the script handles context parallelism itself."""
    if block.config.context_parallel_size > 1 or tower.cp_groups is None:
        return None
    return tower.cp_groups.by_size[tower.size] if tower.cp_groups.are_hidden or tower.setting else None


def _prepare_once(block: Any, tower: towers.Tower) -> None:
    """Validates the block's context-parallel size and patches its layers, before its first forward pass."""
    if process_groups.of(block).pp.size() == 1:
        towers.check_settings()
    config_size = block.config.context_parallel_size
    if config_size not in (1, tower.size):
        option = f"--cp is {tower.size}" if tower.setting is None else f"cp.{tower.setting} is {tower.size}"
        raise context.refusal(
            _RULE, f"{option}, and the config of {tower.name} has context_parallel_size={config_size}. Make them equal."
        )
    if config_size == 1 and tower.cp_groups is None:
        raise context.refusal(_RULE, f"--cp needs initialize_model_parallel to be called before {tower.name} is built.")
    if (group := _group(block, tower)) is not None and group.size() > 1:
        _check_supported(block, tower, group)
        shard.prepare(block)
    context.note(f"{tower.name} has each sequence on {config_size if group is None else group.size()} rank(s)")
    tower.has_run = True


def _check_supported(block: Any, tower: towers.Tower, group: dist.ProcessGroup) -> None:
    own_groups = (process_groups.of(block).tp, process_groups.of(block).pp)
    others = {rank for own in own_groups for rank in dist.get_process_group_ranks(own)} - {dist.get_rank()}
    cause = next(support.obstacles(block), None)
    if others.intersection(dist.get_process_group_ranks(group)):
        cause = "its own process groups give other weights to the ranks that would share a sequence"
    if cause:
        raise context.refusal(
            _RULE,
            f"{tower.name} cannot be split: {cause}. Megatron's own attention, latent attention, MLP and experts can "
            f"be. To leave this tower whole: --set cp.{tower.short_name}=1",
        )
    if hooked := next(support.hooked_parts(block), None):
        context.warn(f"the hook on {hooked} of {tower.name} sees only this rank's part of each sequence.")


def _input(block: Any, given: dict[str, Any]) -> Tensor:
    """Returns the block's input, [seq, batch, hidden]. On a later pipeline stage that is ``block.input_tensor``."""
    if block.pre_process and not torch.is_tensor(given["hidden_states"]):
        given["hidden_states"] = given["hidden_states"].unwrap()
    return given["hidden_states"] if block.pre_process else block.input_tensor  # type: ignore[no-any-return]


def _why_not_split(block: Any, given: dict[str, Any], group: dist.ProcessGroup) -> str:
    """Says why this call must run unsplit, or returns "". It raises if the ranks' inputs differ."""
    if group.size() == 1:
        return "its size is 1"
    if given.get("inference_context") is not None or given.get("inference_params") is not None:
        return "a key cache"
    batches.check_same(hidden_states := _input(block, given), group, towers.of(block).name)
    return "fewer tokens than ranks" if len(hidden_states) < group.size() else ""


def _make_shard(block: Any, tower: towers.Tower, given: dict[str, Any], group: dist.ProcessGroup) -> shard.Shard:
    config, groups, split = block.config, process_groups.of(block), Split.even(group, len(_input(block, given)))
    gathers_tokens = config.num_moe_experts and config.moe_token_dispatcher_type == "allgather"
    if gathers_tokens and split.total % group.size() and groups.tp_ep.size() > groups.tp.size():
        raise context.refusal(
            _RULE,
            f"{split.total} tokens of {tower.name} do not divide among {group.size()} ranks, and the allgather "
            'dispatcher needs as many from each. Set moe_token_dispatcher_type="alltoall".',
        )
    layout = Layout.repeated(split, groups.tp.size() if config.sequence_parallel else 1)
    return shard.Shard(tower.name, split, layout, given.get("packed_seq_params"), gradients.region_of(block, group))


@contextmanager
def _local_arguments(block: Any, given: dict[str, Any], local: shard.Shard) -> Iterator[dict[str, Any]]:
    """Yields the block's arguments for this rank's tokens."""
    # The mask and the bias stay whole for attention, and so does the padding mask for the router.
    group, arguments, received = local.split.group, dict(given), block.input_tensor
    for name in ("context", "attention_bias", "rotary_pos_emb"):
        arguments[name] = gradients.shared(given.get(name), group)
    arguments["rotary_pos_emb"] = local.rotary_table(arguments["rotary_pos_emb"])
    if isinstance(mask := given.get("context_mask"), Tensor) and mask.dim() > 1 and mask.size(-2) > 1:
        arguments["context_mask"] = local.layout.local_part(mask, -2)
    arguments["packed_seq_params"] = local.packed_for_rotary()
    hidden_states = mark_averaged(local.split.scatter(_input(block, given), 0))
    if block.pre_process:
        arguments["hidden_states"] = hidden_states
    else:
        block.input_tensor = hidden_states
    try:
        yield arguments
    finally:
        block.input_tensor = received
