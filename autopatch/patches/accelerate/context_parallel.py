"""Makes accelerate count each context-parallel group as one process. Its main process is still rank 0 alone."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from autopatch.base.types import Function
from autopatch.patches import context, cp_group


class _GroupView:
    """A view of accelerate's state in which ``num_processes`` and ``process_index`` count groups, not ranks."""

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
    """A process index of 0 that compares unequal to 0.

    It is for the other ranks of the first group: they take that group's slice of a batch, but only rank 0 reads the
    data.
    """

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return False

    def __ne__(self, other: object) -> bool:
        return True


def count_groups(original: Function) -> Function:
    """Makes ``Accelerator.num_processes`` or ``process_index`` count groups."""

    @wraps(original)
    def getter(self: Any) -> Any:
        return getattr(_GroupView(self.state), original.__name__)

    return getter


def last_rank(original: Function) -> Function:
    """Keeps ``Accelerator.is_last_process`` true on the job's last rank only."""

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
        size_and_rank = cp_group.as_data_parallel(given.get("num_processes"), given.get("process_index"))
        given["num_processes"], given["process_index"] = size_and_rank
        return original(*call.args, **call.kwargs)

    return prepare_data_loader


def dispatch_to_groups(original: Function) -> Function:
    """Makes ``DataLoaderDispatcher``, whose rank 0 reads for all, give the ranks of a group the same slice."""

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
    """Makes ``AcceleratedScheduler.step`` advance once for each group, and not once for each rank."""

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
                AcceleratorState()  # copies the restored count from PartialState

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
    def first_of_each_group(gathered: torch.Tensor) -> torch.Tensor:
        by_rank: torch.Tensor = gathered.unflatten(0, (cp_group.world_size(), len(gathered) // cp_group.world_size()))
        return by_rank[:: context.cp_size()].flatten(0, 1)

    @wraps(original)
    def _gpu_gather(*args: Any, **kwargs: Any) -> Any:
        from accelerate.utils import recursively_apply

        return recursively_apply(first_of_each_group, original(*args, **kwargs))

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
