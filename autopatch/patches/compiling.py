"""Lets ``torch.compile`` compile what runs on a shard, and nothing of the code that cuts, joins and communicates.

``torch.compile`` works by a callback that sees each Python frame. Code that steps ``outside_graphs`` takes that
callback away and remembers it, and ``resumed`` puts it back around a layer's own ``forward``. So a layer is compiled
with the script's options, whether the script has compiled the layer, the model or a function that calls the model.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from autopatch.base.types import Function
from autopatch.kernels.deferred import Deferred

_WRAPPERS = ("autopatch", "torch", "accelerate", "peft", "transformers", "contextlib")
_frames: Any = torch._C._dynamo.eval_frame


class _State(NamedTuple):
    callback: Any = None  # that of the innermost torch.compile around the running code
    was_on: bool = False  # whether it was compiling the code that last stepped outside


_state: ContextVar[_State] = ContextVar("autopatch_compiler", default=_State())  # noqa: B039


def _step_outside(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    callback = _frames.set_eval_frame(None)
    token = _state.set(_State(_state.get().callback) if callback is None else _State(callback, True))
    try:
        return function(*args, **kwargs)
    finally:
        stays_outside = not _state.get().was_on
        _state.reset(token)
        _frames.set_eval_frame(None if stays_outside else callback)


def _step_inside(callback: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    before = _frames.set_eval_frame(callback)
    try:
        return function(*args, **kwargs)
    finally:
        _frames.set_eval_frame(before)


def prepare() -> None:
    """Tells the compiler to leave the two steps alone. It imports the compiler, so it waits until a model is built."""
    from torch._dynamo.decorators import skip

    for step in (_step_outside, _step_inside):
        vars(skip(step))["_torchdynamo_disable_msg"] = "--cp communicates between graphs, so use fullgraph=False"


def outside_graphs(function: Function) -> Function:
    """Returns ``function`` as a graph break: it runs uncompiled, and so does all that it calls, unless ``resumed``."""
    return partial(_step_outside, function)


def is_wanted() -> bool:
    """Says whether the running code has stepped out of a ``torch.compile``."""
    return _state.get().callback is not None


def resumed(function: Function) -> Function:
    """Returns ``function`` compiled, if the running code has stepped out of a ``torch.compile``."""
    return partial(_step_inside, _state.get().callback, function) if is_wanted() else function


def leave_wrappers_uncompiled() -> None:
    """Ends compilation here, if only libraries' wrappers lie between the running code and its ``torch.compile``.

    DDP and accelerate copy or cast a model's outputs, and a graph that did so would compute the deferred logits.
    """
    frame = sys._getframe().f_back if _state.get().was_on else None
    while frame is not None and (module := frame.f_globals.get("__name__", "")).partition(".")[0] in _WRAPPERS:
        if module == "torch._dynamo.eval_frame":
            _state.set(_State())
            return
        frame = frame.f_back


def as_now(function: Function) -> Function:
    """Returns a function that, whenever it runs, is compiled just as the code that has stepped outside would have it.

    A checkpoint needs that: its recomputation must save the same tensors, and so run the same graphs.
    """
    state = _state.get()
    if state.callback is not None and hasattr(_frames, "_set_lru_cache"):
        _frames._set_lru_cache(False)  # or a graph for dynamic shapes, compiled since, would come before the first

    def run(*args: Any, **kwargs: Any) -> Any:
        token = _state.set(state)
        try:
            return (resumed(function) if state.was_on else function)(*args, **kwargs)
        finally:
            _state.reset(token)

    return run


class _Opaque(Tensor):
    """Stands for a deferred tensor. The compiler cannot look into it, and runs any operator on it between graphs."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    deferred: Tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(_Opaque, revealed, (args, kwargs or {}))
        return operator(*args, **kwargs)


def opaque(tensor: Tensor) -> Tensor:
    """Hides a deferred mask from the compiler, which would compute it, even if a graph only passes it on."""
    if not (is_wanted() and isinstance(tensor, Deferred) and tensor.is_pending) or tensor.requires_grad:
        return tensor
    hidden = Tensor._make_wrapper_subclass(_Opaque, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    hidden.deferred = tensor
    return hidden


def revealed(value: Any) -> Any:
    """Undoes ``opaque``. Any other value passes through."""
    return value.deferred if isinstance(value, _Opaque) else value
