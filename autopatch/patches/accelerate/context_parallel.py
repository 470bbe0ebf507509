"""Under ``--cp``, accelerate counts each group of ranks as one process. Its main process is still rank 0 alone."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from autopatch.base.types import Function
from autopatch.patches import context, cp_group


class _GroupView:
    """accelerate's state, as a job with one rank for each group would have it."""

    def __init__(self, state: Any, *, only_rank_0_is_first: bool = False) -> None:
        self._state = state
        self.num_processes, self.process_index = cp_group.as_data_parallel(state.num_processes, state.process_index)
        if only_rank_0_is_first and state.process_index and not self.process_index:
            self.process_index = _NotTheFirst(0)

    def __getattr__(self, name: str) -> Any:
        if name == "_state":  # while it is copied or unpickled
            raise AttributeError(name)
        return getattr(self._state, name)


class _NotTheFirst(int):
    """The index 0 of a rank that takes the first group's slice, but does not read the data."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return False

    def __ne__(self, other: object) -> bool:
        return True


def of_groups(original: Function) -> Function:
    @wraps(original)
    def getter(self: Any) -> Any:
        return getattr(_GroupView(self.state), original.__name__)

    return getter


def last_rank(original: Function) -> Function:
    @wraps(original)
    def is_last_process(self: Any) -> bool:
        return bool(self.state.process_index == self.state.num_processes - 1)

    return is_last_process


def loader_for_groups(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def prepare_data_loader(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        if given.get("torch_device_mesh"):
            cause = "accelerate's own parallelism_config cannot be combined with --cp. Use one of the two."
            raise context.refusal("context-parallel-accelerate.loader", cause)
        seat = cp_group.as_data_parallel(given.get("num_processes"), given.get("process_index"))
        given["num_processes"], given["process_index"] = seat
        return original(*call.args, **call.kwargs)

    return prepare_data_loader


def dispatch_to_groups(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.state = _GroupView(self.state, only_rank_0_is_first=True)

    return __init__


def split_between_groups(original: Function) -> Function:
    @wraps(original)
    def split_between_processes(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original(_GroupView(self), *args, **kwargs)

    return split_between_processes


def step_for_each_group(original: Function) -> Function:
    @wraps(original)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        from accelerate.state import AcceleratorState, PartialState

        state = PartialState()
        count, state.num_processes = state.num_processes, _GroupView(state).num_processes
        try:
            return original(self, *args, **kwargs)
        finally:
            state.num_processes = count
            if AcceleratorState._shared_state:
                AcceleratorState()  # copies it again

    return step


def seed_for_each_group(original: Function) -> Function:
    @wraps(original)
    def set_seed(seed: int, device_specific: bool = False, *args: Any, **kwargs: Any) -> Any:
        from accelerate.state import AcceleratorState

        offset = _GroupView(AcceleratorState()).process_index if device_specific else 0
        return original(seed + offset, False, *args, **kwargs)

    return set_seed


def _is_first_of_its_group() -> bool:
    return not dist.is_initialized() or dist.get_rank() % context.cp_size() == 0


def gather_each_group_once(original: Function) -> Function:
    def without_peers(gathered: torch.Tensor) -> torch.Tensor:
        by_rank = gathered.unflatten(0, (cp_group.world_size(), len(gathered) // cp_group.world_size()))
        return by_rank[:: context.cp_size()].flatten(0, 1)

    @wraps(original)
    def _gpu_gather(*args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import recursively_apply

        return recursively_apply(without_peers, original(*args, **kwargs))

    return _gpu_gather


def gather_objects_once(original: Function) -> Function:
    @wraps(original)
    def _gpu_gather_object(object: Any) -> Any:
        return original(object if _is_first_of_its_group() else [])

    return _gpu_gather_object


def sum_each_group_once(original: Function) -> Function:
    @wraps(original)
    def reduce(tensor: Any, reduction: str = "mean", *args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import recursively_apply

        if reduction not in ("mean", "max") and not _is_first_of_its_group():
            tensor = recursively_apply(torch.zeros_like, tensor)
        return original(tensor, reduction, *args, **kwargs)

    return reduce
