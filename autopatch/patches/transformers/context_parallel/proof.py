"""Proves, before a module first runs on a shard, that it mixes tokens only through transformers' attention interface.

The proof is a dry run on two short sequences of different lengths, with attention left out. A tracker follows the
operators, and records which input tokens each value depends on. The ranks need not communicate about it, and all get
the same verdict.
"""

from __future__ import annotations

import gc
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.parallel.dependence import NotPerToken, Tracker, callers, shadows, traces, tracker
from autopatch.parallel.dependence.dry_runs import without_side_effects
from autopatch.patches.transformers.context_parallel import attention, heads, recorded
from autopatch.patches.transformers.context_parallel.attention import FLAT, SplitPlan
from autopatch.patches.transformers.context_parallel.copies import Copies
from autopatch.patches.transformers.context_parallel.tokens import Arguments, Tokens, is_for_attention, tensors_in

MIN_LENGTH = 4  # shorter sequences are not split
SPLIT_ALREADY = "its weights are split already, by tensor or expert parallelism"
LEAKED = (
    "it keeps tensors of its tokens outside the model, where those of autopatch's dry run cannot be taken back. "
    "Keep them in an attribute of the module, or take them with a forward hook"
)
# Their code is trusted to route tokens to experts and back. Code from outside these and torch is called foreign.
LIBRARIES = ("transformers", "kernels", "peft", "accelerate", "deepspeed", "bitsandbytes", "torchao")


class Unsplittable(Exception):
    """Raised for a layer that can neither run on a shard nor fall back to whole sequences."""


@dataclass
class DryRunScope(attention.LayerScope):
    """The scope of a layer's dry run, in which attention is checked and not computed."""

    tracker: Tracker
    tokens: Tokens
    masks: list[Tensor]  # the tensors in the layer's arguments that only attention may read
    cp_size: int
    checked: dict[object, Any]  # for the results of checks that need not be repeated for each layer
    with_whole_keys: set[int] = field(default_factory=set)
    attention_calls: int = 0

    def must_be_per_token(self, tensor: Tensor) -> int | None:
        """Returns the sequence dimension, FLAT or None. Raises ``NotPerToken`` if a token depends on another."""
        if self.tokens.is_flat(tensor):
            with self.tracker.paused():
                tensor = tensor.unflatten(0, self.tokens)
            self.tracker.require(tensor, 1)
            return FLAT
        self.tracker.require(tensor, dim := self.tokens.dim_of(tensor))
        return dim

    def dim_of_result(self, tensor: Tensor) -> int | None:
        """Is ``must_be_per_token`` for any layout, such as [batch, heads, seq, head_dim]."""
        dims = [dim for dim, size in enumerate(tensor.shape) if size == self.tokens.length]
        if len(dims) != 1:
            return self.must_be_per_token(tensor)
        self.tracker.require(tensor, dims[0])
        return dims[0]

    def attend(self, function: Function, module: nn.Module, *tensors: Any, **keywords: Any) -> Any:
        """Checks the inputs, and returns a per-token placeholder for the output, [batch, seq, num_heads, head_dim]."""
        with self.tracker.paused():
            self._check(module, *tensors, **keywords)
            if not getattr(function, "__module__", "").startswith("transformers.integrations."):
                heads.check(function, module, self.cp_size, *tensors, **keywords)
            query, _, value, _ = tensors
            channels = torch.arange(value.size(3), device=query.device) % query.size(3)
            return self.tracker.mark(query.transpose(1, 2).index_select(3, channels).to(value.dtype), 1), None

    def _check(self, module: nn.Module, /, *tensors: Any, **keywords: Any) -> None:
        query, key, value, mask = tensors
        if any(part.dim() != 4 for part in tensors[:3]) or Tokens(len(query), query.size(2)) != self.tokens:
            raise NotPerToken("it regroups its tokens for attention")
        self.tracker.require(query, 2)
        has_own_keys = key.size(2) == self.tokens.length
        if not has_own_keys and (self.tracker.has_tokens(key) or self.tracker.has_tokens(value)):
            raise NotPerToken("its attention has more or fewer keys than tokens")
        for part in (key, value):
            self.tracker.require(part, 2 if has_own_keys else None)
        if not has_own_keys:
            self.with_whole_keys.add(id(module))
        self.attention_calls += 1
        for item in (mask, *keywords.values()):
            if not isinstance(item, Tensor) or any(item is given for given in self.masks):
                continue
            if item is mask or (item.is_floating_point() and (item.dim() > 2 or self.tracker.has_tokens(item))):
                raise NotPerToken("it builds a mask or a bias of its own for attention")
            self.must_be_per_token(item)


