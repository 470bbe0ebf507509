"""Under ``--cp``, makes a ``TransformerBlock`` or a ``MambaStack`` split its input sequence and gather its output.

A block's ``Tower`` holds its name in the model and its context-parallel size.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel.gradients import mark_averaged
from autopatch.parallel.split import Split
from autopatch.patches import compiling, context, whole
from autopatch.patches.megatron import process_groups
from autopatch.patches.megatron.context_parallel import (
    batches,
    gradients,
    layers,
    ordering,
    shard,
    shares,
    streams,
    support,
    towers,
)
from autopatch.patches.megatron.context_parallel.attention import COUNTED_AS as _RULE
from autopatch.patches.megatron.context_parallel.layout import Layout

_left_split: ContextVar[Any] = ContextVar("left_split", default=None)


def split_sequences(original: Function) -> Function:
    positional = list(inspect.signature(original).parameters)[1:]
    compiling.prepare()

    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self, *args, **kwargs)

    @compiling.outside_graphs
    def uncompiled(self: Any, *args: Any, **kwargs: Any) -> Any:
        tower, run = towers.of(self), compiling.resumed(original)
        if not tower.has_run:
            _prepare_once(self, tower)
        if (group := group_of(self)) is None:
            return run(self, *args, **kwargs)
        if torch.is_grad_enabled():
            gradients.average_unreduced(self, group)
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        if has_cache(given):
            outcomes.count_layer(_RULE, tower.name, "a key cache")
            return run(self, **given)
        given["hidden_states"] = _input(self, given)
        compute = partial(_run_split, partial(_with_input, run, self), self, group)
        if group.size() < context.cp_size() and tower.cp_groups is not None and tower.cp_groups.are_hidden:
            return shares.run(self, given, compute)
        return compute(given, _left_split.get() is self)

    return forward


@contextmanager
def left_split(block: Any) -> Iterator[None]:
    """Lets the block return a ``Whole``. The caller has checked that the ranks have the same input."""
    token = _left_split.set(block)
    try:
        yield
    finally:
        _left_split.reset(token)


def has_cache(given: dict[str, Any]) -> bool:
    return given.get("inference_context") is not None or given.get("inference_params") is not None


def group_of(block: Any) -> dist.ProcessGroup | None:
    """Returns the group to split a block's input over, or None if the script handles context parallelism itself."""
    if (tower := towers.find(block)) is None or block.config.context_parallel_size > 1 or tower.cp_groups is None:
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
    if (group := group_of(block)) is not None and group.size() < context.cp_size():
        shares.why_code_may_mix(block)  # which it must see before the layers are patched
    if group is not None and group.size() > 1:
        _check_supported(block, tower, group)
        ordering.is_compiled(block)
        layers.prepare(block, tower.name)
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
            _RULE, f"{tower.name} cannot be split: {cause}. To leave this tower whole: --set cp.{tower.short_name}=1"
        )
    if reason := support.why_whole(block):
        context.warn(f"under --cp, all of {tower.name} runs whole on every rank: {reason}.")
    elif hooked := next(support.hooked_parts(block), None):
        context.warn(f"the hook on {hooked} of {tower.name} sees only this rank's part of each sequence.")


def _input(block: Any, given: dict[str, Any]) -> Tensor:
    """Returns the block's input, [seq, batch, hidden]. On a later pipeline stage that is ``block.input_tensor``."""
    if block.pre_process and not torch.is_tensor(given["hidden_states"]):
        return given["hidden_states"].unwrap()  # type: ignore[no-any-return]
    return given["hidden_states"] if block.pre_process else block.input_tensor  # type: ignore[no-any-return]


def _with_input(original: Function, block: Any, given: dict[str, Any]) -> Any:
    """Runs the block on ``given["hidden_states"]``, which a later pipeline stage would ignore."""
    received = block.input_tensor

    def compute(states: Tensor) -> Any:
        if not block.pre_process:
            block.input_tensor = states
        return original(block, **{**given, "hidden_states": states})

    try:
        return ordering.run(block, compute, given["hidden_states"])
    finally:
        block.input_tensor = received


def _run_split(run: Function, block: Any, group: dist.ProcessGroup, given: dict[str, Any], is_checked: bool) -> Any:
    tower, states = towers.of(block), given["hidden_states"]
    split = Split.even(group, len(states))
    is_split = whole.Whole.holds(states, split, 0)
    if group.size() > 1 and not (is_checked or is_split):
        batches.check_same(states, group, tower.name)
    if reason := _why_not_split(block, split):
        outcomes.count_layer(_RULE, tower.name, reason)
        return run({**given, "hidden_states": whole.gathered(states)})
    own = whole.shard_of(states, split, 0) if is_split else split.scatter(whole.gathered(states), 0)
    output = _on_shard(run, _make_shard(block, tower, split, given), {**given, "hidden_states": mark_averaged(own)})
    return whole.joined(output, split, 0) if _left_split.get() is block else split.gather(output, 0)


def _why_not_split(block: Any, split: Split) -> str:
    if len(split.sizes) == 1:
        return "its size is 1"
    return support.why_whole(block) if all(split.sizes) else "fewer tokens than ranks"


def why_not_like_a_block(module: Any) -> str:
    """Says why ``run_like_a_block`` cannot take these layers, or prepares them for it and returns ""."""
    if "_autopatch_obstacle" not in vars(module):
        module._autopatch_obstacle = next(support.obstacles(module), "")
        if not module._autopatch_obstacle:
            layers.prepare(module, "mtp")
    return str(module._autopatch_obstacle)


def run_like_a_block(module: Any, owner: Any, tower: towers.Tower, split: Split, given: dict[str, Any]) -> Tensor:
    """Runs layers that ``owner`` has after the tower's block, on hidden states that are split already."""
    local = _make_shard(owner, tower, split, given)

    def run(arguments: dict[str, Any]) -> Any:
        forward = partial(type(module).forward, module, **arguments)
        return ordering.run(module, lambda states: forward(hidden_states=states), arguments["hidden_states"])

    return _on_shard(run, local, given)


def _make_shard(block: Any, tower: towers.Tower, split: Split, given: dict[str, Any]) -> shard.Shard:
    config, groups, group = block.config, process_groups.of(block), split.group
    gathers_tokens = config.num_moe_experts and config.moe_token_dispatcher_type == "allgather"
    if gathers_tokens and split.total % group.size() and groups.tp_ep.size() > groups.tp.size():
        raise context.refusal(
            _RULE,
            f"{split.total} tokens of {tower.name} do not divide among {group.size()} ranks, and the allgather "
            'dispatcher needs as many from each. Set moe_token_dispatcher_type="alltoall".',
        )
    layout = Layout.repeated(split, groups.tp.size() if config.sequence_parallel else 1)
    return shard.Shard(tower.name, split, layout, given.get("packed_seq_params"), gradients.region_of(block, group))


def _on_shard(run: Function, local: shard.Shard, given: dict[str, Any]) -> Tensor:
    """Calls ``run`` with the arguments, of which the hidden states are this rank's."""
    # The others stay whole. Attention, the routers and the parts that run whole each take what they need.
    group, arguments = local.split.group, dict(given)
    with (
        local.region.part([given["hidden_states"]]) as close,
        shard.working_on(local),
        streams.rank_local_rng(group.rank()),
    ):
        for name in filter(given.__contains__, ("context", "attention_bias", "rotary_pos_emb")):
            arguments[name] = gradients.shared(given[name], group)
        return close(run(arguments))
