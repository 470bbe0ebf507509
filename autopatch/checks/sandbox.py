"""Runs a call on copies, so that the run's tensors, layers, caches and random numbers stay as they are."""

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

_DEEPEST = 8
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Sandbox:
    """A layer stays the same object, as code may know it by that. Its contents are swapped until the exit."""

    def __init__(self, cast: torch.dtype | None = None) -> None:
        self.leaves: dict[str, Tensor] = {}  # the copies that get a gradient, by name
        self.inputs: dict[str, tuple[Tensor, int]] = {}  # each with its version, which a write changes
        self._cast = cast
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._undo = ExitStack()
        self._streams: dict[object, tuple[Callable[[], Any], Any]] = {}

    def __enter__(self) -> Sandbox:
        # Checkpointing counts the tensors that are saved, and the selective kind the operators too.
        self._undo.enter_context(_disable_current_modes())
        if torch.is_grad_enabled():
            self._undo.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        self._undo.enter_context(_without_autocast_cache())
        self._keep(torch.device("cpu"), torch.default_generator.get_state, torch.default_generator.set_state)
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
        return any(not torch.equal(read(), before) for read, before in self._streams.values())

    def copy(self, value: Any, name: str, depth: int = 0, *, into_objects: bool = True) -> Any:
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
            twin = torch.Generator(value.device)
            return twin.set_state(value.get_state())
        if depth > _DEEPEST:
            return value
        if type(value) in (list, tuple):
            return type(value)(inner(item, f"{name}[{index}]") for index, item in enumerate(value))
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
            return type(value)(*(inner(getattr(value, field), f"{name}.{field}") for field in fields))
        if isinstance(value, dict):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = inner(item, f"{name}.{key}")
            return twin
        is_data = hasattr(value, "__dict__") and not isinstance(value, (type, ModuleType, enum.Enum))
        if into_objects and is_data and not callable(value):  # a cache, say
            with suppress(TypeError):  # a process group cannot be copied
                if (twin := copy.copy(value)) is not value:
                    vars(twin).update({key: inner(item, f"{name}.{key}") for key, item in vars(value).items()})
                return twin
        return value

    def _tensor(self, tensor: Tensor, name: str) -> Tensor:
        if tensor.device.type not in ("cpu", "meta") and tensor.device not in self._streams:
            runtime = getattr(torch, tensor.device.type)
            read, write = runtime.get_rng_state, runtime.set_rng_state
            self._keep(tensor.device, partial(read, tensor.device), partial(write, device=tensor.device))
        source = tensor.twin() if isinstance(tensor, Deferred) else tensor.detach()
        if self._cast and source.is_floating_point():
            source = source.to(self._cast)
        if isinstance(source, Deferred):
            return source
        if isinstance(tensor, nn.Parameter):  # no call writes to one, so it needs no memory of its own
            source = nn.Parameter(source, requires_grad=tensor.requires_grad)
            vars(source).update({key: self.copy(item, key, into_objects=False) for key, item in vars(tensor).items()})
        if tensor.requires_grad and torch.is_grad_enabled():
            self.leaves[name] = source.requires_grad_()
        twin = source if isinstance(tensor, nn.Parameter) else _with_its_strides(source)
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

    def _keep(self, device: torch.device, read: Callable[[], Tensor], write: Callable[[Tensor], Any]) -> None:
        self._streams[device] = read, read()
        self._undo.callback(write, self._streams[device][1])


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _with_its_strides(tensor: Tensor) -> Tensor:
    """An operator may be wrong for a strided input alone."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    if 0 in tensor.stride():  # nothing can write to it
        return tensor.view_as(tensor)
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _refill(contents: dict[str, Any], saved: dict[str, Any]) -> None:
    contents.update(saved)
    for key in contents.keys() - saved.keys():
        del contents[key]


@contextmanager
def _without_autocast_cache() -> Iterator[None]:
    """It would keep a cast of every copy until the script leaves autocast."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