class Proven(NamedTuple):
    """The verdict on a module that can run on a shard."""

    plan: SplitPlan
    entry_dims: tuple[int | None, ...]  # the sequence dimension of each tensor that it stores in a dict argument
    is_heavy: bool  # whether it multiplies matrices, and so is worth a gather
    writes_inputs: bool


class Prover:
    """Makes the dry runs for one call of a model."""

    def __init__(self, layers: Iterable[nn.Module], arguments: Arguments, cp_size: int) -> None:
        tensors = [*tensors_in(arguments.values), *(weight for layer in layers for weight in layer.parameters())]
        sizes = {size for tensor in tensors for size in getattr(tensor, "ds_shape", tensor.shape) if size}
        # The tracker knows the sequence dimension by its size, so prefer lengths that divide no other size.
        self._lengths = sorted(shadows.LENGTHS, key=lambda length: any(size % length == 0 for size in sizes))[:2]
        self._cp_size = cp_size
        self._checked: dict[object, Any] = {}
        self.code: dict[CodeType, dict[str, Any]] = {}  # all code that has called an operator, with its globals

    def check(
        self,
        layer: nn.Module,
        forward: Function,
        arguments: Arguments,
        tokens: Tokens,
        foreign: list[Any],
        is_in_step: bool,
    ) -> Proven | str:
        """Returns how to split a layer or a part of one, or the reason that it cannot be split as one piece.

        ``foreign`` is the code from outside the trusted libraries that it or its children may run. ``is_in_step`` says
        that groups with and without a mask must call the same children, so the first try is without one.
        """
        if _has_split_weights(layer):
            raise Unsplittable(SPLIT_ALREADY)
        unmasked = arguments.edited(lambda name, value: None if is_for_attention(name) else value)

        def attempt(given: Arguments) -> Proven | str | type[Exception]:
            try:
                return self._verdict(layer, forward, given, tokens, foreign)
            except Unsplittable:
                raise
            except Exception as error:
                return type(error)

        without_masks = attempt(unmasked) if is_in_step else None
        if not isinstance(verdict := without_masks if isinstance(without_masks, str) else attempt(arguments), type):
            return verdict
        if any(is_for_attention(name) and value is not None for name, value in arguments.values.items()):
            # A full-length mask does not fit a short sequence, which may hide the real cause.
            without_masks = without_masks or attempt(unmasked)
        if isinstance(without_masks, Proven):
            return "it reads the attention mask outside the attention interface"
        failure = f"it cannot run on a part of the sequence ({verdict.__name__})"
        return without_masks if isinstance(without_masks, str) else failure

    def _verdict(
        self, layer: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens, foreign: list[Any]
    ) -> Proven | str:
        runs = []
        for table in map(shadows.Shadows, self._lengths):
            run_tracker, attributes, draws = Tracker(table, LIBRARIES), traces.Attributes(layer), random.getstate()
            variables = traces.Variables(foreign, layer.modules() if foreign else ())
            try:
                with without_side_effects(arguments.first.device):
                    outcome: Proven | str = self._run(run_tracker, layer, forward, arguments, tokens)
            except NotPerToken as doubt:
                outcome = str(doubt)
            finally:
                is_foreign = bool(foreign) or run_tracker.has_foreign_code
                has_state = attributes.restore(run_tracker.is_state)
                has_state |= variables.restore(table.was_created)
                has_drawn = is_foreign and random.getstate() != draws
                random.setstate(draws) if has_drawn else None
                self.code.update(run_tracker.code)
            run_tracker.positions.clear()
            run_tracker.inputs.clear()
            if is_foreign and _has_leaked(table):
                raise Unsplittable(LEAKED)
            if isinstance(outcome, str) or has_state or has_drawn:
                return outcome if isinstance(outcome, str) else tracker.STATE if has_state else tracker.ONE_FOR_ALL
            runs.append((run_tracker, outcome))
        return _compared(*runs)

    def _run(
        self, run_tracker: Tracker, layer: nn.Module, forward: Function, arguments: Arguments, tokens: Tokens
    ) -> Proven:
        """Runs the layer once under the tracker, on arguments that are resized to the tracker's sequence length."""
        length, noise = run_tracker.shadows.length, torch.Generator().manual_seed(0)

        def resize(tensor: Tensor, dim: int | None) -> Tensor:
            if dim is None:
                return tensor
            if tensor is arguments.first or type(tensor) is not Tensor:  # reading a layer's output is a collective
                shape = (*tensor.shape[:dim], length, *tensor.shape[dim + 1 :])
                values = torch.randn(shape, generator=noise, dtype=torch.float32, device="cpu")
                part = values.to(tensor.device, tensor.dtype)
            else:
                part = tensor.index_select(dim, torch.arange(length, device=tensor.device) % tokens.length)
                run_tracker.positions += [] if part.is_floating_point() else [part]
            run_tracker.inputs.append(part)
            return run_tracker.mark(part, dim)

        masks = [
            item for name, value in arguments.values.items() if is_for_attention(name) for item in tensors_in(value)
        ]
        dry_run = DryRunScope(run_tracker, tokens._replace(length=length), masks, self._cp_size, self._checked)
        resized = Copies(arguments, tokens, resize, lambda mask: mask)
        with dry_run.entered(), recorded.taken_back(layer) as records, run_tracker.tracking():
            output = resized.arguments.pass_to(forward)
        if resized.has_changed_a_list():
            raise NotPerToken("it changes a list that it is given")
        dims = tuple(map(dry_run.dim_of_result, tensors_in(output)))
        entry_dims = tuple(map(dry_run.dim_of_result, resized.stored()))
        for record in tensors_in(records):
            dry_run.must_be_per_token(record)
        plan = SplitPlan(
            frozenset(), frozenset(dry_run.with_whole_keys), dims, dry_run.attention_calls, run_tracker.branches
        )
        return Proven(plan, entry_dims, run_tracker.multiplies or plan.attention_calls > 0, run_tracker.writes_inputs)


