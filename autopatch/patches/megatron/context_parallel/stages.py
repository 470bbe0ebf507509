"""Under ``--cp``, makes each rank pass only its shard to the next pipeline stage, and the shard's gradient back.

What is sent does not depend on the model, so two stages always agree on it: dimension 0 is split over the whole group.
The schedule holds plain shards, and the model sees whole sequences. Megatron's own models take and return a ``Whole``,
which is never gathered unless something reads it. The script can reach it, and may read it on one rank alone, so the
shards go on the ``shelf``. For any other model the input is gathered and the output is cut.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel import rendezvous, shelf
from autopatch.parallel.split import Split
from autopatch.patches import context, whole
from autopatch.patches.megatron import own_code
from autopatch.patches.megatron.context_parallel import batches, groups

_RULE = "context-parallel-megatron.stages"
_PARTS = ("steps", "transfers", "shapes")  # the rules that do the work, called stages-steps and so on
_LAYER = "pipeline"
_Value = TypeVar("_Value")
_shelved = itertools.count()


@dataclass
class _Reads:
    """Whether the script has read a stage's input or output. From then on it is faster to gather them at once."""

    here: bool = False
    anywhere: bool = False  # as of the last meeting, and so the same on all ranks of the group

    def note(self) -> None:
        self.here = True

    def meet(self, group: dist.ProcessGroup) -> None:
        """Also frees the shards that no rank can read any more. It uses the store, and so is no host sync."""
        if found := rendezvous.wait_for_group(group, rendezvous.Purpose.TRAINING, (self.here, shelf.wanted(group)), 0):
            self.anywhere = any(has_read for has_read, _ in found)
            shelf.keep_only(group, [name for _, names in found for name in names])


@dataclass
class _Link:
    """The connection between stages, in one run of a schedule."""

    group: dist.ProcessGroup
    length: int = 0  # of the whole tensor that is being received from the previous stage

    def split(self, length: int) -> Split | None:
        """Returns how a tensor of this length travels, or None if it does so whole. Nothing empty is ever sent."""
        return Split.even(self.group, length) if length >= self.group.size() else None

    def shape_to_receive(self, shape: Any) -> tuple[int, ...]:
        self.length, split = shape[0], self.split(shape[0])
        return tuple(shape) if split is None else (len(split.own), *shape[1:])


_reads = _Reads()
_link: ContextVar[_Link | None] = ContextVar("link", default=None)
_stage: ContextVar[list[Any]] = ContextVar("stage")  # a scheduled model of Megatron's own, after its wrappers


