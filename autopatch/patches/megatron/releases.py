"""Faults of single releases of Megatron, some only beside a certain torch or Python."""

from __future__ import annotations

from functools import wraps
from typing import Any

from autopatch.base.types import Function


def in_torch_format(original: Function) -> Function:
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    @wraps(original)
    def _write_item(*args: Any, **kwargs: Any) -> Any:
        default = {"serialization_format": SerializationFormat.TORCH_SAVE} if len(args) < 6 else {}
        return original(*args, **{**default, **kwargs})

    return _write_item


def paths_by_their_public_name(original: Function) -> Function:
    @wraps(original)
    def find_class(self: Any, module: str, name: str) -> Any:
        return original(self, "pathlib" if module == "pathlib._local" else module, name)

    return find_class


def unless_there_are_none(original: Function) -> Function:
    @wraps(original)
    def quantize_param_shard(model_params: Any, *args: Any, **kwargs: Any) -> Any:
        return original(model_params, *args, **kwargs) if model_params else None

    return quantize_param_shard
