"""Implements ``autopatch.on_cpu``. It imports no framework: one that is not loaded has no default device to change."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from autopatch.patches import context

_Function = TypeVar("_Function", bound=Callable[..., Any])


def on_cpu(function: _Function) -> _Function:
    """Runs a function with the CPU as the default device, and then restores the default, also after an error.

    In a rule, write ``wrap = "autopatch:on_cpu"``. A generator's caller keeps its own default device between items.
    """
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"on_cpu cannot wrap {function.__qualname__}: other tasks would run while it awaits")

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return call_on_cpu(function, *args, **kwargs)

    @wraps(function)
    def generate(*args: Any, **kwargs: Any) -> Any:
        return (yield from _GeneratorOnCpu(function(*args, **kwargs)))

    return cast(_Function, generate if inspect.isgeneratorfunction(function) else call)


def call_on_cpu(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls ``function`` with the CPU as the default device of whichever frameworks are loaded."""
    with ExitStack() as stack:
        if "mindspore" in sys.modules:
            stack.enter_context(_mindspore_on_cpu())
        if adapter := context.adapter():
            stack.enter_context(_adapter_on_cpu(sys.modules[adapter]))
        elif (torch := sys.modules.get("torch")) and _may_have_another_default(torch):
            stack.enter_context(torch.device("cpu"))
        return function(*args, **kwargs)


def _may_have_another_default(torch: Any) -> bool:
    """Says whether torch's default device may be something other than the CPU."""
    # Not torch.get_default_device(): it may create a tensor on the device, which a forked worker cannot do.
    return bool(torch._C._len_torch_function_stack() or torch._C._get_default_device() != "cpu")


class _GeneratorOnCpu:
    """Wraps a generator so that each of its steps runs with the CPU as the default device."""

    def __init__(self, generator: Generator[Any, Any, Any]) -> None:
        self._generator = generator

    def __iter__(self) -> _GeneratorOnCpu:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return call_on_cpu(self._generator.send, value)

    def throw(self, *error: Any) -> Any:
        return call_on_cpu(self._generator.throw, *error)

    def close(self) -> None:
        call_on_cpu(self._generator.close)


@contextmanager
def _adapter_on_cpu(adapter: Any) -> Iterator[None]:
    """Sets the CPU as the default device of a torch adapter for MindSpore, if the adapter keeps one."""
    owner = sys.modules.get(getattr(getattr(adapter, "get_default_device", None), "__module__", ""))
    set_default = getattr(owner, "set_default_device", None)
    if set_default is None:
        yield
        return
    before = adapter.get_default_device()
    set_default("cpu")
    try:
        yield
    finally:
        set_default(before)


@contextmanager
def _mindspore_on_cpu() -> Iterator[None]:
    mindspore = sys.modules["mindspore"]
    target = mindspore.get_context("device_target")
    if target == "CPU":
        yield
        return
    with ExitStack() as restore:
        # MSAdapter's fast operators have kernels only on Ascend.
        if (configs := sys.modules.get("msadapter.configs")) and hasattr(configs, "use_pyboost"):
            restore.callback(configs.set_pyboost, configs.use_pyboost())
            configs.set_pyboost(False)
        restore.callback(_set_mindspore_target, mindspore, target)
        _set_mindspore_target(mindspore, "CPU")
        yield


def _set_mindspore_target(mindspore: Any, target: str) -> None:
    try:
        mindspore.common.api._pynative_executor.sync()  # queued operators read the target when they run
    finally:
        mindspore.set_context(device_target=target)  # set_device() refuses once the runtime has started