@contextmanager
def _set(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def with_shards(original: Function) -> Function:
    """Wraps a pipeline schedule. All stages come to the same decision, as it depends only on what they share."""

    @wraps(original)
    def forward_backward(**given: Any) -> Any:
        cp_groups, link = groups.current(), None
        if cp_groups is not None and cp_groups.are_hidden:
            if reason := _why_whole(given):
                outcomes.count_layer(_RULE, _LAYER, reason)
            else:
                link = _Link(cp_groups.prepared_to_meet)
        with _set(_link, link):
            return original(**given)

    return forward_backward


def _why_whole(given: dict[str, Any]) -> str:
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.utils import get_model_config

    config = get_model_config(given["model"][0] if isinstance(given["model"], list) else given["model"])
    own, stages = given.get("p2p_communicator"), parallel_state.get_pipeline_model_parallel_group()
    if own is not None and (type(own) is not P2PCommunicator or own.pp_group is not stages):
        return "the script connects the stages itself"
    if config.context_parallel_size > 1:
        return "the script splits its sequences itself"
    if config.overlap_moe_expert_parallel_comm:
        return "overlap_moe_expert_parallel_comm is set"
    return next((f"{_RULE}-{part} is off" for part in _PARTS if context.why_off(f"{_RULE}-{part}")), "")


def between_shards(original: Function) -> Function:
    """Wraps the schedules' ``forward_step``, which runs the script's code on one micro-batch."""
    signature = inspect.signature(original)

    @wraps(original)
    def forward_step(*args: Any, **kwargs: Any) -> Any:
        if (link := _link.get()) is None:
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given, stage = call.arguments, _with_wrappers(call.arguments["model"])
        is_own = not (_reads.anywhere or any(own_code.replaced(part, "forward", "set_input_tensor") for part in stage))
        given["input_tensor"] = tree_map_only(Tensor, partial(_received, link, is_own), given["input_tensor"])
        with _set(_link, None), _set(_stage, stage if is_own else []):
            output, *rest = original(*call.args, **call.kwargs)
        _reads.meet(link.group)
        if not given["is_last_stage"]:
            output = tree_map_only(Tensor, partial(_to_send, link), output)
        return output, *rest

    return forward_step


def _with_wrappers(model: Any) -> list[Any]:
    inner = getattr(model, "module", None)
    return [model, *_with_wrappers(inner)] if isinstance(inner, torch.nn.Module) else [model]


def _received(link: _Link, is_own: bool, shard: Tensor) -> Tensor:
    if (split := link.split(vars(shard)["_autopatch_length"])) is None:
        return shard
    return _as_whole(shard, split) if is_own else split.gather(shard, 0)


def _to_send(link: _Link, output: Tensor) -> Tensor:
    split = link.split(length := len(output))
    outcomes.count_layer(_RULE, _LAYER, "" if split else "fewer tokens than ranks")
    # A rank that has read the output holds all of it, and the others must send theirs in the same way.
    if split is not None and whole.Whole.holds(output, split, 0) and not _reads.anywhere:
        output = whole.shard_of(output, split, 0).contiguous()
    elif split is not None:
        # The next stage gets one shard from each rank, and could no longer tell that they do not belong together.
        batches.check_same(output := whole.gathered(output), link.group, "the next pipeline stage")
        output = split.scatter(output, 0)
    vars(output)["_autopatch_length"] = length
    return output


def _as_whole(shard: Tensor, split: Split) -> Tensor:
    result = whole.joined(shard, split, 0)
    memory = cast("whole.Whole", result).memory
    memory.fetch = shelf.of(split.group).put(f"stage {next(_shelved)}", memory.shard, split, 0, _reads.note)
    return result


def is_hooked() -> bool:
    """Says whether a hook would see the ``Whole`` that ``handed_on`` returns."""
    return any(map(own_code.is_hooked, _stage.get([])))


def handed_on(shard: Tensor, split: Split) -> Tensor:
    """Returns the output of a model that is not the last stage. It stays split only on its way to the schedule."""
    return _as_whole(shard, split) if _stage.get([]) else split.gather(shard, 0)


def receiving_shards(original: Function) -> Function:
    """Wraps ``P2PCommunicator._communicate``, which is told the shape of whole tensors."""

    @wraps(original)
    def _communicate(self: Any, *, tensor_shape: Any, **given: Any) -> Any:
        if (link := _link.get()) is None:
            return original(self, tensor_shape=tensor_shape, **given)
        shape = None if tensor_shape is None else link.shape_to_receive(tensor_shape)
        from_previous, *rest = original(self, tensor_shape=shape, **given)
        if from_previous is not None:
            vars(from_previous)["_autopatch_length"] = link.length
        return from_previous, *rest

    return _communicate


def announcing_whole_shapes(original: Function) -> Function:
    """Wraps the exchange of shapes for ``variable_seq_lengths``. A shard's length would not tell the other shards'."""

    @wraps(original)
    def _communicate_shapes(self: Any, tensor_send_next: Any, *args: Any, **kwargs: Any) -> Any:
        if (link := _link.get()) is None:
            return original(self, tensor_send_next, *args, **kwargs)
        if (shard := tensor_send_next) is not None:
            tensor_send_next = torch.empty(vars(shard)["_autopatch_length"], *shard.shape[1:], device="meta")
        from_previous, from_next = original(self, tensor_send_next, *args, **kwargs)
        return link.shape_to_receive(from_previous), from_next

    return _communicate_shapes
