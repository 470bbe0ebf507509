"""Hooks the script's modules until its first optimizer step: turns dropout off, and records dtypes and outputs."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from autopatch.checks import compare, dropout
from autopatch.kernels.deferred import Deferred
from autopatch.verify.recorder import coordinates, link, sketch

_MAX_CALLS = 32
_NOISE_PERIOD = 65521


class ForwardHooks:
    def __init__(self) -> None:
        self._depth = 0
        self._calls = 0
        self._seen: WeakSet[nn.Module] = WeakSet()
        self._with_noise: set[int] = set()
        self._precisions: set[str] = set()
        self._hooks = [
            nn.modules.module.register_module_forward_pre_hook(self._enter),
            nn.modules.module.register_module_forward_hook(self._leave, always_call=True),
        ]

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _enter(self, layer: nn.Module, args: tuple[Any, ...]) -> None:
        if _is_compiling_or_other_thread():
            return
        self._depth += 1
        if layer not in self._seen:
            self._prepare(layer)
        for kind in {arg.device.type for arg in args if type(arg) is Tensor} - {"meta"}:
            if torch.is_autocast_enabled(kind):
                self._note_precision(torch.get_autocast_dtype(kind))
            if kind == "cuda" and compare.allows_tf32():
                self._note_precision(torch.float16)

    def _prepare(self, model: nn.Module) -> None:
        for layer in model.modules():
            if layer not in self._seen:
                self._seen.add(layer)
                had_dropout = dropout.turn_off(layer) | dropout.turn_off(vars(layer).get("config"))
                if had_dropout and layer.training and not link.has_sent("dropout"):
                    link.send("dropout")
                for parameter in layer.parameters(recurse=False):
                    self._note_precision(parameter.dtype)
                    if link.job().noise and id(parameter) not in self._with_noise and parameter.is_floating_point():
                        self._with_noise.add(id(parameter))
                        _add_noise(parameter, link.job().noise)

    def _note_precision(self, dtype: torch.dtype) -> None:
        if (name := str(dtype).removeprefix("torch.")) not in self._precisions:
            self._precisions.add(name)
            link.send("precision", name=name)

    def _leave(self, layer: nn.Module, _args: Any, result: Any) -> None:
        """Records the outputs of an outermost no-grad call, which are compared if the script never trains."""
        if _is_compiling_or_other_thread():
            return
        self._depth -= 1
        if self._depth or torch.is_grad_enabled() or self._calls >= _MAX_CALLS:
            return
        found = [
            [coordinates.of_rank(), f"{name} of {type(layer).__name__}", value.numel(), sketch.of(value)]
            for name, value in compare.leaves(result, "output")
            if isinstance(value, Tensor) and not isinstance(value, Deferred) and value.is_floating_point()
        ]
        if found:
            self._calls += 1
            link.send("call", number=self._calls, tensors=found, memory=coordinates.peak_memory())


def _is_compiling_or_other_thread() -> bool:
    return bool(torch.compiler.is_compiling()) or threading.current_thread() is not threading.main_thread()


def _add_noise(parameter: nn.Parameter, size: float) -> None:
    """Multiplies a parameter in place by 1 + uniform noise of at most ``size``, the same on every replica."""
    values = getattr(parameter, "_local_tensor", parameter).data
    if not values.is_meta:
        generator = torch.Generator("cpu").manual_seed(values.numel())
        noise = torch.rand(_NOISE_PERIOD, generator=generator, dtype=torch.float32, device="cpu").to(values.device)
        noise = noise.repeat(values.numel() // _NOISE_PERIOD + 1)[: values.numel()].view(values.shape)
        values.copy_(values.float() + values.float() * (2 * noise - 1) * size)
