"""The 32-bit forms of bitsandbytes' optimizers, for the real package and for its stand-in."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autopatch.patches import context
from autopatch.patches.float32_updates import fused_adam, in_float32, precise

NAMES = ("adam", "ademamix", "lion", "momentum", "rmsprop", "adagrad")
_BLOCK_SIZE = 256  # the values that share a scale in 8-bit state
_OLD_BLOCK_SIZE = 2048  # before bitsandbytes 0.44


def warn_about_memory(cause: str, loses_8_bits: bool, loses_paging: bool) -> None:
    effects = ["is float32, which takes 4 times the memory of 8 bits"] * loses_8_bits
    effects += ["stays in the device's memory, and is never paged out"] * loses_paging
    if effects:
        context.warn(f"{cause}, so the optimizer runs in its plain form. Its state {'. It '.join(effects)}.")


def dequantize(state: dict[str, Any]) -> None:
    """Turns one parameter's 8-bit state into the 32-bit state that it encodes, in place."""
    for number in "12":
        codes = state.get(f"state{number}")
        if codes is None or codes.dtype != torch.uint8:
            continue
        values = state.pop(f"qmap{number}").cpu()[codes.cpu().long()]
        # Older releases can also have one scale for a whole tensor. AdEMAMix has a row for each of its two averages.
        scales = torch.atleast_2d(state.pop(f"absmax{number}" if f"absmax{number}" in state else f"max{number}").cpu())
        rows = values.reshape(len(scales), -1)
        length = rows.size(1)
        block = next(n for n in (_BLOCK_SIZE, _OLD_BLOCK_SIZE, length) if math.ceil(length / n) == scales.size(1))
        rows = rows * scales.repeat_interleave(block, 1)[:, :length]
        state[f"state{number}"] = rows.view(codes.shape).to(codes.device)


def update(
    name: str, param: Tensor, grad: Tensor, state1: Tensor, state2: Any, step: int, config: dict[str, Any]
) -> None:
    """Takes step number ``step`` of one of ``NAMES``. ``config`` has lr, betas, eps, weight_decay and maybe alpha."""
    lr, betas, eps, decay = float(config["lr"]), config["betas"], config["eps"], config["weight_decay"]
    grad = precise(grad)
    with in_float32([param, state1], [] if state2 is None else [state2]) as ([weight, state1], second):
        if name == "adam":  # bitsandbytes' Adam decouples its weight decay too
            fused_adam([weight], [grad], [state1], second, config, step, decoupled=True)
        elif name == "ademamix":
            fast, slow = state1[0].lerp_(grad, 1 - betas[0]), state1[1].lerp_(grad, 1 - betas[2])
            squares = second[0].lerp_(grad.square(), 1 - betas[1]) / (1 - betas[1] ** step)
            direction = (fast / (1 - betas[0] ** step)).add_(slow, alpha=config["alpha"])
            weight.mul_(1 - lr * decay).addcdiv_(direction, squares.sqrt_().add_(eps), value=-lr)
        elif name == "lion":
            weight.mul_(1 - lr * decay).sub_(state1.lerp(grad, 1 - betas[0]).sign_(), alpha=lr)
            state1.lerp_(grad, 1 - betas[1])
        elif name == "momentum":
            weight.sub_(state1.mul_(betas[0]).add_(grad).add_(weight, alpha=decay), alpha=lr)
        else:
            grad = grad.add(weight, alpha=decay)
            squares = state1.lerp_(grad.square(), 1 - betas[0]) if name == "rmsprop" else state1.addcmul_(grad, grad)
            weight.addcdiv_(grad, squares.sqrt().add_(eps), value=-lr)
