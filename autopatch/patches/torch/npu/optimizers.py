"""Runs an optimizer with ``fused=True`` on an NPU.

Only AdamW has a fused kernel in every torch_npu, and that kernel ignores what a GradScaler passes to it. The others
become foreach calls. The optimizer's state stays as ``fused=True`` lays it out, and so do its checkpoints.
"""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function


def fused_or_foreach(original: Function) -> Function:
    """Wraps ``_fused_adam``, ``_fused_sgd`` or ``_fused_adagrad``, whose foreach version takes the same arguments."""
    foreach = getattr(sys.modules[original.__module__], original.__name__.replace("_fused", "_multi_tensor"))
    signature = inspect.signature(original)

    @wraps(original)
    def step(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not any(parameter.device.type == "npu" for parameter in given["params"]):
            return original(*args, **kwargs)
        scale, overflow = given["grad_scale"], given["found_inf"]
        if overflow is not None and overflow.item():
            return None
        if scale is not None:
            torch._foreach_div_(given["grads"], scale.reshape(()))
        given.update(grad_scale=None, found_inf=None)
        if given.get("decoupled_weight_decay") and not isinstance(given["lr"], Tensor):
            return original(**given)
        if "capturable" in given:  # the step counts are on the device, and only this path avoids a host sync
            given["capturable"] = True
        return foreach(**given)

    return step
