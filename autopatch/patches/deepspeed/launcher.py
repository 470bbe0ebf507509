"""Lets the ``deepspeed`` command choose its ranks as it does on a machine with GPUs."""

from __future__ import annotations

import os
import re
from functools import wraps
from typing import Any

from autopatch.base.types import Function


def enough_slots(original: Function) -> Function:
    """Gives the local machine every slot that ``--include`` names, as each is only a process on the CPU."""

    @wraps(original)
    def parse_inclusion_exclusion(resource_pool: Any, inclusion: str, *args: Any, **kwargs: Any) -> Any:
        named = re.search(r"(?:^|@)localhost:([\d,]+)", inclusion)
        if named and "localhost" in resource_pool:
            slots = max(map(int, re.findall(r"\d+", named[1])), default=0) + 1
            resource_pool = {**resource_pool, "localhost": max(slots, resource_pool["localhost"])}
        return original(resource_pool, inclusion, *args, **kwargs)

    return parse_inclusion_exclusion


def with_local_world_size(original: Function) -> Function:
    """Sets the variable from which a rank on the CPU learns its ``torch.cuda.device_count()``."""

    @wraps(original)
    def set_visible_devices_envs(self: Any, current_env: dict[str, str], local_accelerator_ids: Any) -> Any:
        current_env["LOCAL_WORLD_SIZE"] = str(len(local_accelerator_ids))
        return original(self, current_env, local_accelerator_ids)

    return set_visible_devices_envs


def device_count(self: Any) -> int:
    from autopatch.patches.torch.cpu import cpu_runtime

    return max(cpu_runtime.device_count(), int(os.environ.get("LOCAL_SIZE", 0)))


def with_our_options(prefixes: list[str]) -> list[str]:
    return [*prefixes, "AUTOPATCH"]
