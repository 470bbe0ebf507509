"""Answers a script that refers to NCCL by name: its class, its version and ``get_backend() == "nccl"``."""

from __future__ import annotations

from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.torch import callers

# The first release with bfloat16, AVG and PREMUL_SUM, which is what scripts test the version for.
_VERSION = (2, 11, 4)


def _backend_class() -> Any:
    if context.device() == "cpu":
        return torch.distributed.ProcessGroupGloo
    import torch_npu

    return torch_npu._C._distributed_c10d.ProcessGroupHCCL


class _Backend(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _backend_class())


class ProcessGroupNCCL(metaclass=_Backend):
    """Stands for the back end that "nccl" is mapped to."""

    class Options:
        """Accepts NCCL's options and ignores them, as they only tune its kernels and streams."""

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream = is_high_priority_stream
            self.config = SimpleNamespace()

    def __new__(cls, store: Any, rank: int, size: int, options: Any = None) -> Any:
        return _backend_class()(store, rank, size)


def version(original: Function) -> Function:
    called_by_script = callers.script_test()

    @wraps(original)
    def answer() -> Any:
        return _VERSION if called_by_script() else original()

    return answer


class _AlsoNccl(str):
    """The string "hccl", which also compares equal to "nccl"."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in ("hccl", "nccl")

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("hccl",)


def backend_name(original: Function) -> Function:
    called_by_script = callers.script_test()

    @wraps(original)
    def get_backend(*args: Any, **kwargs: Any) -> Any:
        name = original(*args, **kwargs)
        return _AlsoNccl(name) if name == "hccl" and called_by_script() else name

    return get_backend
