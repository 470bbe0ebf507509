"""Runs DeepSpeed's two Adam operators on torch's fused kernel. Its optimizer classes and their state stay."""

from __future__ import annotations

from collections.abc import Sequence
from functools import wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.float32_updates import LATE_STEP, fused_adam, in_float32, precise


@torch.no_grad()
def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor | None,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    adam_w_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Updates parameters and moments in place, in float32. The lists are gradients, parameters and the two moments."""
    grads, *updated = tensor_lists
    group = {"lr": lr, "betas": (beta1, beta2), "eps": eps, "weight_decay": weight_decay}
    with in_float32(*updated) as (params, exp_avgs, exp_avg_sqs):
        count = step if bias_correction else LATE_STEP
        fused_adam(params, list(map(precise, grads)), exp_avgs, exp_avg_sqs, group, count, bool(adam_w_mode))


def load_fused_adam(self: Any, verbose: bool = True) -> SimpleNamespace:
    return SimpleNamespace(multi_tensor_adam=multi_tensor_adam)


class _HostAdam:
    """Has the functions of the compiled ``cpu_adam`` module that ZeRO-Offload calls."""

    def __init__(self) -> None:
        self._is_adamw: dict[int, bool] = {}

    def create_adam(
        self, key: int, lr: float, beta1: float, beta2: float, eps: float, decay: float, adamw_mode: bool, log: bool
    ) -> None:
        self._is_adamw[key] = adamw_mode

    def destroy_adam(self, key: int) -> None:
        self._is_adamw.pop(key, None)

    def adam_update(
        self,
        key: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
    ) -> None:
        lists = [[grad], [param], [exp_avg], [exp_avg_sq]]
        multi_tensor_adam(
            0, None, lists, lr, beta1, beta2, eps, step, self._is_adamw[key], bias_correction, weight_decay
        )

    def adam_copy_supported(self) -> bool:
        return False

    adam_grad_scale_supported = adam_copy_supported

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise context.refusal(
            f"device-deepspeed.offload-{context.device()}",
            f"{name} needs DeepSpeed's compiled cpu_adam. `ds_report` says what it lacks.",
        )


def compiled_or_torch(original: Function) -> Function:
    """Wraps the builder of ``cpu_adam`` to fall back on torch's kernel if the operator does not compile."""
    fallback: list[_HostAdam] = []

    @wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        if not fallback:
            try:
                return original(*args, **kwargs)
            except (RuntimeError, ImportError, OSError) as error:
                cause = str(error).strip().partition("\n")[0][:200]
                context.warn(f"DeepSpeed cannot build cpu_adam ({cause}). The offloaded optimizer uses torch's Adam.")
                fallback.append(_HostAdam())
        return fallback[0]

    return load
