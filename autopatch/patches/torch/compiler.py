"""torch.compile has its own model of parts of ``torch.cuda``. These keep it in step with the patches."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from autopatch.patches import context
from autopatch.patches.arguments import Function
from autopatch.patches.torch import callers


def is_cuda(original: Function) -> Function:
    audience, target = callers.Audience(), context.device()

    @wraps(original)
    def attribute(self: Any, tx: Any) -> Any:
        if self.device is not None and audience.includes(*callers.traced_code(tx)):
            return torch._dynamo.variables.ConstantVariable.create(self.device.type == target)
        return original(self, tx)

    return attribute


def without_device_context(handlers: dict[type, type]) -> dict[type, type]:
    return {cls: handler for cls, handler in handlers.items() if "CUDA" not in handler.__name__}


def without_events(original: Function) -> Function:
    @wraps(original)
    def classes() -> Any:
        return original() - {torch.cuda.Event}

    return classes