def _has_leaked(table: shadows.Shadows) -> bool:
    """Says whether a storage that depends on tokens is alive, even after garbage collection."""
    if table.count_with_tokens():
        gc.collect()
    return table.count_with_tokens() > 0


def _compared(short: tuple[Tracker, Proven], long: tuple[Tracker, Proven]) -> Proven | str:
    """Returns the verdict if the two runs agree, or else how the layer depends on positions or on the length."""
    (one, proven), (other, other_proven) = short, long
    lengths, plan = (one.counts_in_results(), other.counts_in_results()), proven.plan
    arange_sites = frozenset(site for site, _ in lengths[0].items() ^ lengths[1].items())
    if not all(site in run.plain_counts for run in (one, other) for site in arange_sites):
        return tracker.POSITIONS
    # Tokens that are routed to other experts may run other lines of code.
    sites = one.numbers.keys() & other.numbers.keys() if plan.branches else one.numbers.keys() | other.numbers.keys()
    if proven != other_proven or any(one.numbers[site] != other.numbers[site] for site in sites):
        return callers.LENGTH
    return proven._replace(plan=plan._replace(arange_sites=arange_sites))


def _has_split_weights(module: nn.Module) -> bool:
    """Says whether tensor or expert parallelism has sharded any of the module's weights.

    FSDP has all-gathered the layer's weights by now, but not those of a submodule that it shards separately.
    """
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    if any(isinstance(weight, DTensor) for weight in module.parameters(recurse=False)):
        return True
    return any(_has_split_weights(child) for child in module.children() if not isinstance(child, FSDPModule))
