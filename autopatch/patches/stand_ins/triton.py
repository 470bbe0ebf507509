"""Stands in for Triton where it is not installed: kernels can be defined, and a launch is an error that names one.

A kernel's body never runs, so the names in ``triton.language`` need only exist, for annotations, defaults and tables.
"""

from __future__ import annotations

import inspect
import sys
from functools import cache, partial, update_wrapper
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from typing import Any, NoReturn

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.triton.launches import IdleDriver, refuse_launch

__version__ = "3.5.0+autopatch"  # scripts compare it to choose the syntax of their kernels
__path__: list[str] = []
_RULE = "device-triton.triton"
_SUBMODULES = (
    "language", "language.core", "language.math", "language.random", "language.standard", "language.libdevice",
    "language.target_info", "language.extra", "language.extra.libdevice", "language.extra.cuda",
    "language.extra.cuda.libdevice", "runtime", "runtime.jit", "runtime.autotuner", "runtime.cache", "runtime.driver",
    "runtime.errors", "compiler", "compiler.compiler", "compiler.errors", "errors", "testing", "tools",
    "tools.tensor_descriptor",
)  # fmt: skip


def cdiv(x: Any, y: Any) -> Any:
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    return 1 << (int(n) - 1).bit_length() if n > 0 else 0


def set_allocator(allocator: Any) -> None:
    """Does nothing, since only a launch allocates."""


class Config:
    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        maxnreg: int | None = None,
        pre_hook: Function | None = None,
        **others: Any,
    ) -> None:
        self.kwargs, self.num_warps, self.num_stages, self.num_ctas = kwargs, num_warps, num_stages, num_ctas
        vars(self).update(others, maxnreg=maxnreg, pre_hook=pre_hook)


class KernelInterface:
    def __init__(self, fn: Any) -> None:
        update_wrapper(self, fn, updated=())
        self.fn, self.arg_names = fn, list(inspect.signature(fn).parameters)

    def run(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_launch(_RULE, self.fn)

    warmup = __call__ = run

    def __getitem__(self, grid: Any) -> Function:
        return self.run


class JITFunction(KernelInterface):
    pass


class Autotuner(KernelInterface):
    def __init__(self, fn: Any, configs: Any) -> None:
        super().__init__(fn)
        self.configs = configs


class Heuristics(KernelInterface):
    pass


def jit(fn: Any = None, **options: Any) -> Any:
    return JITFunction if fn is None else JITFunction(fn)


def autotune(configs: Any, key: Any, *args: Any, **options: Any) -> Function:
    return partial(Autotuner, configs=configs)


def heuristics(values: Any) -> Function:
    return Heuristics


class _Symbol(type):
    """The type of each name that means something only inside a kernel. It is a class, so that it can annotate."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__name__.endswith(("_type", "dtype")):  # Python evaluates tl.pointer_type(tl.int64) in an annotation
            return _member(cls.__module__, f"{cls.__name__}{args}")
        cause = f"{cls.__module__}.{cls.__name__} needs Triton, which cannot run on this {context.device().upper()}."
        raise context.refusal(_RULE, cause)


class _Constexpr:
    """Is ``tl.constexpr``. Host code can compute with a module's constant, and read its ``value``."""

    def __new__(cls, value: Any) -> Any:
        if type(value) not in (int, float, str):
            return value
        return type("constexpr", (type(value),), {"value": value})(value)

    def __class_getitem__(cls, item: Any) -> Any:
        return cls


def _unchanged(function: Any) -> Any:
    return function


def _perf_report(benchmarks: Any) -> Function:
    return lambda function: SimpleNamespace(fn=function, run=_member("triton.testing", "Mark.run"))


class TritonError(Exception):
    pass


class CompilationError(TritonError):
    pass


class OutOfResources(TritonError):
    pass


_driver = SimpleNamespace(active=IdleDriver(_RULE))
# Triton exports most of these from several modules, so here every module has them all.
_SHARED = {
    **{value.__name__: value for value in (jit, autotune, heuristics, cdiv, Config, KernelInterface, JITFunction)},
    **{value.__name__: value for value in (Autotuner, Heuristics, TritonError, CompilationError, OutOfResources)},
    **dict.fromkeys(("constexpr_function", "builtin", "extern", "must_use_result"), _unchanged),
    "constexpr": _Constexpr,
    "driver": _driver,
    "Benchmark": lambda *args, **kwargs: SimpleNamespace(**kwargs),
    "perf_report": _perf_report,
}
constexpr_function = _unchanged


@cache
def _member(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _SHARED.get(name) or _Symbol(name, (), {"__module__": module})


def _add_submodules() -> None:
    for path in _SUBMODULES:
        name = f"{__name__}.{path}"
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module)["__getattr__"] = partial(_member, name)
        parent, _, child = name.rpartition(".")
        if child not in _SHARED:  # as in Triton, triton.runtime.driver is not the module of that name
            setattr(sys.modules[parent], child, module)


_add_submodules()
