"""Makes accelerate choose the device and the back end that the rest of the script uses."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context, host_training
from autopatch.patches.torch import callers
from autopatch.patches.torch.cpu import sides
from autopatch.patches.torch.names import map_backend


def note_choice(wants_host: bool) -> None:
    """Records whether a trainer was asked for the host, or would have taken a GPU."""
    if not wants_host:
        sides.script.has_used_cuda = True  # so the trainer's device passes a script's test for "cuda"
    elif context.device() == "npu":
        host_training.chose_host("cpu=True, use_cpu or accelerate's --cpu", "Remove that option.")


def chosen_device(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def __init__(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        if not self._shared_state:
            note_choice(cpu)
        # Unless it is told "cpu", accelerate runs each CPU rank as a job of its own, and says nothing.
        cpu = cpu or target == "cpu"
        if "backend" in kwargs:
            kwargs["backend"] = map_backend(kwargs["backend"], "cpu" if cpu else target)
        original(self, cpu, **kwargs)

    return __init__


def also_multi_gpu(original: Function) -> Function:
    """Wraps ``==`` or ``!=`` so that, for the script and for TRL, a job on the chosen device is a MULTI_GPU job too."""
    pair, called_by_script = {"MULTI_GPU", f"MULTI_{context.device().upper()}"}, callers.script_test()

    def compare(self: Any, other: Any) -> Any:
        is_pair = isinstance(other, str) and {self.value, getattr(other, "value", other)} == pair
        if is_pair and (called_by_script() or callers.calling_module().startswith("trl.")):
            other = self
        return original(self, other)

    return compare
