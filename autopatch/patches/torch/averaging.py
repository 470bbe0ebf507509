"""Finds the gradients that DDP, FSDP2 or ZeRO-3 will average, so that context parallelism need not average them too."""

from __future__ import annotations

from dataclasses import dataclass
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakTensorKeyDictionary

from autopatch.base.types import Function

_LINEAR_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"


@dataclass
class _Reducer:
    parameters: list[Tensor]  # those that were trainable when the model was wrapped
    will_average: bool = False  # DDP averages in the first backward after a forward pass outside no_sync


_reducers: WeakKeyDictionary[DistributedDataParallel, _Reducer] = WeakKeyDictionary()
_fsdp_ranks = WeakTensorKeyDictionary()


def note_ddp(original: Function) -> Function:
    """Records which parameters a ``DistributedDataParallel`` reduces."""

    @wraps(original)
    def _ddp_init_helper(self: DistributedDataParallel, parameters: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        _reducers[self] = _Reducer(parameters)
        return original(self, parameters, *args, **kwargs)

    return _ddp_init_helper


def note_fsdp(original: Function) -> Function:
    """Records the ranks over which FSDP2 reduces each unsharded parameter."""

    @wraps(original)
    def init_unsharded_param(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not torch.compiler.is_compiling() and self._unsharded_param not in _fsdp_ranks:
            _fsdp_ranks[self._unsharded_param] = frozenset(self.mesh_info.mesh.mesh.flatten().tolist())
        return result

    return init_unsharded_param


def _has_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


class Wrappers:
    """Says, for one forward pass, which gradients DDP, FSDP2 or ZeRO-3 will average over all ranks of ``group``."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group_ranks = frozenset(dist.get_process_group_ranks(group))
        self._left_to_ddp: set[int] = set()
        self._reducer = None
        ddp = DistributedDataParallel._get_active_ddp_module()
        self.has_ddp = ddp is not None and self._group_ranks <= set(dist.get_process_group_ranks(ddp.process_group))
        if self.has_ddp and torch.is_grad_enabled() and (reducer := _reducers.get(ddp)):
            is_linear = all(getattr(hook, "__module__", "") == _LINEAR_HOOKS for hook, _ in ddp._comm_hooks)
            self._reducer, reducer.will_average = reducer, is_linear and ddp.require_backward_grad_sync

    def hooked_parameters(self) -> list[int] | None:
        """Returns the indices of the parameters whose gradients cannot wait for DDP's average, or None for all.

        Call it as backward starts. A parameter with a hook cannot wait, as the hook would see a partial gradient.
        """
        reducer = self._reducer
        # _is_checkpoint_valid() is false under autograd.grad() and backward(inputs=...), which bypass DDP.
        if reducer is None or not reducer.will_average or not torch.autograd._is_checkpoint_valid():
            return None
        return [index for index, parameter in enumerate(reducer.parameters) if _has_hooks(parameter)]

    def start_backward(self, hooked_parameters: list[list[int] | None]) -> None:
        """Leaves to DDP, for this backward pass, each parameter that is in no rank's ``hooked_parameters()``."""
        if (reducer := self._reducer) is None:
            return
        self._left_to_ddp = set()
        if None not in hooked_parameters:
            reserved = {index for indices in hooked_parameters for index in indices or ()}
            self._left_to_ddp = {id(x) for index, x in enumerate(reducer.parameters) if index not in reserved}

        def finish() -> None:
            self._left_to_ddp, reducer.will_average = set(), False

        torch.autograd.Variable._execution_engine.queue_callback(finish)

    def is_averaged_elsewhere(self, leaf: Tensor) -> bool:
        """Says whether this leaf's gradient can be left to a wrapper, which will average it over the group."""
        if id(leaf) in self._left_to_ddp:
            return True
        # FSDP2 and ZeRO-3 compute with gathered parameters that a script never holds, so it cannot hook them.
        if hasattr(leaf, "ds_process_group"):
            return self._group_ranks <= set(dist.get_process_group_ranks(leaf.ds_process_group or dist.group.WORLD))
        return bool(self._group_ranks <= _fsdp_ranks.get(leaf, frozenset()))
