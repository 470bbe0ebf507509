"""Wraps an MLP's ``forward``, to recompute it in backward: in tiles of tokens, if a dry run shows that to be safe."""

from __future__ import annotations

import math
import random
from collections.abc import Hashable
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels.memory import replay
from autopatch.kernels.memory.state import Snapshot
from autopatch.parallel.dependence import NotPerToken, Tracker, premises, shadows, traces
from autopatch.parallel.dependence.dry_runs import without_side_effects
from autopatch.parallel.random import states
from autopatch.patches.fusing import layers
from autopatch.patches.memory import compiled, replays
from autopatch.patches.memory.library import Library, tell
from autopatch.patches.memory.replays import Call
from autopatch.patches.memory.structure import Structure

FEWEST_TOKENS = 512  # in a tile, below which matrix products slow down
_MOST_TILES = 8  # with these, the MLP needs less memory than attention
_LIBRARIES = ("transformers", "kernels", "peft", "bitsandbytes", "torchao", "megatron")
_is_inside: ContextVar[bool] = ContextVar("inside an MLP", default=False)
_Code = dict[CodeType, dict[str, Any]]  # the functions that a dry run has met, with their globals


class _Verdict(NamedTuple):
    key: Hashable
    reason: str  # why the MLP cannot run in tiles, or ""
    code: _Code
    premises: tuple[list[Any], list[Any]]  # what was true of its modules and of that code


_verdicts: WeakKeyDictionary[nn.Module, _Verdict] = WeakKeyDictionary()


def wrap(library: Library, original: Function) -> Function:
    def outermost(mlp: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        token = _is_inside.set(True)  # an expert may be of a class that is wrapped too
        try:
            return original(mlp, *args, **kwargs)
        finally:
            _is_inside.reset(token)

    def forward(mlp: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return compiled.run_mlp(library, original, mlp, args, kwargs)
        if _is_inside.get() or outcomes.is_trial():
            return original(mlp, *args, **kwargs)
        call, level = Call(outermost, mlp, args, kwargs), library.choice.level
        # A reentrant checkpoint runs forward without gradients, and gains as much from tiles.
        if not (torch.is_grad_enabled() or mlp.training) or replays.why_not_now(x := call.hidden_states()):
            return call.run()
        tiles = _number_of_tiles(x, mlp)
        # Inside another checkpoint, only tiles would save anything.
        needs_tiles = not torch.is_grad_enabled() or replays.is_in_checkpoint()
        if needs_tiles and tiles == 1:
            return call.run()
        structure = Structure(mlp)
        if reason := replays.why_not_twice(library, call, structure):
            tell(library.rule, type(mlp).__name__, level, reason, torch.is_grad_enabled())
            return call.run()
        if tiles > 1 and (reason := _why_no_tiles(library, call, structure)):
            tell(library.rule, type(mlp).__name__, level, f"it does not run in tiles, as {reason}", is_asked_for=False)
            tiles = 1
        else:
            outcomes.count_layer(library.rule, type(mlp).__name__)
        if needs_tiles and tiles == 1:
            return call.run()
        if torch.is_grad_enabled():
            return replays.run(library, call, structure, tiles)
        pieces = [tile.contiguous() for tile in replay.split(x, tiles, library.token_dim)]
        return replay.join([call.with_hidden_states(tile).run() for tile in pieces], library.token_dim)

    return layers.looking_like(original, forward, library.rule)


def _number_of_tiles(x: Tensor, mlp: nn.Module) -> int:
    """Each tile makes a whole gradient of each weight, so its activations should be no smaller than that."""
    if x.dim() < 2 or not x.numel():
        return 1
    shapes = [getattr(weight, "ds_shape", weight.shape) for weight in mlp.parameters()]
    # A token's activations are about 4 times as wide as a matrix has outputs, and it visits about 8 stacked experts.
    sizes = [math.prod(shape) // (x.size(-1) * (4 if len(shape) < 3 else 32)) for shape in shapes]
    return max(1, min(_MOST_TILES, x.numel() // x.size(-1) // max([FEWEST_TOKENS, *sizes])))


def _why_no_tiles(library: Library, call: Call, structure: Structure) -> str:
    x = call.hidden_states()
    if x.dim() != 3 or replays.tensors_in(call.others()):
        return "it takes more than the hidden states of sequences"
    if (is_per_token := library.is_per_token(call.module)) is not None:
        return "" if is_per_token else "it may mix tokens, or draw random numbers"
    if structure.fetches_weights():
        return "each tile would gather its weights again"
    if structure.hooks or structure.has_backward_hooks():
        return "a hook would see one tile at a time"
    key = structure.key(), structure.switches(), x.device, x.dtype
    now, last = premises.of_modules(structure.modules, _LIBRARIES), _verdicts.get(call.module)
    # A refusal is always safe to reuse, and state that changes at every step would otherwise cost a dry run each time.
    if last and last.key == key and (last.reason or last.premises == (now, premises.of_code(last.code, _LIBRARIES))):
        return last.reason
    code: _Code = {}
    reason = dry_runs(library, call, structure, code)
    _verdicts[call.module] = _Verdict(key, reason, code, (now, premises.of_code(code, _LIBRARIES)))
    return reason


def dry_runs(library: Library, call: Call, structure: Structure, code: _Code) -> str:
    """Runs the MLP on two short sequences under a tracker, and says why tiles would change its result, or ""."""
    x, dim = call.hidden_states(), library.token_dim
    sizes = {size for weight in call.module.parameters() for size in weight.shape if size}
    lengths = sorted(shadows.LENGTHS, key=lambda length: any(size % length == 0 for size in sizes))
    runs = []
    for length in lengths[:2]:
        tracker = Tracker(shadows.Shadows(length), _LIBRARIES)
        shape = [length if axis == dim else min(size, 2) for axis, size in enumerate(x.shape[:2])]
        noise = torch.randn(*shape, x.size(2), generator=torch.Generator().manual_seed(0), device="cpu").to(x)
        state = Snapshot(structure.containers(), [*structure.generators(), *library.state()])
        try:
            with without_side_effects(x.device), state:
                attributes, before = traces.Attributes(call.module), _random_state(x.device, structure)
                with tracker.tracking():
                    output = call.with_hidden_states(tracker.mark(noise, dim)).run()
                if _random_state(x.device, structure) != before:
                    return "it draws random numbers, which tiles would change"
                if attributes.restore(tracker.is_state):
                    return "it keeps statistics of its tokens, or other state"
                first, *others = output if type(output) is tuple else [output]
                if not isinstance(first, Tensor) or first.shape[:2] != noise.shape[:2]:
                    return "its output is not one row for each token"
                tracker.require(first, dim)
                for other in replays.tensors_in(others):
                    tracker.require(other, None)
        except NotPerToken:
            return "it may mix tokens, or change its input or its state"
        except Exception as error:
            return f"a dry run raised {type(error).__name__}"
        runs.append(tracker)
        code.update(tracker.code)
    one, two = (run.numbers for run in runs)
    uses_length = any(one[site] != two[site] for site in one.keys() & two.keys())
    return "it uses positions, or the number of tokens" if uses_length or runs[0].counts_in_results() else ""


def _random_state(device: torch.device, structure: Structure) -> Any:
    return states(device), random.getstate(), [part.read().tolist() for part in structure.generators()]
