"""Sends ``torch.cuda.*`` to ``torch.npu``, or to our stand-ins for the CPU."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import partial, wraps
from typing import Any, NoReturn

import torch

from autopatch.base.errors import AutopatchError
from autopatch.base.types import Device, Function
from autopatch.patches import context
from autopatch.patches.torch import callers
from autopatch.patches.torch.cpu import cpu_runtime
from autopatch.patches.torch.names import map_keeping_type


def backend() -> Any:
    """Returns the module that implements ``torch.cuda``'s functions on the chosen device."""
    if context.device() == "cuda":
        raise AutopatchError("the device pack cannot be enabled where the device is CUDA itself.")
    return torch.npu if context.device() == "npu" else cpu_runtime  # type: ignore[attr-defined]


def unmappable(what: str, rule: str, target: Device) -> AutopatchError:
    """Returns the error for a CUDA feature that the chosen device has no equivalent of."""
    return AutopatchError(
        f'autopatch: {what} needs a real CUDA device, and cannot be mapped to {target} (rule "{rule}").'
    )


def for_script(original: Function, served: Function) -> Function:
    """Returns a function that calls ``served`` for the script, and ``original`` for a library."""
    called_by_script = callers.script_test()

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (served if called_by_script() else original)(*args, **kwargs)

    return call


def translate_arguments(
    cuda: Function, counterpart: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Converts the arguments of a CUDA function to its counterpart's. Parameters match by name, or else by position."""
    cuda_params, target_params = inspect.signature(cuda).parameters, inspect.signature(counterpart).parameters
    if any(param.kind is param.VAR_POSITIONAL for param in (*cuda_params.values(), *target_params.values())):
        return args, kwargs
    renamed = {
        old: new
        for old, new in zip(cuda_params, target_params, strict=False)
        if old not in target_params and new not in cuda_params
    }
    takes_any = any(param.kind is param.VAR_KEYWORD for param in target_params.values())
    given = {}
    for name, value in {**dict(zip(cuda_params, args, strict=False)), **kwargs}.items():
        if renamed.get(name, name) in target_params or name not in cuda_params or takes_any:
            given[renamed.get(name, name)] = value
        elif value != cuda_params[name].default:
            raise unmappable(f"The argument {name} of {cuda.__qualname__}", "device-torch.runtime", context.device())
    return (), given


def cuda_arguments(original: Function) -> Function:
    """Lets the constructor of a class of ``torch.npu`` take the arguments of CUDA's class too."""
    name = original.__qualname__.partition(".")[0].replace("NPU", "CUDA")
    cls = context.original(f"torch.cuda.{name}")
    cuda = cls.__new__ if "__new__" in vars(cls) else cls.__init__
    flags = [type(param.default) is bool for param in inspect.signature(original).parameters.values()]

    @wraps(original)
    def construct(*args: Any, **kwargs: Any) -> Any:
        # If each positional flag is a bool, the arguments are already in torch_npu's order.
        is_native = len(args) <= len(flags) and all(
            type(x) is bool for x, flag in zip(args, flags, strict=False) if flag
        )
        if is_native and not kwargs:
            return original(*args)
        return original(**translate_arguments(cuda, original, args, kwargs)[1])

    return construct


def counterpart_of(name: str) -> Any:
    """Returns the chosen device's form of a name in ``torch.cuda`` or ``torch.cuda.memory``, or None if it has none."""
    return getattr(backend(), name, None) or getattr(getattr(backend(), "memory", None), name, None)


def forward(original: Function) -> Function:
    """Replaces a function of ``torch.cuda`` by the chosen device's function of the same name."""
    target, name = context.device(), original.__name__
    counterpart = counterpart_of(name)

    def edit(value: Any) -> Any:
        # An int may be a seed. The CPU's functions read the index from CUDA's own name.
        return map_keeping_type(value, target) if target != "cpu" and isinstance(value, (str, torch.device)) else value

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if counterpart is None:
            raise unmappable(f"torch.cuda.{name}", "device-torch.runtime", target)
        if kwargs:  # the device's own function may have other names for them
            args, kwargs = translate_arguments(original, counterpart, args, kwargs)
        return counterpart(*[edit(value) for value in args], **{key: edit(value) for key, value in kwargs.items()})

    return call


def counterpart_class(original: type) -> Any:
    name = original.__name__
    return (
        getattr(torch, name)
        if context.device() == "cpu" and name.endswith("Tensor")
        else counterpart_of(name) or original
    )


def stream_handle(stream: Any) -> int:
    return int(stream.npu_stream)


cuda_stream = property(stream_handle)


class _Generators(Sequence[Any]):
    """Stands in for ``torch.cuda.default_generators``. It is lazy, as torch_npu fills its tuple when the NPU starts."""

    def __init__(self, device_module: Any) -> None:
        self._module = device_module

    def __len__(self) -> int:
        return int(self._module.device_count())

    def __getitem__(self, index: Any) -> Any:
        self._module.init()
        return torch.default_generator if self._module is cpu_runtime else self._module.default_generators[index]

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))


def generators(_original: object) -> Sequence[Any]:
    return _Generators(backend())


def marker(original: Function) -> Function:
    """Maps an NVTX function to the NPU profiler's (mstx), or to a no-op if there is none."""
    counterpart = getattr(getattr(backend(), "mstx", None), original.__name__, None)

    @wraps(original)
    def mark(*args: Any, **kwargs: Any) -> Any:
        return counterpart(*args, *kwargs.values()) if counterpart else 0

    return mark


def graphs(original: Any) -> Any:
    """Maps a class or function of CUDA graphs to the NPU's, or to one that raises if there is none."""
    name, target = original.__name__, context.device()
    counterpart = getattr(backend(), name.replace("CUDA", "NPU"), None)
    if counterpart is not None:
        return counterpart

    def fail(*args: Any, **kwargs: Any) -> NoReturn:
        raise unmappable(f"A CUDA graph (torch.cuda.{name})", "device-torch.graphs", target)

    return type(name, (original,), {"__new__": fail}) if isinstance(original, type) else fail


def refuse(original: Function, rule: str = "device-runtime.cuda-only") -> Function:
    """Makes a function that only CUDA has an error for the script. A library may be probing, and gets torch's own."""
    what, target = f"{original.__module__}.{original.__qualname__}".partition(".__")[0], context.device()

    def fail(*args: Any, **kwargs: Any) -> NoReturn:
        raise unmappable(what, rule, target)

    return for_script(original, fail)


refuse_on_cpu = partial(refuse, rule="device-runtime.not-on-cpu")


def refuse_class(original: type) -> type:
    """Replaces a class that only CUDA can build by one that says so."""
    what, target = f"{original.__module__}.{original.__name__}", context.device()

    def fail(*args: Any, **kwargs: Any) -> NoReturn:
        raise unmappable(what, "device-runtime.cuda-only-classes", target)

    return type(original.__name__, (), {"__new__": fail, "__module__": original.__module__})


def refuse_driver(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def start_driver() -> NoReturn:
        raise unmappable("This call, which starts the CUDA driver,", "device-torch.driver", target)

    return start_driver


def refuse_cuda_sources(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def build(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        files = given.get("sources") or []
        files = files if isinstance(files, (list, tuple)) else [files]
        if given.get("cuda_sources") or given.get("with_cuda") or any(str(f).endswith((".cu", ".cuh")) for f in files):
            raise unmappable(f'The custom CUDA extension "{given["name"]}"', "device-torch.extensions", target)
        return original(*args, **kwargs)

    return build
