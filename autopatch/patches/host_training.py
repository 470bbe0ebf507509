"""Warns at the first optimizer step if a run that was given an NPU trains on the host, and says who chose the host.

An offloaded optimizer also steps host tensors, so the test is where the backward pass ran. Both hooks take themselves
out at that step.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import wraps
from types import FrameType, ModuleType
from typing import Any

import torch

from autopatch.base import layout
from autopatch.base.compiling import at_trace_time
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import callers

_FRAMEWORKS = ("lightning", "lightning_fabric", "pytorch_lightning", "runpy", "contextlib")
_choices: list[str] = []  # options that asked for the host, each as a sentence with its cure
_refusals: dict[str, str] = {}  # for each package that was told there is no CUDA, where it last asked


def _callers() -> Iterator[FrameType]:
    """Yields the frames of the user's code and of unknown packages, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package, file = _package(frame), frame.f_code.co_filename
        if not (callers.is_known_library(package) or package in _FRAMEWORKS or file.startswith((layout.PACKAGE, "<"))):
            yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _place(frame: FrameType | None) -> str:
    return "the trainer" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def chose_host(option: str, cure: str) -> None:
    """Records that the calling code asked a trainer for the host, in case the run then trains there."""
    _choices[:] = [f"{_place(next(_callers(), None))} chose the host with {option}. {cure}"]


def lightning_on_host(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        chose_host('accelerator="cpu"', 'Use accelerator="auto".')
        original(self, *args, **kwargs)

    return __init__


@at_trace_time
def _remember_caller() -> None:
    frame = next(_callers(), None)
    if frame is not None and not callers.is_known_library(callers.calling_module()):
        _refusals.pop(_package(frame), None)
        _refusals[_package(frame)] = _place(frame)


def remember_refusals(original: Function) -> Function:
    @wraps(original)
    def answer() -> Any:
        if not (result := original()):
            _remember_caller()
        return result

    return answer


def _cause() -> str:
    if _choices:
        return _choices[0]
    # The package that is stepping the optimizer is a likelier cause than one that merely probed.
    running = [package for package in map(_package, _callers()) if package in _refusals]
    unmoved = (
        f'The optimizer that {_place(next(_callers(), None))} steps has parameters that were never moved to "cuda"'
    )
    if not _refusals:
        return f'{unmoved}. Move the model there, or look for an option that says "cpu".'
    package = running[0] if running else next(reversed(_refusals))
    told = f"{_refusals[package]} was told that there is no CUDA, because it looks like a library"
    cure = f"--set cuda_visible_to={package}"
    return f"{told}. Run with {cure}." if running else f"{unmoved}. {told}: if it chose the device, run with {cure}."


def _is_on_host(tensor: Any) -> bool:
    # FSDP2 keeps an offloaded shard on the host, in a DTensor whose mesh is on the device.
    return bool(tensor.is_cpu and getattr(getattr(tensor, "device_mesh", None), "device_type", "cpu") == "cpu")


def watch_first_step(module: ModuleType) -> None:
    """Hooks the autograd engine and the end of ``Optimizer.step``, until the first step."""
    run_backward, after_step = torch.autograd._engine_run_backward, module.Optimizer._optimizer_step_code  # type: ignore[attr-defined]
    roots_on_host: set[bool] = set()

    @wraps(run_backward)
    def note_device(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        roots_on_host.update(_is_on_host(output) for output in outputs if isinstance(output, torch.Tensor))
        return run_backward(outputs, *args, **kwargs)

    @wraps(after_step)
    def check(optimizer: torch.optim.Optimizer) -> None:
        after_step(optimizer)
        if torch.compiler.is_compiling():
            return
        if vars(torch.autograd)["_engine_run_backward"] is note_device:
            context.assign(torch.autograd, "_engine_run_backward", run_backward)
        context.assign(module.Optimizer, "_optimizer_step_code", after_step)
        # Megatron's pipeline calls the engine directly, and some optimizers need no backward pass.
        is_npu_idle = all(roots_on_host) if roots_on_host else not torch.npu.is_initialized()  # type: ignore[attr-defined]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if is_npu_idle and parameters and all(map(_is_on_host, parameters)):
            context.warn(
                f"this run was given an NPU, but it trains on the host. {_cause()} "
                "If the host is what you want, run with --device cpu."
            )

    context.assign(torch.autograd, "_engine_run_backward", note_device)
    context.assign(module.Optimizer, "_optimizer_step_code", check)
