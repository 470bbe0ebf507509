"""Makes ``Trainer`` choose the device that the rest of the script uses."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.accelerate.state import note_choice
from autopatch.patches.torch.names import map_backend


def chosen_device(original: Function) -> Function:
    target = context.device()

    @wraps(original)
    def __post_init__(self: Any, *args: Any, **kwargs: Any) -> Any:
        note_choice(self.use_cpu)
        self.use_cpu = self.use_cpu or target == "cpu"
        self.ddp_backend = map_backend(self.ddp_backend, "cpu" if self.use_cpu else target)
        self.tf32 = None  # only NVIDIA's GPUs have that format; float32 is the exact one
        return original(self, *args, **kwargs)

    return __post_init__
