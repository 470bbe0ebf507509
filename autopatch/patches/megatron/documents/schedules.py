"""Gives every pipeline stage the documents of its micro-batch, and reports a model that would not keep them apart.

Megatron's programs load data only on the first and the last stage, and call the others with no mask.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from itertools import chain, islice
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron.documents.batches import arguments_with_reset, from_first_rank
from autopatch.patches.megatron.documents.masks import Lengths, document_mask, lengths_of

_RULE = "megatron-documents.models"


@dataclass(frozen=True)
class _MicroBatch:
    arguments: Any  # those of megatron.training
    lengths: Lengths | None  # as the first stage has sent them


_current: ContextVar[_MicroBatch | None] = ContextVar("micro_batch", default=None)


def on_every_stage(original: Function) -> Function:
    """Wraps a schedule, such as ``forward_backward_no_pipelining``."""

    @wraps(original)
    def forward_backward(**given: Any) -> Any:
        if (arguments := arguments_with_reset()) is None:
            return original(**given)
        has_middle = arguments.pipeline_model_parallel_size > 2 or arguments.virtual_pipeline_model_parallel_size
        if getattr(arguments, "use_legacy_models", False) and (has_middle or arguments.use_flash_attn):
            raise context.refusal(
                _RULE, "the legacy models would ignore --reset-attention-mask here. Remove --use-legacy-models."
            )
        sent = _send_ahead(given) if has_middle else {}
        forward_step, calls = given["forward_step_func"], Counter[int]()

        def with_documents(data_iterator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            token = _current.set(_MicroBatch(arguments, sent.get(calls[id(model)])))
            calls[id(model)] += 1  # each model chunk takes the micro-batches in order
            try:
                return forward_step(data_iterator, model, *args, **kwargs)
            finally:
                _current.reset(token)

        return original(**{**given, "forward_step_func": with_documents})

    return forward_backward


def _send_ahead(given: dict[str, Any]) -> dict[int, Lengths | None]:
    """Reads the step's micro-batches on the first stage, and returns their documents on all. It is one broadcast."""
    from megatron.core import parallel_state

    group, iterators, batches = parallel_state.get_model_parallel_group(), given["data_iterator"], []
    first = iterators[0] if isinstance(iterators, list) else iterators
    if group.rank() == 0 and first is not None:
        rest = _items(first)
        batches = list(islice(rest, given["num_microbatches"]))
        again = chain(batches, rest)
        given["data_iterator"] = [again, *iterators[1:]] if isinstance(iterators, list) else again
    masks = (batch.get("attention_mask") if isinstance(batch, Mapping) else None for batch in batches)
    return dict(enumerate(from_first_rank([lengths_of(mask) for mask in masks], group)))


def _items(iterator: Any) -> Iterator[Any]:
    """Makes Megatron's ``RerunDataIterator``, which has only ``__next__``, iterable."""
    return iter(lambda: next(iterator), None)


def with_mask(original: Function) -> Function:
    """Wraps a language model's ``forward``, to give it the mask that its stage lacks."""
    signature = inspect.signature(original)

    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (micro_batch := _current.get()) is None:
            return original(self, *args, **kwargs)
        call = signature.bind(self, *args, **kwargs)
        if call.arguments.get("packed_seq_params") is None:  # or else the script keeps the documents apart itself
            _check_layers(self)
            call.arguments["attention_mask"] = _mask(micro_batch, call.arguments)
        return original(*call.args, **call.kwargs)

    return forward


def _mask(micro_batch: _MicroBatch, given: Mapping[str, Any]) -> Any:
    mask, arguments, lengths = given.get("attention_mask"), micro_batch.arguments, micro_batch.lengths
    if 0 < (size := getattr(arguments, "fix_sub_seq_length", 0)) <= arguments.seq_length:  # a flag of MindSpeed's
        sample = tuple(min(size, arguments.seq_length - start) for start in range(0, arguments.seq_length, size))
        mask, lengths = None, (sample,) * arguments.micro_batch_size
    if mask is not None:
        return mask
    if lengths is None or given.get("decoder_input") is not None:
        raise context.refusal(
            _RULE,
            "--reset-attention-mask is set, but the script calls the model with neither attention_mask nor "
            "packed_seq_params, so tokens would attend to other documents. Pass the batch's mask, or remove the flag.",
        )
    return document_mask(lengths, torch.device("cuda", torch.cuda.current_device()))


def _check_layers(model: Any) -> None:
    """Warns of the real Transformer Engine's attention and of sparse attention, which read no causal layer's mask."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    for layer in model.decoder.layers:
        core = getattr(getattr(layer, "self_attention", None), "core_attention", None)
        if type(core).__module__.startswith("megatron.") and not isinstance(core, DotProductAttention):
            context.warn(
                f"Megatron's {type(core).__name__} ignores --reset-attention-mask, so tokens attend to earlier "
                "documents, as they do without autopatch."
            )
