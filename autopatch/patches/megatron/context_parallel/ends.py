"""Under ``--cp``, splits what a language model has around its block: the embedding, the output layer and the loss.

The model still gets whole token ids and labels. For one call, a few of its methods are overridden on the instance:

    embedding                     cuts the ids, and returns a ``Whole``, whose length sizes the rotary table
    decoder                       takes that shard, and returns a plain shard, on which the output layer then runs
    mtp                           runs multi-token prediction on shards, after rolling the whole ids
    compute_language_model_loss   cuts the labels, and gathers the losses

That happens only if all code that would see a shard is Megatron's own, on every rank. If not, only the block is split.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.parallel.split import Split
from autopatch.patches import compiling, context, whole
from autopatch.patches.megatron import own_code, process_groups
from autopatch.patches.megatron.context_parallel import batches, blocks, gradients, stages, streams, towers
from autopatch.patches.megatron.context_parallel.layout import Layout

_RULE = "context-parallel-megatron.ends"
_METHODS = ("_preprocess", "_postprocess", "compute_language_model_loss", "shared_embedding_or_output_weight")
_SAMPLED_ROWS = 64


@dataclass
class _Call:
    """One call of a model whose ends are split."""

    model: Any
    tower: towers.Tower
    split: Split  # of the hidden states, which sequence parallelism may have cut already
    layout: Layout  # of the ids, the labels and the losses
    keeps_output_split: bool
    is_predicting: bool = False  # whether multi-token prediction is running

    def own_tokens(self, tensor: Any) -> Any:
        """Cuts a [batch, seq] tensor. Anything else, such as None or a column that broadcasts, stays as it is."""
        has_tokens = isinstance(tensor, Tensor) and tensor.shape[-1:] == (self.layout.split.total,)
        return self.layout.local_part(tensor, -1) if has_tokens else tensor


_current: ContextVar[_Call] = ContextVar("ends")


def split_ends(original: Function) -> Function:
    """Wraps the ``forward`` of ``GPTModel`` or ``MambaModel``."""
    positional = list(inspect.signature(original).parameters)[1:]
    compiling.prepare()

    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self, *args, **kwargs)

    @compiling.outside_graphs  # a graph would gather a Whole that it is given; the block resumes compiling
    def uncompiled(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        if (group := blocks.group_of(self.decoder)) is None or (call := _plan(self, given, group)) is None:
            return compiling.resumed(original)(self, *args, **kwargs)
        with _overridden(self, call):
            output = original(self, *args, **kwargs)
        return output if self.post_process else stages.handed_on(output, call.split)

    return forward


def _plan(model: Any, given: dict[str, Any], group: dist.ProcessGroup) -> _Call | None:
    """Returns how to split this call, or None if only its block may be split. It raises if the ranks' inputs differ."""
    tower, ids, labels = towers.of(model.decoder), given.get("input_ids"), given.get("labels")
    if group.size() < context.cp_size() or blocks.has_cache(given):
        reason = "a key cache" if blocks.has_cache(given) else "its block has a smaller size than --cp"
        outcomes.count_layer(_RULE, tower.name, reason)
        return None
    states = given.get("decoder_input") if model.pre_process else model.decoder.input_tensor
    tensor_parallel = process_groups.of(model).tp
    parts = tensor_parallel.size() if model.config.sequence_parallel else 1
    embeds = model.pre_process and states is None
    length = len(states) if torch.is_tensor(states) else ids.size(-1) // parts if torch.is_tensor(ids) else 0
    split = Split.even(group, length)

    reason = _foreign_code(model) or _why_not_shown_right(model, given, split.total * parts, embeds)
    values = _weight_sample(model) if embeds else None
    if torch.is_tensor(states) and not whole.Whole.holds(states, split, 0):
        values = states
    reads_ids = embeds or hasattr(model, "mtp")
    positions = given.get("position_ids") if reads_ids and model.position_embedding_type == "learned_absolute" else None
    integers = [ids if reads_ids else None, positions, labels if model.post_process else None]
    if batches.check_same(values, group, tower.name, integers, bool(reason), tensor_parallel):
        reason = reason or "another rank has a hook or code of its own"
    reason = reason or ("fewer tokens than ranks" if length < group.size() else "")
    needs_logits = model.post_process and labels is None
    outcomes.count_layer(_RULE, tower.name, reason or ("it returns logits, which are whole" if needs_logits else ""))
    if reason:
        return None
    if torch.is_grad_enabled():
        for part in _parts(model).values():
            gradients.average_unreduced(part, group)
    return _Call(model, tower, split, Layout.repeated(split, parts), not needs_logits)


def _parts(model: Any) -> dict[str, nn.Module]:
    return {name: getattr(model, name) for name in ("embedding", "mtp", "output_layer") if hasattr(model, name)}


