"""Makes Megatron's dataset give a ``DocumentMask``, and keeps it unbuilt on its way to the model."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from autopatch.base.types import Function
from autopatch.patches.megatron.documents.masks import document_mask, lengths_of


def arguments_with_reset() -> Any:
    """Returns the arguments of ``megatron.training`` if they have ``--reset-attention-mask``, and otherwise None."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    return arguments if getattr(arguments, "reset_attention_mask", False) else None


def from_first_rank(value: Any, group: dist.ProcessGroup) -> Any:
    """Returns the Python object that the group's first rank has given."""
    box = [value]
    if group.size() > 1:
        dist.broadcast_object_list(box, dist.get_global_rank(group, 0), group)
    return box[0]


def always_with_mask(original: Function) -> Function:
    """Turns on ``create_attention_mask`` in a dataset's config, since only the mask carries the boundaries."""

    @wraps(original)
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if self.reset_attention_mask:
            self.create_attention_mask = True
        original(self, *args, **kwargs)

    return __post_init__


def as_lengths(original: Function) -> Function:
    """Wraps the function that makes a sample's attention mask, loss mask and positions."""
    signature = inspect.signature(original)

    @wraps(original)
    def _get_ltor_masks_and_position_ids(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not (given["reset_attention_mask"] and given["create_attention_mask"]):
            return original(*args, **kwargs)
        _, *others = original(**{**given, "create_attention_mask": False})
        tokens = given["data"]
        ends = (tokens == given["eod_token"]).nonzero().flatten() + 1
        edges = sorted({0, *ends.tolist(), len(tokens)})
        lengths = tuple(stop - start for start, stop in pairwise(edges))
        return document_mask((lengths,), tokens.device, dims=3), *others

    return _get_ltor_masks_and_position_ids


def to_tensor_parallel_ranks(original: Function) -> Function:
    """Wraps ``get_batch_on_this_tp_rank``, to broadcast the documents' lengths in place of the mask."""

    @wraps(original)
    def get_batch_on_this_tp_rank(data_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        from megatron.core import parallel_state

        if (arguments := arguments_with_reset()) is None:
            return original(data_iterator, *args, **kwargs)
        group = parallel_state.get_tensor_model_parallel_group()
        data = dict(next(data_iterator)) if group.rank() == 0 else {}
        if lengths := lengths_of(data.get("attention_mask")):
            del data["attention_mask"]
        lengths, has_square = from_first_rank((lengths, "attention_mask" in data), group)
        # The other ranks go by this argument when they make room for a square mask.
        asked, arguments.create_attention_mask_in_dataloader = arguments.create_attention_mask_in_dataloader, has_square
        try:
            batch = original(iter([data]), *args, **kwargs)
        finally:
            arguments.create_attention_mask_in_dataloader = asked
        if lengths:
            batch["attention_mask"] = document_mask(lengths, torch.device("cuda", torch.cuda.current_device()))
        return batch

    return get_batch_on_this_tp_rank


def whole_on_context_parallel_ranks(original: Function) -> Function:
    """Wraps ``get_batch_on_this_cp_rank``, which would build the mask to cut out this rank's rows."""

    @wraps(original)
    def get_batch_on_this_cp_rank(batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not lengths_of(mask := batch.get("attention_mask")):
            return original(batch, *args, **kwargs)
        batch["attention_mask"] = None
        batch = original(batch, *args, **kwargs)
        batch["attention_mask"] = mask  # attention gathers the whole sequence, so it needs every row
        return batch

    return get_batch_on_this_cp_rank
