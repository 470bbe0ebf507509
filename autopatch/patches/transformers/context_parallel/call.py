"""Decides, for each call of a model, whether the ranks split it or each runs all of it. The numbers are the same."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.parallel import digests, gradients, rendezvous
from autopatch.parallel import random as generators
from autopatch.parallel.rendezvous import Purpose
from autopatch.patches import context, cp_group
from autopatch.patches.torch import averaging
from autopatch.patches.torch.cpu.generators import as_one
from autopatch.patches.transformers.context_parallel import RULE, caches, hooks
from autopatch.patches.transformers.context_parallel.tokens import tensors_in

_generating: ContextVar[bool] = ContextVar("autopatch_generating", default=False)
_ALONE = "not all ranks came with this batch"


class _Note(NamedTuple):
    """What a rank tells the others of its call."""

    shared: dict[str, str]  # digests that must be equal
    drawn: str  # a digest of what may differ, by a random number that we do not keep in step
    generators: list[int]
    why_whole: str
    hooked: list[str]
    wants_hidden_states: bool


class ModelCall:
    """A call from the script. The language model may be this model, or lie inside it."""

    def __init__(self, model: Any, values: dict[str, Any]) -> None:
        self.model, self.values = model, values
        self.was_split = False
        self.inputs_differ = False  # whether the ranks gave their first split layer different values
        self._start = gradients.next_node()
        self._notes: list[_Note] = []
        self._meetings = 0

    @cached_property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and (self.model.training or self.values.get("labels") is not None)

    @cached_property
    def _purpose(self) -> Purpose:
        if not torch.is_grad_enabled():
            return Purpose.EVALUATION
        # Some scripts train a model as from_pretrained gives it, in evaluation mode.
        return Purpose.TRAINING if self.model.training else Purpose.EVALUATION_WITH_GRADIENTS

    @cached_property
    def why_whole(self) -> str:
        cp_group.world_size()
        if _generating.get():
            return "it was generating"
        reason = self._why_not_splittable()
        if reason and not self.trains:
            return reason
        reason = self._meet(reason)
        if reason and reason != _ALONE and self.trains:
            context.warn(f"--cp does not split a training step of {type(self.model).__name__}: {reason}.")
        return reason

    def _why_not_splittable(self) -> str:
        values, config = self.values, self.model.config
        if values.get("use_cache") or caches.is_given(values):
            return "it was given a cache, or use_cache=True"
        has_cache = values.get("use_cache") is None and getattr(config.get_text_config(), "use_cache", False)
        if has_cache and not self.trains and values.get("labels") is None:
            return "it may start decoding, as it has neither labels nor use_cache=False"
        if self._asks_for("output_attentions"):
            return "its attention weights were asked for"
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return "it ran under torch.func"
        return "" if self.trains or dist.is_initialized() else "there is no process group yet"

    def _asks_for(self, name: str) -> bool:
        asked = self.values.get(name)
        return bool(getattr(self.model.config, name, False) if asked is None else asked)

    @cached_property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def group(self) -> Any:
        if not dist.is_initialized():  # a script for one device
            dist.init_process_group(dist.get_default_backend_for_device(self._device))
        return cp_group.group()

    @cached_property
    def _wrappers(self) -> averaging.Wrappers:
        return averaging.Wrappers(self.group)

    @cached_property
    def region(self) -> gradients.Region:
        return gradients.Region(self.group, self._wrappers.is_left)

    @cached_property
    def _is_data_parallel(self) -> bool:
        marks = ("_is_fsdp_managed_module", "ds_id")
        return self._wrappers.has_ddp or any(mark in vars(part) for part in self.model.modules() for mark in marks)

    @cached_property
    def hooked(self) -> set[nn.Module]:
        """The modules on which the script has a hook, on any rank."""
        names = {name for note in self._notes for name in note.hooked}
        return (
            {part for name, part in self.model.named_modules() if names & {name, hooks.EVERYWHERE}} if names else set()
        )

    @property
    def wants_hidden_states(self) -> bool:
        return any(note.wants_hidden_states for note in self._notes)

    @property
    def may_have_drawn_apart(self) -> bool:
        return len({note.drawn for note in self._notes}) > 1

    def _note(self, why_whole: str) -> _Note:
        has_ids = any(isinstance(self.values.get(name), Tensor) for name in ("input_ids", "labels"))
        given = {name: tensors for name, value in self.values.items() if (tensors := list(tensors_in(value)))}
        # What the script has computed may have passed through dropout.
        named = {
            name: [part for part in parts if not (has_ids and part.requires_grad)] for name, parts in given.items()
        }
        named[""] = [part for parts in given.values() for part in parts if part.requires_grad]
        if self.trains and not self._is_data_parallel:
            weights = [x for x in self.model.parameters() if x.requires_grad and type(x) is nn.Parameter]
            named["weights"] = weights[:2] + weights[-2:]
        shared = digests.of_tensors(named)
        shared["modules"] = digests.of_bytes(" ".join(type(part).__name__ for part in self.model.modules()).encode())
        _, words, place, *_ = np.random.get_state()
        drawn = f"{shared.pop('')} {hash(random.getstate()[1])} {digests.of_bytes(np.asarray(words).tobytes())} {place}"
        hooked, wants = hooks.places(self.model), self._asks_for("output_hidden_states")
        return _Note(shared, drawn, generators.states(self._device), why_whole, hooked, wants)

    def _meet(self, why_whole: str) -> str:
        patience = float(context.setting("cp_wait"))
        notes = rendezvous.meet(self.group, self._purpose, self._note(why_whole), patience)
        self._notes, self._meetings = [_Note(*note) for note in notes or ()], rendezvous.count(self.group)
        tables = [note.shared for note in self._notes]
        different = sorted(name for name in set().union(*tables) if len({table.get(name) for table in tables}) > 1)
        if different and self._purpose is Purpose.TRAINING:
            raise context.refusal(RULE, self._unlike(different))
        if notes and not different:
            return next(filter(None, (note.why_whole for note in self._notes)), "")
        self._notes = []
        rendezvous.part_ways(self.group)
        context.warn(
            "the ranks that share a sequence did not all make one call with one batch. Until their next training step, "
            f"each runs whole sequences, which takes more memory. An evaluation waits for cp_wait = {patience:g} s."
        )
        return why_whole or _ALONE

    @property
    def _ranks(self) -> str:
        return "ranks " + " and ".join(map(str, dist.get_process_group_ranks(self.group)))

    def _unlike(self, different: list[str]) -> str:
        start, size = f"{self._ranks} share each sequence, but", self.group.size()
        if "modules" in different:
            return f"{start} have called models with different modules."
        if different == ["weights"]:
            return f"{start} hold different weights. Give them one seed, or use DDP."
        return (
            f"{start} were given different batches ({', '.join(different)}).\n"
            f"  Use DistributedSampler or accelerate's loaders, or choose and seed data by rank // {size}, "
            f"among world_size // {size} replicas."
        )

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """All that the model runs whole draws the same random numbers on each rank."""
        with ExitStack() as stack:
            if not self.why_whole:
                stack.enter_context(as_one())
                stack.enter_context(generators.alike([note.generators for note in self._notes], self._device))
            yield

    def finish(self, output: Any) -> None:
        """Prepares backward."""
        results = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
        if not results or not dist.is_initialized():
            return
        if self.was_split and (self.inputs_differ or not self._is_data_parallel):
            # With no wrapper, the ranks' copies of the other weights would drift apart by rounding.
            around = self.region.average_leaves(results, 0 if self.inputs_differ else self._start)
            earlier = [node.name() for node in around if node._sequence_nr() < self._start]
            if "CheckpointFunctionBackward" in earlier:
                cause = "have computed different inputs inside a reentrant checkpoint. Give it use_reentrant=False."
                raise context.refusal(RULE, f"{self._ranks} share each sequence, but {cause}")
        wrappers, started = self._wrappers, set()
        group, ranks, number = self.group, self._ranks, self._meetings if self.was_split else None

        def start_backward(_gradients: Any) -> None:  # it must not hold the call, which holds the batch
            if (task := torch._C._current_graph_task_id()) not in started:
                started.add(task)
                wrappers.start_backward([None] if number is None else _all_start(group, ranks, number, wrappers))

        for tensor in results:
            tensor.grad_fn.register_prehook(start_backward)


def _all_start(group: Any, ranks: str, call: int, wrappers: averaging.Wrappers) -> list[list[int] | None]:
    if torch.is_grad_enabled():
        cause = "a split call has no second derivatives. For create_graph=True, give the call use_cache=True."
        raise context.refusal(RULE, cause)
    notes = rendezvous.meet(group, Purpose.BACKWARD, [call, wrappers.reservations()], 0)
    if notes is None or any(note[0] != call for note in notes):
        raise context.refusal(RULE, f"{ranks} have split a call, but not all of them run backward through it.")
    return [note[1] for note in notes]


def whole_while_generating(original: Function) -> Function:
    @wraps(original)
    def generate(*args: Any, **kwargs: Any) -> Any:
        token = _generating.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _generating.reset(token)

    return generate
