"""Decides whether the ranks of a context-parallel group split a model call, or each run it on whole sequences.

The results are the same either way. The ranks compare their calls in a rendezvous, since a script may make a call on
some ranks only, or give them different batches.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.parallel import digests, gradients, rendezvous, shelf
from autopatch.parallel import random as generators
from autopatch.parallel.rendezvous import Purpose
from autopatch.patches import context, cp_group, stock_torch, whole
from autopatch.patches.torch import averaging
from autopatch.patches.torch.cpu.generators import single_stream
from autopatch.patches.transformers.context_parallel import RULE, caches, ends, hooks
from autopatch.patches.transformers.context_parallel.tokens import tensors_in

if TYPE_CHECKING:
    from torch.autograd.graph import Node

_generating: ContextVar[bool] = ContextVar("autopatch_generating", default=False)
_reads: WeakKeyDictionary[nn.Module, threading.Event] = WeakKeyDictionary()
_MODES_DIFFER = "a torch function mode is active on only some ranks"
_RANKS_MISSING = "not all ranks came with this batch"


class _RankInfo(NamedTuple):
    """What a rank tells the rest of its group about its call, in the rendezvous."""

    shared: dict[str, str]  # digests of the batch, the modules and some weights, which must be equal on all ranks
    random_digest: str  # a digest of what may differ: Python's and NumPy's generators, and inputs that require grad
    generators: list[int]  # hashes of torch's generator states
    why_whole: str
    hooked: list[str]  # the names of the modules on which the script has a hook
    wants_hidden_states: bool
    has_function_mode: bool  # which keeps kernels from running, the ring among them
    reads_logits: bool
    unread: list[str]  # the names on the shelf of the hidden states whose logits the script still holds


class ModelCall:
    """One call of a model by the script. The language model may be that model, or lie inside it."""

    def __init__(self, model: Any, values: dict[str, Any]) -> None:
        self.model, self.values = model, values
        self.was_split = False
        self.inputs_differ = False  # whether the ranks gave their first split layer different values
        self._first_node = gradients.next_node()  # the sequence number of this call's first autograd node
        self._infos: list[_RankInfo] = []
        self._rendezvous_count = self._shelved = 0

    @cached_property
    def is_training_step(self) -> bool:
        """Whether backward is expected to follow: gradients are on, and the model is in training mode or has labels."""
        return torch.is_grad_enabled() and (self.model.training or self.values.get("labels") is not None)

    @cached_property
    def _purpose(self) -> Purpose:
        if not torch.is_grad_enabled():
            return Purpose.EVALUATION
        # Some scripts train a model as from_pretrained gives it, in evaluation mode.
        return Purpose.TRAINING if self.model.training else Purpose.EVALUATION_WITH_GRADIENTS

    @cached_property
    def why_whole(self) -> str:
        """The reason that each rank must run whole sequences, or "" to split. It may wait for the other ranks."""
        cp_group.world_size()  # raises unless --cp divides it
        if _generating.get():
            return "it was generating"
        reason = self._why_not_splittable()
        if reason and not self.is_training_step:
            return reason
        reason = self._rendezvous(reason)
        if reason and reason != _RANKS_MISSING and self.is_training_step:
            context.warn(f"--cp does not split a training step of {type(self.model).__name__}: {reason}.")
        return reason

    def _why_not_splittable(self) -> str:
        """Returns this rank's own reason not to split the call, or ""."""
        values, config = self.values, self.model.config
        if values.get("use_cache") or caches.is_given(values):
            return "it was given a cache, or use_cache=True"
        has_cache = values.get("use_cache") is None and getattr(config.get_text_config(), "use_cache", False)
        if has_cache and not self.is_training_step and values.get("labels") is None:
            return "it may start decoding, as it has neither labels nor use_cache=False"
        if self._asks_for("output_attentions"):
            return "its attention weights were asked for"
        if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            return "it ran under torch.func"
        return "" if self.is_training_step or dist.is_initialized() else "there is no process group yet"

    def _asks_for(self, name: str) -> bool:
        asked = self.values.get(name)
        return bool(getattr(self.model.config, name, False) if asked is None else asked)

    @cached_property
    def _device(self) -> torch.device:
        weight: Tensor = next(self.model.parameters())
        return weight.device

    @cached_property
    def group(self) -> dist.ProcessGroup:
        """The context-parallel group."""
        if not dist.is_initialized():  # the script was written for one device
            dist.init_process_group(dist.get_default_backend_for_device(self._device))
        group: dist.ProcessGroup = cp_group.group()
        return group

    @cached_property
    def _data_parallel(self) -> averaging.Wrappers:
        return averaging.Wrappers(self.group)

    @cached_property
    def region(self) -> gradients.Region:
        """The part of the autograd graph that runs on shards. Gradients that leave it are averaged over the group."""
        return gradients.Region(self.group, self._data_parallel.is_averaged_elsewhere)

    @cached_property
    def _is_data_parallel(self) -> bool:
        """Whether DDP, FSDP or ZeRO-3 manages the model's weights."""
        marks = ("_is_fsdp_managed_module", "ds_id")
        return self._data_parallel.has_ddp or any(mark in vars(part) for part in self.model.modules() for mark in marks)

    @cached_property
    def hooked(self) -> set[nn.Module]:
        """The modules on which the script has a hook, on any rank."""
        names = {name for info in self._infos for name in info.hooked}
        return (
            {part for name, part in self.model.named_modules() if names & {name, hooks.EVERYWHERE}} if names else set()
        )

    @property
    def wants_hidden_states(self) -> bool:
        return any(info.wants_hidden_states for info in self._infos)

    @cached_property
    def around_layers(self) -> list[nn.Module]:
        """The model's modules outside its layers."""
        return ends.around_layers(self.model)

    @cached_property
    def why_ends_are_whole(self) -> str:
        """The reason that the code around the layers must get plain tensors, or "".

        The script's own code may read a tensor on one rank alone, or keep it for later, when a gather would hang.
        """
        if self.hooked:
            return "the script has a hook on the model"
        if self.wants_hidden_states:
            return "its hidden states were asked for"
        foreign = ends.first_foreign(self.model, self.around_layers)
        return "" if foreign is None else f"{type(foreign).__name__} runs code of the script's own"

    @property
    def _logits_were_read(self) -> threading.Event:
        """Is set once the script has read the logits of any training step of this model, on this rank."""
        return _reads.setdefault(self.model, threading.Event())

    def keep_readable(self, hidden_states: whole.Whole) -> None:
        """Makes sure that any rank can read these alone after the call, which it does if it reads the logits.

        They stay sharded in a training step, until the script has read the logits of one. From then on they are
        gathered at once, which is faster, and costs little beside the logits themselves.
        """
        if not self.is_training_step or any(info.reads_logits for info in self._infos):
            hidden_states.resolved()
        elif hidden_states.is_pending and (memory := hidden_states.memory).fetch is None:
            self._shelved += 1
            name, on_read = f"{self._rendezvous_count}.{self._shelved}", self._logits_were_read.set
            memory.fetch = shelf.of(self.group).put(name, memory.shard, memory.split, memory.dim, on_read)

    @property
    def may_differ_by_chance(self) -> bool:
        """Whether the ranks may have drawn different random numbers, and so compute different inputs for a layer."""
        return len({info.random_digest for info in self._infos}) > 1

    def _own_info(self, why_whole: str) -> _RankInfo:
        has_ids = any(isinstance(self.values.get(name), Tensor) for name in ("input_ids", "labels"))
        given = {name: tensors for name, value in self.values.items() if (tensors := list(tensors_in(value)))}
        # An input that requires grad may have passed through dropout, so token ids are compared instead, if given.
        named: dict[str, list[Tensor]] = {
            name: [part for part in parts if not (has_ids and part.requires_grad)] for name, parts in given.items()
        }
        named[""] = [part for parts in given.values() for part in parts if part.requires_grad]
        if self.is_training_step and not self._is_data_parallel:
            weights: list[Tensor] = [x for x in self.model.parameters() if x.requires_grad and type(x) is nn.Parameter]
            named["weights"] = weights[:2] + weights[-2:]
        shared = digests.of_tensors(named)
        shared["modules"] = digests.of_bytes(" ".join(type(part).__name__ for part in self.model.modules()).encode())
        _, numpy_keys, numpy_position, *_ = np.random.get_state()
        numpy_digest = digests.of_bytes(np.asarray(numpy_keys).tobytes())
        random_digest = f"{shared.pop('')} {hash(random.getstate()[1])} {numpy_digest} {numpy_position}"
        hooked, wants = hooks.hooked_modules(self.model), self._asks_for("output_hidden_states")
        states, logits = generators.states(self._device), (self._logits_were_read.is_set(), shelf.wanted(self.group))
        has_mode = bool(stock_torch.why_function_mode())
        return _RankInfo(shared, random_digest, states, why_whole, hooked, wants, has_mode, *logits)

    def _rendezvous(self, why_whole: str) -> str:
        """Compares this call with the other ranks'. Returns the reason not to split it, or ""."""
        timeout = float(context.setting("cp_wait"))
        infos = rendezvous.wait_for_group(self.group, self._purpose, self._own_info(why_whole), timeout)
        self._infos, self._rendezvous_count = [_RankInfo(*info) for info in infos or ()], rendezvous.count(self.group)
        if infos:
            shelf.keep_only(self.group, [name for info in self._infos for name in info.unread])
        all_digests = [info.shared for info in self._infos]
        different = sorted(
            name for name in set().union(*all_digests) if len({of_rank.get(name) for of_rank in all_digests}) > 1
        )
        if different and self._purpose is Purpose.TRAINING:
            raise context.refusal(RULE, self._mismatch_message(different))
        if infos and not different:
            modes_differ = len({info.has_function_mode for info in self._infos}) > 1
            return next(filter(None, (info.why_whole for info in self._infos)), _MODES_DIFFER if modes_differ else "")
        self._infos = []
        rendezvous.stop_waiting(self.group)
        context.warn(
            "the ranks that share a sequence did not all make one call with one batch. Until their next training step, "
            f"each runs whole sequences, which takes more memory. An evaluation waits for cp_wait = {timeout:g} s."
        )
        return why_whole or _RANKS_MISSING

    @property
    def _rank_names(self) -> str:
        return "ranks " + " and ".join(map(str, dist.get_process_group_ranks(self.group)))

    def _mismatch_message(self, different: list[str]) -> str:
        """Returns the error message for ranks whose digests differ under these names."""
        start, size = f"{self._rank_names} share each sequence, but", self.group.size()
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
    def same_random_numbers(self) -> Iterator[None]:
        """Makes torch draw the same random numbers on all ranks, in the unsharded parts of a split call."""
        with ExitStack() as stack:
            if not self.why_whole:
                stack.enter_context(single_stream())
                stack.enter_context(
                    generators.same_on_all_ranks([info.generators for info in self._infos], self._device)
                )
            yield

    def finish(self, output: Any) -> None:
        """Registers the backward hooks that average gradients over the group, and check that all ranks run backward."""
        results = [tensor for tensor in tensors_in(output) if tensor.grad_fn is not None]
        if not results or not dist.is_initialized():
            return
        if self.was_split and (self.inputs_differ or not self._is_data_parallel):
            # Without DDP or FSDP, the ranks' copies of the weights outside the layers would drift apart by rounding.
            around = self.region.average_leaves(results, 0 if self.inputs_differ else self._first_node)
            earlier = [node.name() for node in around if node._sequence_nr() < self._first_node]
            if "CheckpointFunctionBackward" in earlier:
                cause = "have computed different inputs inside a reentrant checkpoint. Give it use_reentrant=False."
                raise context.refusal(RULE, f"{self._rank_names} share each sequence, but {cause}")
        data_parallel, started = self._data_parallel, set()
        group, ranks, call_number = self.group, self._rank_names, self._rendezvous_count if self.was_split else None

        def start_backward(_gradients: Any) -> None:  # must not hold self, which would keep the batch alive
            if (task := torch._C._current_graph_task_id()) not in started:
                started.add(task)
                data_parallel.start_backward(
                    [None] if call_number is None else _backward_rendezvous(group, ranks, call_number, data_parallel)
                )

        for tensor in results:
            cast("Node", tensor.grad_fn).register_prehook(start_backward)


def _backward_rendezvous(
    group: dist.ProcessGroup, ranks: str, call_number: int, data_parallel: averaging.Wrappers
) -> list[list[int] | None]:
    """Waits until all ranks start backward through the same call.

    Returns, for each rank, the indices of the parameters whose gradients must not be left to DDP, or None for all.
    """
    if torch.is_grad_enabled():
        cause = "a split call has no second derivatives. For create_graph=True, give the call use_cache=True."
        raise context.refusal(RULE, cause)
    infos = rendezvous.wait_for_group(group, Purpose.BACKWARD, [call_number, data_parallel.hooked_parameters()], 0)
    if infos is None or any(info[0] != call_number for info in infos):
        raise context.refusal(RULE, f"{ranks} have split a call, but not all of them run backward through it.")
    return [info[1] for info in infos]


def whole_while_generating(original: Function) -> Function:
    """Wraps ``generate``, so that no model call inside it is split."""

    @wraps(original)
    def generate(*args: Any, **kwargs: Any) -> Any:
        token = _generating.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _generating.reset(token)

    return generate
