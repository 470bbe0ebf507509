"""Process groups, meshes and DDP that were asked for with NCCL and CUDA devices."""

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

_HANDOVER_SECONDS = 0.05
_MOST_SECONDS = 5.0


def process_group(original: Function) -> Function:
    target = context.device()
    return editing(
        original,
        backend=partial(map_backend, target=target),
        # It only makes NCCL start early. A job that is bound to an NPU could make no gloo group, as Megatron does.
        device_id=lambda _device: None,
        pg_options=lambda options: None if "NCCL" in type(options).__qualname__ else options,
    )


def device_ids(original: Function) -> Function:
    target = context.device()

    def one(device: Any) -> Any:
        return None if target == "cpu" else map_keeping_type(device, target)

    def many(devices: Any) -> Any:
        return None if target == "cpu" or devices is None else list(map(one, devices))

    return editing(original, device_ids=many, output_device=one)


def gather_uneven(original: Function) -> Function:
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
    """A gloo worker needs the GIL to drop the last collective's tensors.

    If the main thread joins it, or finalises Python, before it has had the GIL, the process hangs or
    aborts. Sleeping hands the GIL over; on a busy machine the worker may need longer to be scheduled.
    """
    deadline = time.monotonic() + _MOST_SECONDS
    time.sleep(_HANDOVER_SECONDS)
    while _a_worker_is_runnable() and time.monotonic() < deadline:
        time.sleep(_HANDOVER_SECONDS)


def _a_worker_is_runnable() -> bool:
    for path in glob.glob("/proc/self/task/*/stat"):
        with suppress(OSError), open(path) as file:
            if "(pt_gloo_runloop) R" in file.read():
                return True
    return False
