"""Records the loss and the gradients of each optimizer step, and stops the script after the last."""

from __future__ import annotations

import atexit
import gc
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopatch.base.types import Function
from autopatch.verify.recorder import coordinates, layers, link, sketch

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Gradient(NamedTuple):
    rank_coordinates: str
    name: str
    size: int
    values: Tensor | None
    is_shard: bool = False  # other ranks with the same coordinates have the rest


class _Recorder:
    def __init__(self) -> None:
        self.losses: list[Tensor] = []
        self.norms: list[Tensor] = []
        self.depth = 0  # of optimizers that are stepping: one may call others
        self._forward_hooks = layers.ForwardHooks()
        self._counts: Counter[int] = Counter()
        self._names: dict[int, str] = {}
        self._resumed_at: float | None = None

    def before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.depth += 1
        if self.depth == 1 and not _has_closure(args, kwargs):
            self.record(optimizer, self._gradients(optimizer))

    def after_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.depth -= 1
        if self.depth == 0 and _has_closure(args, kwargs):
            self.record(optimizer, self._gradients(optimizer))

    def record(self, optimizer: object, gradients: Iterable[Gradient]) -> None:
        self._forward_hooks.end()
        coordinates.synchronize()
        seconds = time.perf_counter() - self._resumed_at if self._resumed_at else None
        memory = coordinates.peak_memory()
        self._counts[id(optimizer)] += 1
        number, last = self._counts[id(optimizer)], link.job().steps
        if number > last:  # another optimizer steps less often
            link.stop()
        losses, norms = ([float(sketch.whole(item)) for item in items] for items in (self.losses, self.norms))
        tensors = [[*gradient[:3], sketch.of(gradient.values), gradient.is_shard] for gradient in gradients]
        link.send("step", number=number, losses=losses, norms=norms, tensors=tensors, seconds=seconds, memory=memory)
        self.losses, self.norms = [], []
        if min(self._counts.values()) == last:
            link.stop()
        self._resumed_at = time.perf_counter()

    def _gradients(self, optimizer: Any) -> Iterator[Gradient]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self._counts[id(optimizer)] == 1:
            self._name(parameters)
        for parameter in parameters:
            name = self._names.get(id(parameter), "a parameter that was added later")
            yield Gradient(coordinates.of_rank(), name, parameter.numel(), parameter.grad)

    def _name(self, parameters: list[Tensor]) -> None:
        """Names each parameter by its path in the outermost model, with "#2" and so on where models share a path."""
        paths: dict[int, str] = {}
        modules = [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]
        children = {id(child) for module in modules for child in module._modules.values()}
        for root in (module for module in modules if id(module) not in children):
            for path, parameter in root.named_parameters():
                paths[id(parameter)] = max(
                    without_wrappers(path), paths.get(id(parameter), ""), key=lambda p: (len(p), p)
                )
        taken = Counter(name.partition(" #")[0] for name in self._names.values())
        for parameter in parameters:
            name = paths.get(id(parameter), "a parameter of no module")
            taken[name] += 1
            self._names[id(parameter)] = name if taken[name] == 1 else f"{name} #{taken[name]}"


def _has_closure(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(map(callable, [*args[1:], kwargs.get("closure")]))


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


_RECORDER = _Recorder()


def watch(_torch: ModuleType) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(_RECORDER.before_step)
    register_optimizer_step_post_hook(_RECORDER.after_step)
    atexit.register(link.send_rules)


@contextmanager
def recorded(optimizer: object, gradients: Iterable[Gradient]) -> Iterator[None]:
    """Records a step of an optimizer that is not torch's, and ignores the torch optimizers that step inside it."""
    _RECORDER.record(optimizer, gradients)
    _RECORDER.depth += 1
    try:
        yield
    finally:
        _RECORDER.depth -= 1


def noting_the_loss(original: Function) -> Function:
    @wraps(original)
    def backward(*args: Any, **kwargs: Any) -> Any:
        roots = args[0] if args else kwargs.get("tensors", kwargs.get("output"))
        if torch._C._current_graph_task_id() == -1 and isinstance(roots, (Tensor, list, tuple)):
            roots = [roots] if isinstance(roots, Tensor) else roots
            # Megatron shrinks a pipeline stage's output to one element, which only its gradient tells from a loss.
            grad_output = args[1] if len(args) > 1 else kwargs.get("grad_tensors", kwargs.get("grad_output"))
            if grad_output is None or (isinstance(grad_output, Tensor) and grad_output.numel() == 1):
                _RECORDER.losses += (
                    root.detach().clone() for root in roots if getattr(root, "shape", None) in ((), (1,))
                )
        return original(*args, **kwargs)

    return backward


def noting_the_norm(original: Function) -> Function:
    @wraps(original)
    def clip_grad_norm_(*args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        _RECORDER.norms.append(norm.detach().clone())
        return norm

    return clip_grad_norm_
