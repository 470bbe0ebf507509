"""Fixes faults of single Megatron releases, some of which appear only with a certain torch or Python."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function


def in_torch_format(original: Function) -> Function:
    """Passes torch's ``_write_item`` the ``serialization_format`` that Megatron leaves out."""
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    @wraps(original)
    def _write_item(*args: Any, **kwargs: Any) -> Any:
        default = {"serialization_format": SerializationFormat.TORCH_SAVE} if len(args) < 6 else {}
        return original(*args, **{**default, **kwargs})

    return _write_item


def paths_by_their_public_name(original: Function) -> Function:
    """Lets the checkpoint unpickler find pathlib's classes under ``pathlib._local``, their module in Python 3.13."""

    @wraps(original)
    def find_class(self: Any, module: str, name: str) -> Any:
        return original(self, "pathlib" if module == "pathlib._local" else module, name)

    return find_class


def unless_there_are_none(original: Function) -> Function:
    """Skips ``quantize_param_shard`` for an empty list, on which it raises without Transformer Engine."""

    @wraps(original)
    def quantize_param_shard(model_params: Any, *args: Any, **kwargs: Any) -> Any:
        return original(model_params, *args, **kwargs) if model_params else None

    return quantize_param_shard
