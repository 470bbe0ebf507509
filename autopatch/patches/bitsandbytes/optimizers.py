"""Makes the real bitsandbytes' optimizers do without the kernels that it lacks for the chosen device."""

from __future__ import annotations

import inspect
from functools import cache, wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.bitsandbytes import plain

_UPDATE_8_BITS, _UPDATE_32_BITS = "optimizer_update_8bit_blockwise", "optimizer_update_32bit"


@cache
def _lacks(operator: str) -> bool:
    if not hasattr(torch.ops.bitsandbytes, operator):  # older releases call CUDA directly
        return True
    overload = getattr(torch.ops.bitsandbytes, operator).default
    keys = torch._C.DispatchKey
    own = keys.CPU if context.device() == "cpu" else keys.PrivateUse1
    return not any(map(overload.has_kernel_for_dispatch_key, (own, keys.CompositeExplicitAutograd)))


def unpaged(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        is_8_bits = signature.bind(self, *args, **kwargs).arguments.get("optim_bits") == 8
        cause = f"bitsandbytes lacks this optimizer's kernels on the {context.device().upper()}"
        plain.warn_about_memory(cause, is_8_bits and _lacks(_UPDATE_8_BITS), self.is_paged)
        self.is_paged = False

    return __init__


def in_32_bits(original: Function) -> Function:
    @wraps(original)
    def get_config(*args: Any, **kwargs: Any) -> Any:
        config = original(*args, **kwargs)
        return {**config, "optim_bits": 32} if config["optim_bits"] == 8 and _lacks(_UPDATE_8_BITS) else config

    return get_config


def dequantizing(original: Function) -> Function:
    @wraps(original)
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for state in self.state.values() if _lacks(_UPDATE_8_BITS) else ():
            plain.dequantize(state)

    return load_state_dict


def on_any_device(original: Function) -> Function:
    if not inspect.isfunction(original):
        context.skip("bitsandbytes is the stand-in")
    signature = inspect.signature(original)

    @wraps(original)
    def optimizer_update_32bit(*args: Any, **kwargs: Any) -> Any:
        if not _lacks(_UPDATE_32_BITS):
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        name = given["optimizer_name"]
        refused = [option for option in ("max_unorm", "skip_zeros") if given[option]]
        if refused or name not in plain.NAMES:
            cause = f"this release of bitsandbytes has {[*refused, name][0]} only on a GPU. Upgrade bitsandbytes."
            raise context.refusal("device-bitsandbytes.update", cause)
        config = {**given, "betas": [given.get(f"beta{number}") for number in "123"]}
        grad = given["g"] * given["gnorm_scale"]
        return plain.update(name, given["p"], grad, given["state1"], given["state2"], given["step"], config)

    return optimizer_update_32bit
