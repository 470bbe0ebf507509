"""Which gradients a data-parallel wrapper is sure to average over a group, before anything can read them."""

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
    is_armed: bool = False  # it averages in the first backward after a forward pass outside no_sync


_reducers: WeakKeyDictionary[DistributedDataParallel, _Reducer] = WeakKeyDictionary()
_fsdp_ranks = WeakTensorKeyDictionary()


def note_ddp(original: Function) -> Function:
    @wraps(original)
    def _build_parameters_for_reducer(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _reducers[self] = _Reducer(result[0])
        return result

    return _build_parameters_for_reducer


def note_fsdp(original: Function) -> Function:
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
    """Those around one call of a model."""

    def __init__(self, group: Any) -> None:
        self._peers = frozenset(dist.get_process_group_ranks(group))
        self._left: set[int] = set()
        self._reducer = None
        ddp = DistributedDataParallel._get_active_ddp_module()
        self.has_ddp = ddp is not None and self._peers <= set(dist.get_process_group_ranks(ddp.process_group))
        if self.has_ddp and torch.is_grad_enabled() and (reducer := _reducers.get(ddp)):
            is_linear = all(getattr(hook, "__module__", "") == _LINEAR_HOOKS for hook, _ in ddp._comm_hooks)
            self._reducer, reducer.is_armed = reducer, is_linear and ddp.require_backward_grad_sync

    def reservations(self) -> list[int] | None:
        """As backward starts: the places of the parameters that must not be left to DDP. None stands for all."""
        reducer = self._reducer
        # A checkpoint is valid unless the gradients were asked for by autograd.grad or by inputs=.
        if reducer is None or not reducer.is_armed or not torch.autograd._is_checkpoint_valid():
            return None
        return [index for index, parameter in enumerate(reducer.parameters) if _has_hooks(parameter)]

    def start_backward(self, of_each_rank: list[list[int] | None]) -> None:
        if (reducer := self._reducer) is None:
            return
        self._left = set()
        if None not in of_each_rank:
            reserved = {index for indices in of_each_rank for index in indices or ()}
            self._left = {id(x) for index, x in enumerate(reducer.parameters) if index not in reserved}

        def finish() -> None:
            self._left, reducer.is_armed = set(), False

        torch.autograd.Variable._execution_engine.queue_callback(finish)

    def is_left(self, leaf: Tensor) -> bool:
        if id(leaf) in self._left:
            return True
        # A script never holds the whole parameters that FSDP2 and ZeRO-3 compute with.
        if hasattr(leaf, "ds_process_group"):
            return self._peers <= set(dist.get_process_group_ranks(leaf.ds_process_group or dist.group.WORLD))
        return bool(self._peers <= _fsdp_ranks.get(leaf, frozenset()))
