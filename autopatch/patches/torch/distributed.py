"""Maps NCCL and CUDA devices in process groups and DDP, and works round gloo's limits."""

from __future__ import annotations

import atexit
import glob
import time
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.arguments import editing
from autopatch.patches.torch.names import map_backend, map_keeping_type

_SLEEP_SECONDS = 0.05
_TIMEOUT_SECONDS = 5.0


def process_group(original: Function) -> Function:
    target = context.device()
    return editing(
        original,
        backend=partial(map_backend, target=target),
        # device_id only makes NCCL start early. A job bound to an NPU could create no gloo group, which Megatron needs.
        device_id=lambda _device: None,
        pg_options=lambda options: None if "NCCL" in type(options).__qualname__ else options,
    )


def device_ids(original: Function) -> Function:
    target = context.device()

    def map_one(device: Any) -> Any:
        return None if target == "cpu" else map_keeping_type(device, target)

    def map_all(devices: Any) -> Any:
        return None if target == "cpu" or devices is None else list(map(map_one, devices))

    return editing(original, device_ids=map_all, output_device=map_one)


def gather_uneven(original: Function) -> Function:
    """Lets ``all_gather`` take tensors whose shapes differ between ranks, as NCCL does."""

    @wraps(original)
    def all_gather(tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False, **kwargs: Any) -> Any:
        import torch.distributed as dist

        if len({part.shape for part in tensor_list}) < 2 or dist.get_rank(group) < 0:
            return original(tensor_list, tensor, group, async_op, **kwargs)
        # One broadcast from each rank, as NCCL does it.
        for rank, part in zip(dist.get_process_group_ranks(group or dist.group.WORLD), tensor_list, strict=True):
            received = (tensor if rank == dist.get_rank() else part).detach().contiguous()
            dist.broadcast(received, rank, group)
            part.detach().copy_(received)
        return dist.barrier(group, async_op=True) if async_op else None

    return all_gather


def let_gloo_finish(original: Function) -> Function:
    @wraps(original)
    def destroy_process_group(*args: Any, **kwargs: Any) -> Any:
        _wait_for_gloo_workers()
        return original(*args, **kwargs)

    return destroy_process_group


def let_gloo_finish_at_exit(original: Function) -> Function:
    @wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        atexit.unregister(_wait_for_gloo_workers)
        atexit.register(_wait_for_gloo_workers)
        return original(*args, **kwargs)

    return init_process_group


def _wait_for_gloo_workers() -> None:
    """Sleeps until gloo's worker threads are idle, or the timeout passes.

    A worker needs the GIL to free the last collective's tensors. If the main thread joins it, or finalises Python,
    before then, the process hangs or aborts. Sleeping releases the GIL; on a busy machine one sleep may not be enough.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    time.sleep(_SLEEP_SECONDS)
    while _a_worker_is_runnable() and time.monotonic() < deadline:
        time.sleep(_SLEEP_SECONDS)


def _a_worker_is_runnable() -> bool:
    for path in glob.glob("/proc/self/task/*/stat"):
        with suppress(OSError), open(path) as file:
            if "(pt_gloo_runloop) R" in file.read():
                return True
    return False
