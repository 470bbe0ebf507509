"""Takes the kernels for linear layers out of the dispatcher while ``generate`` gives them nothing to do.

Decoding makes hundreds of short calls for each token. They all go to torch's kernel, and to ask ours first costs 10%.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches.torch.kernels import dispatch

_LINEAR = ("mm", "addmm")
_CALLS = 1024  # declined in a row; more than a token takes


def step_aside(original: Function) -> Function:
    @wraps(original)
    def generate(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        declined, has_paused = 0, False

        def note_call(name: str, _args: tuple[Any, ...], is_taken: bool) -> None:
            nonlocal declined, has_paused
            if name in _LINEAR:
                declined = 0 if is_taken else declined + 1
                if declined == _CALLS:
                    declined, has_paused = 0, True
                    dispatch.pause(_LINEAR)

        dispatch.observers[note_call] = note_call
        try:
            return original(*args, **kwargs)
        finally:
            del dispatch.observers[note_call]
            if has_paused:
                dispatch.resume()

    return generate
