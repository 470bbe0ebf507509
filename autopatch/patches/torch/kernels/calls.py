"""Tells whose call of a ``torch.nn.functional`` function this is, since transformers and Megatron have own packs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.patches.fusing import layers

# The modules of the models that another pack serves.
_OTHER_MODELS = ("transformers.models.", "transformers_modules.", "megatron.")
_OTHER_PACKS = ("autopatch.patches.transformers.kernels.", "autopatch.patches.transformers.context_parallel.")
_NOT_THE_SCRIPT = ("autopatch.", "transformers.", *_OTHER_MODELS)
_ONLY_PASSING_ON = ("torch.", "autopatch.engine.", "autopatch.runtime.", "autopatch.patches.torch.kernels.calls")


def _frames(frame: FrameType | None) -> Iterator[tuple[FrameType, str]]:
    """Yields this frame and those of its callers, each with the name of its module."""
    while frame is not None:
        yield frame, str(frame.f_globals.get("__name__"))
        frame = frame.f_back


def is_other_packs_class(cls: type) -> bool:
    return cls.__module__.startswith(("torch.", *_NOT_THE_SCRIPT))


def is_from_script() -> bool:
    """Says whether the patch that calls this was called by a plain model, and not by a library or by a kernel.

    It looks no further than the nearest caller outside torch, so a checkpoint's recomputation gets the same answer.
    """
    if outcomes.is_trial():
        return False
    for frame, module in _frames(sys._getframe(2)):
        if frame.f_code.co_name == "__torch_function__":  # the patch has seen this call already
            return False
        if module == "torch.utils.checkpoint" or not module.startswith(_ONLY_PASSING_ON):
            return not module.startswith(_NOT_THE_SCRIPT)
    return True


def is_inside_other_model() -> bool:
    """Says whether a model of transformers or Megatron is running, at any depth of the stack."""
    return any(module.startswith(_OTHER_MODELS + _OTHER_PACKS) for _, module in _frames(sys._getframe(2)))


def layer_name(default: str) -> str:
    """Returns the class name of the innermost layer that is running, for the report."""
    for frame, module in _frames(sys._getframe(1)):
        if frame.f_code.co_name == "_call_impl" and module == "torch.nn.modules.module":
            return type(frame.f_locals["self"]).__name__
    return default


def for_the_script(original: Function, kernel: Function, rule: str) -> Function:
    """Returns a function that tries ``kernel`` on the script's calls, as ``layers.guarded`` does, and on no others."""
    name = original.__name__
    guarded = layers.guarded(original, kernel, rule, partial(layer_name, name))

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            outcomes.count_layer(rule, name, layers.COMPILED)
            return original(*args, **kwargs)
        return (guarded if is_from_script() else original)(*args, **kwargs)

    return call
