"""Puts Python kernels in front of torch's CPU kernels, for single operators and dtypes.

They sit at ``BackendSelect``, the last dispatch key before a device's own. So autograd, autocast, tensor subclasses and
the compilers all see the stock operator, and torch's kernel stays registered for the calls that ours leave to it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._C import DispatchKey, DispatchKeySet

from autopatch.base import outcomes
from autopatch.base.types import Function
from autopatch.kernels.stock import Stock
from autopatch.patches import context

_BELOW = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
_CPU, _AUTOCAST = DispatchKeySet(DispatchKey.CPU), DispatchKeySet(DispatchKey.AutocastCPU)


class Kernel(NamedTuple):
    """Holds two functions of an operator's arguments. ``why_stock`` returns "" for the calls that ``run`` may take."""

    why_stock: Callable[..., str]
    run: Function


@dataclass
class _Route:
    kernels: dict[torch.dtype, tuple[str, Kernel]] = field(default_factory=dict)
    library: torch.library.Library | None = None  # torch drops the registration when this is freed


_routes: dict[str, _Route] = {}
_paused: dict[str, object] = {}
_known_keys: dict[int, tuple[DispatchKeySet, bool]] = {}
# Each is given every call's operator and arguments, and whether our kernel took it.
observers: dict[Any, Callable[[str, tuple[Any, ...], bool], None]] = {}


def register(rule: str, name: str, dtypes: Iterable[torch.dtype], kernel: Kernel) -> None:
    """Offers ``kernel`` the calls of an aten operator, such as "mm.out", on dense CPU tensors, until ``deactivate()``.

    ``dtypes`` are those of the first argument. Every other call of the operator takes a few microseconds longer.
    """
    if name not in _routes:
        context.assign_entry(_routes, name, _Route())
    _routes[name].kernels.update(dict.fromkeys(dtypes, (rule, kernel)))
    resume()


def pause(names: Iterable[str]) -> None:
    """Takes these operators' kernels out of the dispatcher, unless another thread could be calling them."""
    if sum(type(thread).__module__ != "tqdm._monitor" for thread in threading.enumerate()) > 1:
        return
    for name in names:
        if (route := _routes.get(name)) and route.library:
            # The call that led here is still running inside the registered kernel, which must outlive it.
            _paused[name] = torch.library.get_kernel(f"aten::{name}", "BackendSelect")
            route.library = None


def resume() -> None:
    for name, route in _routes.items():
        if route.library is None:
            route.library = torch.library.Library("aten", "IMPL")
            route.library.impl(name, _router(name, route.kernels), "BackendSelect", with_keyset=True)


def _router(name: str, kernels: dict[torch.dtype, tuple[str, Kernel]]) -> Function:
    packet, _, overload = name.partition(".")
    # This releases the GIL, which torch.library.get_kernel's result does not.
    redispatch = getattr(getattr(torch.ops.aten, packet), overload or "default")._handle.redispatch_boxed
    original, override = partial(redispatch, _CPU), f"aten/{name}/CPU"

    def attempt(rule: str, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if override in torch.library._impls:
            return Stock("the script registered its own kernel")
        # There are no gradients to compare here. Backward's operators come here too, and are checked in their turn.
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST), torch.no_grad():
            if context.passes_check(rule, run, original, args, kwargs):
                return run(*args, **kwargs)
        return Stock("it failed --check")

    def route(keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        keys, is_dense_on_cpu = _below(keys)
        result = None
        with torch._C.DisableTorchFunction():
            # The first argument is None where autograd passes an undefined gradient.
            if is_dense_on_cpu and args[0] is not None and (entry := kernels.get(args[0].dtype)):
                rule, (why_stock, run) = entry
                if not (reason := why_stock(*args, **kwargs)):
                    result = attempt(rule, run, args, kwargs)
                    if isinstance(result, Stock):
                        reason, result = str(result), None
                outcomes.count_layer(rule, name, reason)
            for observe in tuple(observers.values()) if observers and not outcomes.is_trial() else ():
                observe(name, args, result is not None)
            return redispatch(keys, *args, **kwargs) if result is None else result

    # Where torch.compile runs a frame as it is, it would take the kernel for a function of the script, and trace it.
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(route.__code__, frames._FrameExecStrategy(skip, skip))
    return route


def _below(keys: DispatchKeySet) -> tuple[DispatchKeySet, bool]:
    """Returns the keys that follow ours, and whether they lead to the kernel for dense CPU tensors."""
    if (bits := keys.raw_repr()) not in _known_keys:
        keys &= _BELOW
        _known_keys[bits] = keys, keys.highestPriorityTypeId() == DispatchKey.CPU
    return _known_keys[bits]
