"""Keeps torch.compile's view of ``torch.cuda`` in line with the patches, and runs eagerly if an NPU has no compiler."""

from __future__ import annotations

import inspect
import os
from functools import partial, wraps
from importlib import metadata
from types import MethodDescriptorType, MethodWrapperType
from typing import Any

import torch

from autopatch.base.compiling import at_trace_time
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import callers


def is_cuda(original: Function) -> Function:
    """Makes ``x.is_cuda`` in compiled code give the answer that it gives in eager mode."""
    audience, target = callers.Audience(), context.device()

    @wraps(original)
    def attribute(self: Any, tx: Any) -> Any:
        if self.device is not None and audience.includes(*callers.traced_code(tx)):
            return torch._dynamo.variables.ConstantVariable.create(self.device.type == target)
        return original(self, tx)

    return attribute


def with_wrapped_methods(original: Function) -> Function:
    """Makes Dynamo know a C++ method of ``Tensor`` that it meets inside our wrapper of that method."""

    @wraps(original)
    def is_operator(obj: Any) -> Any:
        if isinstance(obj, MethodDescriptorType) and obj.__objclass__ is torch._C.TensorBase:
            return inspect.unwrap(getattr(torch.Tensor, obj.__name__)) is obj or original(obj)
        return original(obj)

    return is_operator


def with_native_getter(original: Function) -> Function:
    """Gives Dynamo torch's own getter of ``x.device`` to hand to a subclass's ``__torch_function__``."""

    @wraps(original)
    def create(tx: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if type(value) is MethodWrapperType and value.__name__ == "__get__" and value.__self__ is torch.Tensor.device:
            value = vars(torch._C.TensorBase)["device"].__get__
        return original(tx, value, *args, **kwargs)

    return create


def eager_without_triton(original: Function) -> Function:
    @wraps(original)
    def compile(model: Any = None, **kwargs: Any) -> Any:
        if kwargs.get("disable") or not _lacks_compiler(kwargs.get("backend"), kwargs.get("options") or {}):
            return original(model, **kwargs)
        if model is None:
            return partial(compile, **kwargs)
        if not inspect.isfunction(model):
            _warn_eager()
            # This compiles nothing, and gives a module the wrapper and the parameter names that it has on CUDA.
            return torch._dynamo.run(model)

        @wraps(model)
        def function(*args: Any, **kwargs: Any) -> Any:
            _warn_eager()  # only now, as libraries decorate functions that never run
            return model(*args, **kwargs)

        return function

    return compile


def _lacks_compiler(backend: Any, options: dict[str, Any]) -> bool:
    """Says whether this back end needs triton-ascend, and that package is not installed."""
    # Inductor generates Triton for an NPU, unless torch_npu is told to use another code generator.
    generator = options.get("npu_backend") or os.environ.get("TORCHINDUCTOR_NPU_BACKEND") or "default"
    needs_triton = backend in (None, "inductor") and generator == "default"
    return needs_triton and not any(metadata.distributions(name="triton-ascend"))


@at_trace_time
def _warn_eager() -> None:
    context.warn("torch.compile needs triton-ascend on an NPU, so the code runs eagerly. Install it to compile.")


def without_device_context(handlers: dict[type, type]) -> dict[type, type]:
    """Drops Dynamo's handler of ``torch.cuda.device``, which would call the CUDA driver."""
    return {cls: handler for cls, handler in handlers.items() if "CUDA" not in handler.__name__}


def without_events(original: Function) -> Function:
    """Keeps Dynamo from putting ``torch.cuda.Event`` in its graph."""

    @wraps(original)
    def classes() -> Any:
        return original() - {torch.cuda.Event}

    return classes


def without_accelerator_guards(functions: Any) -> dict[Function, None]:
    """Keeps Dynamo from guarding on answers that depend on the caller, since a guard has no caller of its own."""
    by_caller = (
        torch.accelerator.current_accelerator,
        torch.accelerator.current_device_index,
        torch.cuda.is_initialized,
    )
    return {function: None for function in functions if function not in by_caller}