def _weight_sample(model: Any) -> Tensor | None:
    """Returns some rows of the embedding in a model's first call, to catch ranks that were seeded differently.

    Later on, the ranks' weights may differ at this point, while the distributed optimizer gathers them.
    """
    is_first, model._autopatch_has_run = "_autopatch_has_run" not in vars(model), True
    weight = next(model.embedding.parameters(), None)
    if not is_first or type(weight) is not nn.Parameter or hasattr(weight, "__fsdp_param__"):
        return None
    return weight[:_SAMPLED_ROWS]


def _foreign_code(model: Any) -> str:
    """Names a hook or a method that is not Megatron's, and that would see a shard. It returns "" if there is none."""
    from megatron.core import tensor_parallel
    from megatron.core.models.common.language_module import language_module

    if method := own_code.replaced(model, *_METHODS):
        return f"other code has replaced {method}"
    for loss in (tensor_parallel.vocab_parallel_cross_entropy, language_module.fused_vocab_parallel_cross_entropy):
        if not own_code.is_megatrons(loss):
            return "other code has replaced the cross-entropy"
    modules = [("decoder", model.decoder)]
    for name, part in _parts(model).items():
        modules += part.named_modules(prefix=name)
    for name, module in modules:
        if own_code.is_hooked(module):
            return f"{name} has a hook"
        is_known = type(module) in (nn.Embedding, nn.Dropout) and "forward" not in vars(module)
        is_layer = name.startswith("mtp.")  # which are examined as a block's layers are
        if not (is_known or is_layer) and own_code.replaced(module, "forward"):
            return f"other code has replaced {name}.forward"
    return "the model has a hook" if not model.post_process and stages.is_hooked() else ""


def _why_not_shown_right(model: Any, given: dict[str, Any], tokens: int, embeds: bool) -> str:
    config, has_mtp = model.config, hasattr(model, "mtp")
    if config.defer_embedding_wgrad_compute or config.config_logger_dir:
        return "defer_embedding_wgrad_compute or config_logger_dir is set"
    if (embeds or has_mtp) and config.sequence_parallel and not model.embedding.scatter_to_sequence_parallel:
        return "its embedding is not sequence-parallel"
    read = {"input_ids": embeds or has_mtp, "labels": model.post_process and given.get("labels") is not None}
    for name in filter(read.get, read):
        if not torch.is_tensor(given.get(name)) or given[name].shape[1:] != (tokens,):
            return f"{name} is not [batch, seq]"
    if not config.mtp_num_layers or not (has_mtp or model.post_process or config.mtp_standalone):
        return ""
    if not (has_mtp and model.post_process and len(model.mtp.layers) == config.mtp_num_layers):
        return "multi-token prediction is not all on the last stage"
    if given.get("labels") is None:
        return "multi-token prediction has no labels"
    return blocks.why_not_like_a_block(model.mtp)


@contextmanager
def _overridden(model: Any, call: _Call) -> Iterator[None]:
    overrides: list[tuple[Any, str, Function]] = [(model.decoder, "forward", _decode)]
    overrides.append((model, "compute_language_model_loss", _loss))
    overrides.append((model, "_autopatch_own_tokens", _own_tokens))  # for the fused loss, which reads the loss mask
    if hasattr(model, "embedding"):
        overrides.append((model.embedding, "forward", _embed))
    if hasattr(model, "mtp"):
        overrides.append((model.mtp, "forward", _predict))
    token = _current.set(call)
    for owner, name, function in overrides:
        vars(owner)[name] = partial(compiling.outside_graphs(function), owner)
    try:
        yield
    finally:
        _current.reset(token)
        for owner, name, _ in overrides:
            del vars(owner)[name]


def _own_tokens(_model: Any, tensor: Any) -> Any:
    return _current.get().own_tokens(tensor)


def _embed(embedding: Any, **ids: Any) -> Any:
    call = _current.get()
    with streams.rank_local_rng(call.split.rank):
        shard = type(embedding).forward(embedding, **{name: call.own_tokens(x) for name, x in ids.items()})
    return shard if call.is_predicting else whole.joined(shard, call.split, 0)


def _decode(block: Any, **given: Any) -> Tensor:
    call = _current.get()
    with blocks.left_split(block):
        output = type(block).forward(block, **given)
    return whole.shard_of(output, call.split, 0) if call.keeps_output_split else whole.gathered(output)


def _predict(mtp: Any, **given: Any) -> Tensor:
    call = _current.get()
    call.is_predicting = True
    return blocks.run_like_a_block(mtp, call.model, call.tower, call.split, given)


def _loss(model: Any, labels: Tensor, logits: Tensor) -> Tensor:
    call = _current.get()
    return call.layout.gather(type(model).compute_language_model_loss(model, call.own_tokens(labels), logits), 1)
