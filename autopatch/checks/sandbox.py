"""Lets a call run on copies, so that the script's tensors, layers, caches and random state stay unchanged."""

from __future__ import annotations

import copy
import enum
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from autopatch.checks import dropout
from autopatch.kernels.deferred import Deferred

_MAX_DEPTH = 8
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Sandbox:
    """A context that copies a call's arguments, and restores layers and random state on exit.

    A layer stays the same object, because code may look it up by identity; its attributes are swapped for copies.
    ``cast`` is a dtype for all floating-point copies.
    """

    def __init__(self, cast: torch.dtype | None = None) -> None:
        self.leaves: dict[str, Tensor] = {}  # the copies that get a gradient, by name
        self.inputs: dict[str, tuple[Tensor, int]] = {}  # the copied tensors, with the version counter before the call
        self._cast = cast
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._undo = ExitStack()
        self._rng_states: dict[object, tuple[Callable[[], Any], Any]] = {}

    def __enter__(self) -> Sandbox:
        # Hide the call from checkpointing, which counts saved tensors and, if selective, operators.
        self._undo.enter_context(_disable_current_modes())
        if torch.is_grad_enabled():
            self._undo.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        self._undo.enter_context(_without_autocast_cache())
        self._save_rng_state(torch.device("cpu"), torch.default_generator.get_state, torch.default_generator.set_state)
        self._undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            self._undo.callback(numpy.set_state, numpy.get_state())
        megatron = sys.modules.get("megatron.core.tensor_parallel.random")
        if tracker := getattr(megatron, "_CUDA_RNG_STATE_TRACKER", None):
            self._undo.callback(vars(tracker).update, {**vars(tracker), "states_": tracker.get_states()})
        return self

    def __exit__(self, *_exception: object) -> None:
        self._undo.close()

    def drew_random_numbers(self) -> bool:
        return any(not torch.equal(read(), before) for read, before in self._rng_states.values())

    def copy(self, value: Any, name: str, depth: int = 0, *, into_objects: bool = True) -> Any:
        """Returns a copy of ``value`` for the call to use, the same one each time. ``name`` labels its tensors.

        Objects other than tensors, layers, generators and containers are copied only with ``into_objects``.
        """
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # ends a cycle, and keeps the id in use
            self._copies[id(value)] = value, self._new(value, name, depth + 1, into_objects)
        return self._copies[id(value)][1]

    def _new(self, value: Any, name: str, depth: int, into_objects: bool) -> Any:
        inner = partial(self.copy, depth=depth, into_objects=into_objects)
        if isinstance(value, Tensor):
            return self._tensor(value, name)
        if isinstance(value, nn.Module):
            return self._swap_contents(value, name)
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if depth > _MAX_DEPTH:
            return value
        if type(value) in (list, tuple):
            return type(value)(inner(item, f"{name}[{index}]") for index, item in enumerate(value))
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
            return type(value)(*(inner(getattr(value, field), f"{name}.{field}") for field in fields))
        if isinstance(value, dict):
            copied = copy.copy(value)
            for key, item in value.items():
                copied[key] = inner(item, f"{name}.{key}")
            return copied
        is_data = hasattr(value, "__dict__") and not isinstance(value, (type, ModuleType, enum.Enum))
        if into_objects and is_data and not callable(value):  # such as a KV cache
            with suppress(TypeError):  # a process group cannot be copied
                if (copied := copy.copy(value)) is not value:
                    vars(copied).update({key: inner(item, f"{name}.{key}") for key, item in vars(value).items()})
                return copied
        return value

    def _tensor(self, tensor: Tensor, name: str) -> Tensor:
        if tensor.device.type not in ("cpu", "meta") and tensor.device not in self._rng_states:
            runtime = getattr(torch, tensor.device.type)
            read, write = runtime.get_rng_state, runtime.set_rng_state
            self._save_rng_state(tensor.device, partial(read, tensor.device), partial(write, device=tensor.device))
        source = tensor.copy_for_check() if isinstance(tensor, Deferred) else tensor.detach()
        if self._cast and source.is_floating_point():
            source = source.to(self._cast)
        if isinstance(source, Deferred):
            return source
        if isinstance(tensor, nn.Parameter):  # no call writes to one, so it needs no memory of its own
            source = nn.Parameter(source, requires_grad=tensor.requires_grad)
            vars(source).update({key: self.copy(item, key, into_objects=False) for key, item in vars(tensor).items()})
        if tensor.requires_grad and torch.is_grad_enabled():
            self.leaves[name] = source.requires_grad_()
        twin = source if isinstance(tensor, nn.Parameter) else _copy_with_strides(source)
        self.inputs[name] = twin, version(twin)
        return twin

    def _swap_contents(self, layer: nn.Module, name: str) -> nn.Module:
        contents = vars(layer)
        self._undo.callback(_refill, contents, dict(contents))
        for key, value in list(contents.items()):
            if key in _HOOKS:  # they would record a call that never happened
                contents[key] = type(value)()
            else:
                is_table = key in ("_parameters", "_buffers", "_modules")
                contents[key] = self.copy(value, name if is_table else f"{name}.{key}", into_objects=False)
        dropout.turn_off(layer)
        return layer

    def _save_rng_state(self, device: torch.device, read: Callable[[], Tensor], write: Callable[[Tensor], Any]) -> None:
        self._rng_states[device] = read, read()
        self._undo.callback(write, self._rng_states[device][1])


def version(tensor: Tensor) -> int:
    """Returns the tensor's version counter, which in-place writes raise, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _copy_with_strides(tensor: Tensor) -> Tensor:
    """Copies a tensor with its strides, because an operator may be wrong only for a non-contiguous input."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    if 0 in tensor.stride():  # an expanded tensor cannot be written to, so needs no copy
        return tensor.view_as(tensor)
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _refill(contents: dict[str, Any], saved: dict[str, Any]) -> None:
    contents.update(saved)
    for key in contents.keys() - saved.keys():
        del contents[key]


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """Turns off autocast's cache, which would keep a cast of every copy until the script leaves autocast."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
