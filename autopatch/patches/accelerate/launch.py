"""Lets ``PartialState`` start under any launcher, and on a back end whose device is already set."""

from __future__ import annotations

import os
import sys
from functools import wraps
from typing import Any

import torch

from autopatch.base import process
from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.accelerate import launchers


def find_local_rank(original: Function) -> Function:
    """Sets torchrun's environment variables from another launcher's, before accelerate reads them."""

    @wraps(original)
    def _prepare_backend(*args: Any, **kwargs: Any) -> Any:
        # A rank's child process inherits the launcher's variables, and must not join the job as that rank.
        if not process.is_worker() and (found := launchers.missing_variables(os.environ)):
            _check_rendezvous({**os.environ, **found})
            os.environ.update(found)
            # Its child processes recognise it by its rank and local rank, which are set only now.
            process.mark_as_training_process()
            context.note("accelerate gets " + ", ".join(f"{name}={value}" for name, value in found.items()))
        return original(*args, **kwargs)

    return _prepare_backend


def _check_rendezvous(variables: dict[str, str]) -> None:
    """Raises if the rendezvous of ``init_process_group`` would lack the rank or the master's address."""
    if context.adapter() or torch.distributed.is_initialized() or torch.distributed.is_mpi_available():
        return
    advice = {"RANK": "Give msrun --node_rank.", "MASTER_ADDR": "Set MASTER_ADDR to the host of rank 0."}
    for name in advice:
        if not variables.get(name):
            raise context.refusal("compat-launch.local-rank", f"the launcher does not tell {name}. {advice[name]}")


def keep_the_device(original: Function) -> Function:
    @wraps(original)
    def set_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device is None:
            self.device = _started_device(self)  # with one, the original leaves the back end alone
        return original(self, *args, **kwargs)

    return set_device


def _started_device(state: Any) -> torch.device | None:
    """Returns this rank's device if the back end has already started on it, or else None."""
    kind = {"MULTI_NPU": "npu", "MULTI_GPU": "cuda"}.get(state.distributed_type.name)
    if kind is None:
        return None
    if context.adapter():
        return torch.device(f"{kind}:{state.local_process_index}") if _has_mindspore_started() else None
    module = getattr(torch, kind)
    # torch can switch devices, and must if it is on another, or every rank would stay on the first card.
    index = state.local_process_index % module.device_count()
    return torch.device(kind, index) if module.is_initialized() and module.current_device() == index else None


def _has_mindspore_started() -> bool:
    """Says whether MindSpore's device is set or its runtime is up. ``mindspore.set_device`` raises in either case."""
    mindspore = sys.modules["mindspore"]
    native = mindspore._c_expression
    runtime = native.DeviceContextManager.get_instance().get_device_context(mindspore.get_context("device_target"))
    return bool(native.DeviceManagerConf.get_instance().is_device_enable() or (runtime and runtime.initialized()))
