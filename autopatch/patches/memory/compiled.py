"""Marks layers and MLPs for recomputation in code that ``torch.compile`` traces, which plans the rest itself."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from autopatch.base import outcomes
from autopatch.base.compiling import at_trace_time
from autopatch.base.types import Function
from autopatch.patches.fusing.layers import COMPILED
from autopatch.patches.memory.levels import Level
from autopatch.patches.memory.library import Library, tell
from autopatch.patches.memory.structure import Structure


def run_layer(library: Library, forward: Function, layer: nn.Module, args: Any, kwargs: Any) -> Any:
    level, name = int(library.choice.level), type(layer).__name__
    if library.choice.offload:
        tell(library.rule, name, 0, COMPILED)
    if level < Level.layer:
        outcomes.count_layer(library.rule, name, COMPILED)
    elif any(library.is_cache(value) for value in (*args, *kwargs.values())):
        tell(library.rule, name, level, f"{COMPILED} with a KV cache. Call the model with use_cache=False")
    else:
        return _run(library, forward, layer, args, kwargs)
    return forward(layer, *args, **kwargs)


def run_mlp(library: Library, forward: Function, mlp: nn.Module, args: Any, kwargs: Any) -> Any:
    return _run(library, forward, mlp, args, kwargs) if torch.is_grad_enabled() else forward(mlp, *args, **kwargs)


def _run(library: Library, forward: Function, module: nn.Module, args: Any, kwargs: Any) -> Any:
    name = type(module).__name__
    if not (library.can_compile and _is_stateless(module)):
        tell(library.rule, name, int(library.choice.level), f"{COMPILED}, and it may have hooks or state")
        return forward(module, *args, **kwargs)
    # transformers' decorators set and reset variables. The compiler refuses that in a checkpoint, unless it is told to
    # leave such effects out of the recomputation.
    once = getattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    if once is None:
        tell(library.rule, name, int(library.choice.level), f"{COMPILED}, which needs a later torch")
        return forward(module, *args, **kwargs)
    outcomes.count_layer(library.rule, name)
    return torch.utils.checkpoint.checkpoint(lambda: once(forward, module, *args, **kwargs), use_reentrant=False)


@at_trace_time
def _is_stateless(module: nn.Module) -> bool:
    """After a graph break the checkpoint runs as plain Python, with no snapshot to undo what it does twice."""
    structure = Structure(module)
    return not (structure.hooks or structure.has_foreign_code() or next(module.buffers(), None) is not None)
