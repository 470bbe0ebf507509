"""Groups and samplers under ``--cp``."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

from autopatch.patches import peers
from autopatch.patches.arguments import Function


def make_groups(original: Function) -> Function:
    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        peers.group()
        return result

    return init_process_group


def same_samples_for_peers(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        given["num_replicas"], given["rank"] = peers.as_data_parallel(given.get("num_replicas"), given.get("rank"))
        original(*call.args, **call.kwargs)

    return __init__
