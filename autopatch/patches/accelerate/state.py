"""Makes accelerate choose the device and the back end that the rest of the script uses."""

from __future__ import annotations

import os
from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch.names import map_backend


def chosen_device(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def __init__(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        # Unless it is told "cpu", accelerate runs each CPU rank as a job of its own, and says nothing.
        cpu = cpu or target == "cpu"
        if "backend" in kwargs:
            kwargs["backend"] = map_backend(kwargs["backend"], "cpu" if cpu else target)
        original(self, cpu, **kwargs)

    return __init__


def warn_of_ignored_options(original: Function) -> Function:
    """Warns of the options that ``Accelerator`` silently ignores on the CPU: fp16 and FSDP."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.mixed_precision == "fp16" and not self.native_amp:
            context.warn("accelerate has no fp16 mixed precision on the CPU, and runs without it. bf16 works.")
        wants_fsdp = kwargs.get("fsdp_plugin") or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        if wants_fsdp and self.distributed_type == "MULTI_CPU":
            context.warn("accelerate has no FSDP on the CPU, and uses DDP: each rank holds the whole model.")

    return __init__
