"""Runs one call of a module in a checkpoint, so that backward computes it again and nothing else happens twice."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from autopatch.base.types import Function
from autopatch.kernels import checksums
from autopatch.kernels.loss import saving
from autopatch.kernels.memory import replay
from autopatch.kernels.memory.seals import Seal
from autopatch.kernels.memory.state import Snapshot, is_copied
from autopatch.kernels.memory.values import require_unchanged
from autopatch.patches import context
from autopatch.patches.fusing import layers
from autopatch.patches.memory.library import Library
from autopatch.patches.memory.structure import Structure

_CHECKED_CALLS = 2  # of each module
_CHECKED_CHANNELS = 16
made: ContextVar[list[replay.Checkpoint] | None] = ContextVar("checkpoints", default=None)  # by the running layer
_overwrites: dict[Hashable, bool] = {}  # for each kind of module, whether it changes its input in place
_checked: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
_CHECKPOINTS = ("torch.utils.checkpoint", "deepspeed.runtime.activation_checkpointing.checkpointing")
_compiler_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


class Call(NamedTuple):
    """One call of a module's own ``forward``."""

    forward: Function
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def hidden_states(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("hidden_states")

    def with_hidden_states(self, x: Tensor | None) -> Call:
        if self.args:
            return self._replace(args=(x, *self.args[1:]))
        return self._replace(kwargs={**self.kwargs, "hidden_states": x})

    def others(self) -> list[Any]:
        """Returns the arguments other than the hidden states."""
        return [*self.args[1:], *(value for name, value in self.kwargs.items() if self.args or name != "hidden_states")]

    def edited(self, edit: Function) -> Call:
        kwargs = {name: edit(value) for name, value in self.kwargs.items()}
        return self._replace(args=tuple(map(edit, self.args)), kwargs=kwargs)

    def run(self) -> Any:
        return self.forward(self.module, *self.args, **self.kwargs)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def why_not_now(x: Any) -> str:
    """Says why nothing may be done to a module with this input, whatever the level, or returns ""."""
    if type(x) is not Tensor or x.is_nested or x.is_meta:
        return "its input is not a plain tensor"
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    has_hooks_on = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    if is_transformed or torch._C._get_tracing_state() or not has_hooks_on:
        return "it ran under torch.jit.trace or torch.func"
    if _compiler_callback() is not None:  # it has given up on the caller, and would now trace this package
        return layers.COMPILED
    return ""


def is_in_checkpoint() -> bool:
    """Says whether a checkpoint is running or recomputing this code, and so keeps nothing of it."""
    if not saving.has_hooks():
        return bool(torch._C._current_graph_task_id() != -1)  # a reentrant one
    if (hook := saving.pack_hook()) is not None:
        return getattr(hook, "__module__", "") in _CHECKPOINTS
    return True  # before torch 2.8, one cannot learn whose hooks they are


def why_not_twice(library: Library, call: Call, structure: Structure) -> str:
    return structure.why_not_twice() or library.why_not_twice(call.module, call.others())


def run(library: Library, call: Call, structure: Structure, tiles: int = 1) -> Any:
    """Returns the call's result, and saves only its hidden states for backward."""
    x, dim, key = call.hidden_states(), library.token_dim, (structure.key(), structure.switches())
    first = [call.with_hidden_states(None)]
    later = first[0].edited(library.copy_of)
    state = Snapshot(structure.containers(), [*structure.generators(), *library.state()])
    checkpoint = replay.Checkpoint(x, state, may_overwrite=tiles == 1 and _overwrites.get(key, True))
    # The snapshot has no copy of these, so a recomputation needs them as they are now.
    read = [*call.module.parameters(), *(buffer for buffer in call.module.buffers() if not is_copied(buffer))]
    read += tensors_in(later.others())
    versions = [(t, t._version) for t in read if type(t) in (Tensor, nn.Parameter) and not t.is_inference()]
    expected: list[list[Tensor]] | None = [] if _is_checked(structure) else None
    is_sharded = structure.fetches_weights()
    stops_early = expected is None and not is_sharded and library.may_stop_early(call.module)
    seals: list[tuple[Seal, Tensor]] = []

    def forward(tile: Tensor, index: int, is_recomputation: bool) -> Any:
        for tensor, version in versions if is_recomputation else ():
            require_unchanged(tensor, version)
        for seal, weight in seals if index == 0 else ():
            seal.confirm(weight)
        given = later.edited(library.copy_of) if is_recomputation else first[0]
        output = given.with_hidden_states(tile.contiguous() if tiles > 1 else tile).run()
        if expected is not None and is_recomputation:
            _compare(library.rule, later.module, _outputs(output), expected[index])
        elif expected is not None:
            expected.append(_outputs(output))
        return output if stops_early else replay.to_the_end(output)

    # A sharded weight is emptied after its module's forward, which torch's comparison of shapes takes for a fault.
    outputs = checkpoint.run(forward, x, tiles, dim, determinism_check="none" if is_sharded else "default")
    if not is_sharded:  # after forward, in which Megatron may still gather the weights
        weights = (weight for weight in call.module.parameters() if type(weight) is nn.Parameter)
        seals.extend((Seal(weight), weight) for weight in weights if checksums.can_sum(weight))
    first.clear()  # by now a cache among the arguments holds this graph, which holds the function above
    if checkpoint.overwrites and not checkpoint.has_copy:
        cause = f"{type(call.module).__name__} has begun to change its input in place. Run with --set recompute=cheap."
        raise context.refusal(library.rule, cause)
    _overwrites[key] = checkpoint.overwrites
    if (checkpoints := made.get()) is not None:
        checkpoints.append(checkpoint)
    return replay.join(outputs, dim)


def _is_checked(structure: Structure) -> bool:
    """Says whether this call's recomputation is compared with its forward. All ranks get the same answer.

    The script's own code may have state that no snapshot finds, so it is compared even without ``--check``.
    """
    if not (context.is_checking() or structure.has_foreign_code()) or is_in_checkpoint():
        return False
    _checked[structure.root] = _checked.get(structure.root, 0) + 1
    return _checked[structure.root] <= _CHECKED_CALLS


def _outputs(output: Any) -> list[Tensor]:
    """Returns copies of a call's outputs or, without ``--check``, of the first few channels of each."""
    channels = slice(None if context.is_checking() else _CHECKED_CHANNELS)
    return [(part[..., channels] if part.dim() else part).detach().clone() for part in tensors_in(output)]


def _compare(rule: str, module: nn.Module, found: list[Tensor], expected: list[Tensor]) -> None:
    def in_forward(module: nn.Module, outputs: list[Tensor]) -> list[Tensor]:
        return outputs

    with torch.no_grad():
        context.passes_check(rule, lambda *_: found, in_forward, (module, expected), {}, can_fall_back=False)
        if len(found) != len(expected) or not all(map(_is_close, found, expected)):
            cause = "gave another result when backward ran it again. Run with --set recompute=cheap."
            raise context.refusal(rule, f"{type(module).__name__} {cause}")


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Allows for rounding, as an accelerator may add in another order each time."""
    if found.shape != expected.shape:
        return False
    tolerance = 2e-2 if expected.itemsize < 4 or torch.is_autocast_enabled(expected.device.type) else 1e-4
    one, other = (part.float().nan_to_num(1, 2, 3) for part in (found, expected))
    return bool((one - other).norm() <= tolerance * other.norm())
