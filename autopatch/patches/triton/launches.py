"""Lets a program define Triton kernels on a device that cannot run them, and makes a launch an error that names one."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from types import SimpleNamespace
from typing import Any, NoReturn

from autopatch.base.types import Function
from autopatch.patches import context


def refuse_launch(rule: str, function: Function) -> NoReturn:
    code = inspect.unwrap(function).__code__
    other_cure = "install triton-ascend" if context.device() == "npu" else "install triton and set TRITON_INTERPRET=1"
    raise context.refusal(
        rule,
        f'the Triton kernel "{function.__name__}" ({code.co_filename}:{code.co_firstlineno}) was launched, but Triton '
        f"cannot run on this {context.device().upper()}. Choose the program's plain PyTorch path, or {other_cure}.",
    )


class IdleDriver:
    """Answers the questions that modules ask of ``triton.runtime.driver.active`` while they define their kernels."""

    is_idle = True

    def __init__(self, rule: str) -> None:
        self._rule = rule

    def get_current_target(self) -> SimpleNamespace:
        return SimpleNamespace(backend=context.device(), arch=0, warp_size=1)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", torch.cuda.current_device())

    def get_current_device(self) -> int:
        import torch

        return torch.cuda.current_device()

    def get_benchmarker(self) -> Function:
        return lambda *args, **kwargs: self.do_bench

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise context.refusal(self._rule, f"Triton has no driver for this {context.device().upper()}, so no {name}.")


def _skip_the_stand_in() -> None:
    if getattr(sys.modules["triton"], "__version__", "").endswith("+autopatch"):
        context.skip("triton is the stand-in")


def idle_without_gpu(create_driver: Function) -> Function:
    _skip_the_stand_in()

    @wraps(create_driver)
    def _create_driver() -> Any:
        try:
            return create_driver()
        except RuntimeError as error:
            if not str(error).startswith("0 active drivers"):
                raise
            return IdleDriver("device-triton.driver")

    return _create_driver


def naming_the_kernel(run: Function) -> Function:
    """Wraps ``run`` of a kernel, or of the autotuner around one."""
    _skip_the_stand_in()

    @wraps(run)
    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = self
        while hasattr(kernel.fn, "fn"):
            kernel = kernel.fn
        is_compiled = isinstance(kernel, sys.modules["triton.runtime.jit"].JITFunction)  # and not interpreted
        if is_compiled and getattr(sys.modules["triton.runtime.driver"].driver.active, "is_idle", False):
            refuse_launch("device-triton.launch", kernel.fn)
        return run(self, *args, **kwargs)

    return launch
