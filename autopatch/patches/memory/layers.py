"""Wraps a transformer layer's ``forward``, and afterwards lets go of what backward can rebuild or fetch."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels.loss import saving
from autopatch.kernels.memory import graph, offload, recipes
from autopatch.kernels.memory.graph import Slot
from autopatch.kernels.memory.replay import Checkpoint
from autopatch.kernels.memory.values import Kept, Value
from autopatch.patches import context
from autopatch.patches.fusing import layers
from autopatch.patches.memory import compiled, replays
from autopatch.patches.memory.levels import Level
from autopatch.patches.memory.library import Library, tell
from autopatch.patches.memory.replays import Call
from autopatch.patches.memory.structure import Structure

FEWEST_BY_DEFAULT = 2**18  # elements of the hidden states, below which the time would show and the memory would not
_is_exact: dict[Hashable, dict[str, bool]] = {}  # for each kind of layer, the verdict on each recipe's formula


def wrap(library: Library, original: Function) -> Function:
    level, is_asked_for = library.choice.level, library.choice.is_asked_for or library.choice.offload

    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return original(layer, *args, **kwargs)
        if torch.compiler.is_compiling():
            return compiled.run_layer(library, original, layer, args, kwargs)
        x = args[0] if args else kwargs.get("hidden_states")
        if not is_asked_for and type(x) is Tensor and x.numel() < FEWEST_BY_DEFAULT:
            outcomes.count_layer(library.rule, type(layer).__name__, "its input was too small to gain from it")
        elif reason := replays.why_not_now(x):
            tell(library.rule, type(layer).__name__, level, reason, is_asked_for)
        else:
            return _run(library, Call(original, layer, args, kwargs))
        return original(layer, *args, **kwargs)

    return layers.looking_like(original, forward, library.rule)


def _run(library: Library, call: Call) -> Any:
    choice, name, has_hooks = library.choice, type(call.module).__name__, saving.has_hooks()
    if outcomes.is_trial():
        return call.run()
    if replays.is_in_checkpoint():
        outcomes.count_layer(library.rule, name, "a checkpoint around it recomputes it already")
        return call.run()

    structure, start, why_not_whole = Structure(call.module), graph.position(), ""
    if choice.level == Level.layer:
        call = call.edited(library.argument)
        why_not_whole = replays.why_not_twice(library, call, structure)
    is_whole = choice.level == Level.layer and not why_not_whole
    why_not_released = "the script's own saved-tensor hooks have what it saves" if has_hooks else ""
    if not graph.IS_READABLE:
        why_not_released = "that needs torch 2.8 or later"
    checkpoints: list[Checkpoint] = []
    token, had_cache = replays.made.set(checkpoints), torch.is_autocast_cache_enabled()
    # Autocast's cache would hold its copies of the weights to the end of forward.
    torch.set_autocast_cache_enabled(had_cache and not is_whole and bool(why_not_released or not choice.level))
    try:
        output = replays.run(library, call, structure) if is_whole else call.run()
    finally:
        replays.made.reset(token)
        torch.set_autocast_cache_enabled(had_cache)

    if not why_not_released and (choice.offload or not is_whole):
        roots = [*replays.tensors_in(output), *(checkpoint.handle for checkpoint in checkpoints)]
        why_not_released = _release(library, call, structure, graph.since(start, filter(graph.is_plain, roots)))
    if why_not_whole:
        tell(library.rule, name, choice.level, why_not_whole)
    elif choice.level == Level.mlp and not checkpoints:
        tell(library.rule, name, choice.level, "no MLP module of it was recomputed")
    elif why_not_released and (choice.offload or not is_whole):
        is_asked_for = choice.is_asked_for or choice.offload
        tell(library.rule, name, 0 if choice.offload else choice.level, why_not_released, is_asked_for)
    else:
        outcomes.count_layer(library.rule, name)
    return output


def _release(library: Library, call: Call, structure: Structure, saved: graph.Graph) -> str:
    """Replaces the layer's saved tensors by recipes where there are any, and with ``offload`` moves the others.

    Returns the reason if it has done nothing.
    """
    choice = library.choice
    slots: dict[int, tuple[Slot, Value]] = {}
    if choice.level:
        facts = library.facts(call.module)._replace(eps=structure.eps())
        try:
            found = [(slot, value) for slot, value in recipes.find(saved, facts) if value is not None]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # it reads torch's private attributes, and has changed nothing yet
            return f"reading its graph raised {type(error).__name__}"
        # The script's own code may do one thing now and another later, so for it no verdict is reused.
        key = structure.key(), facts.eps, facts.gate_offset
        verdicts = {} if structure.has_foreign_code() else _is_exact.setdefault(key, {})
        slots = {id(slot): (slot, value) for slot, value in _confirmed(found, verdicts)}
    if choice.offload:
        staying = _storages([*call.module.buffers(), *replays.tensors_in(call.others())])
        for slot in (slot for each in saved.values() for slot in each.values() if id(slot) not in slots):
            if offload.can_move(slot.tensor) and not _storages([slot.tensor]) & staying:
                slots[id(slot)] = slot, Kept(slot.tensor)
        kept = (part for _, value in slots.values() for part in value.kept())
        offload.move(part for part in kept if offload.can_move(part.tensor) and not _storages([part.tensor]) & staying)
    if slots and not _passes_check(library.rule, call.module, list(slots.values())):
        return "it failed --check"
    for slot, value in slots.values():
        slot.replace_by(value)
    return ""


def _confirmed(found: list[tuple[Slot, Value]], verdicts: dict[str, bool]) -> list[tuple[Slot, Value]]:
    """Returns the recipes whose formula has given the very tensors that forward made, at its first use."""
    named = [(f"{value.formula} {slot.tensor.dtype} {slot.tensor.device}", slot, value) for slot, value in found]
    results = [(name, recipes.is_exact(value, slot.tensor)) for name, slot, value in named if name not in verdicts]
    undecided = {name for name, result in results if result is None}
    for name, result in results:
        if name not in undecided:
            verdicts[name] = verdicts.get(name, True) and bool(result)
    return [(slot, value) for name, slot, value in named if verdicts.get(name)]


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if graph.is_plain(tensor)}


def _passes_check(rule: str, layer: nn.Module, slots: list[tuple[Slot, Value]]) -> bool:
    """Under ``--check``, compares what backward would get with what forward has saved."""
    if not context.is_checking():
        return True

    def in_forward(layer: nn.Module, saved: dict[int, Tensor]) -> dict[int, Tensor]:
        return saved

    def in_backward(*_arguments: Any) -> dict[int, Tensor]:
        return {index: value.peek() for index, (_, value) in enumerate(slots)}

    with torch.no_grad():
        saved = {index: slot.tensor.detach() for index, (slot, _) in enumerate(slots)}
        return context.passes_check(rule, in_backward, in_forward, (layer, saved), {})


def offloading_inputs(original: Function) -> Function:
    """Wraps a checkpoint function, to move the inputs that it saves to the host."""

    @wraps(original)
    def checkpoint(*args: Any, **kwargs: Any) -> Any:
        is_idle = torch.compiler.is_compiling() or not torch.is_grad_enabled()
        if is_idle or saving.has_hooks() or torch._C._current_graph_task_id() != -1:
            return original(*args, **kwargs)
        values: list[Kept] = []

        def pack(tensor: Tensor) -> Kept:
            values.append(Kept(tensor))
            return values[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, Kept.get):
            output = original(*args, **kwargs)
        # Masks and rotary tables are shared by all layers, and stay in memory anyway.
        first = _storages(replays.tensors_in(args)[:1])
        offload.move(value for value in values if _storages([value.tensor]) & first and offload.can_move(value.tensor))
        values.clear()
        return output

    return checkpoint
