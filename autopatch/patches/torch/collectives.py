"""Emulates the dtypes and reductions of collectives that NCCL has and HCCL or gloo lacks.

The patches wrap the methods of ``ProcessGroup``, through which all of ``torch.distributed``'s functions go.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import context

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_IN_HCCL = {*_INTEGER_OF_SIZE.values(), torch.float16, torch.bfloat16, torch.float32}
# torch_npu reduces these as int32, but not in a reduce-scatter.
_WIDENED = {torch.bool, torch.uint8}
_IN_GLOO = _IN_HCCL - {torch.int16} | _WIDENED | {torch.float64}
_GLOO_IS_RECENT = torch.__version__ >= "2.9"  # before, it has no AVG, and a reduce-scatter only sums one tensor
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add, "AVG": torch.add, "PREMUL_SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum,
    "MAX": torch.maximum, "BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor,
}  # fmt: skip


def _bits(tensor: Tensor) -> Tensor:
    """Returns a view of the tensor's memory as integers of the same size."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.detach().view(_INTEGER_OF_SIZE[real.element_size()])


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach()[..., None].view(torch.int8)


def _sendable(value: Any) -> Any:
    """Views the tensors in an argument as integers, where the back end cannot send their dtype."""
    if isinstance(value, Tensor):
        is_lacking = value.dtype not in _IN_HCCL and value.dtype not in _WIDENED
        if value.is_cpu:
            is_lacking = context.device() == "cpu" and value.dtype not in _IN_GLOO
            return _bytes(value) if is_lacking and type(value) is Tensor and value.is_contiguous() else value
        return _bits(value) if is_lacking and value.device.type == "npu" else value
    if isinstance(value, dist.P2POp) and (bits := _sendable(value.tensor)) is not value.tensor:
        copy = object.__new__(dist.P2POp)
        vars(copy).update(vars(value), tensor=bits)
        return copy
    return [_sendable(item) for item in value] if isinstance(value, list) else value


def as_integers(original: Function) -> Function:
    """Wraps a collective that only moves values, so that dtypes which the back end lacks travel as integers."""

    @wraps(original)
    def collective(*args: Any, **kwargs: Any) -> Any:
        return original(*map(_sendable, args), **{name: _sendable(value) for name, value in kwargs.items()})

    return collective


class _Reduction(NamedTuple):
    name: str  # of the ReduceOp
    factor: Tensor | float | None  # what PREMUL_SUM multiplies this rank's input by
    root: int | None  # the destination rank of a reduce

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> _Reduction:
        """Parses a collective's non-tensor arguments: an options object, or the root rank and the ``ReduceOp``."""
        op: Any  # a ReduceOp or a RedOpType
        op, root = dist.ReduceOp.SUM, None
        for value in arguments:
            op, root = getattr(value, "reduceOp", op), getattr(value, "rootRank", root)
            op = value if isinstance(value, (dist.ReduceOp, dist.ReduceOp.RedOpType)) else op
            root = value if type(value) is int else root
        state: Any = op.__getstate__() if isinstance(op, dist.ReduceOp) else (op, None)
        kind, factor = state
        return cls(dist.ReduceOp.RedOpType(int(kind)).name, factor, root)

    def is_in_gloo(self, dtype: torch.dtype) -> bool:
        if self.name == "AVG":
            return dtype in _IN_GLOO and dtype.is_floating_point and _GLOO_IS_RECENT
        return self.name != "PREMUL_SUM" and dtype in _IN_GLOO

    def is_in_hccl(self, dtype: torch.dtype, scatters: bool) -> bool:
        if self.name in ("BAND", "BOR", "BXOR") or isinstance(self.factor, Tensor):  # torch_npu reads only a number
            return False
        if self.name == "PRODUCT" and dtype in (torch.int16, torch.bfloat16):
            return False
        if self.name == "AVG" and not dtype.is_floating_point:
            return False
        return dtype in _IN_HCCL or (dtype in _WIDENED and not scatters)

    def reduce(self, parts: Tensor) -> Tensor:
        """Reduces a CPU tensor from [world_size, n] to [n], in rank order."""
        dtype, combine = parts.dtype, _COMBINE[self.name]
        sign = 0
        if dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has no arithmetic on these
            sign = -(2**63) if dtype == torch.uint64 and self.name in ("MIN", "MAX") else 0  # keeps their order
            parts = parts.to(torch.int64) ^ sign
        elif dtype.is_floating_point and dtype.itemsize < 4:
            parts = parts.float()
        result: Tensor = functools.reduce(combine, parts)
        if self.name == "AVG" and (dtype.is_floating_point or dtype.is_complex):
            result = result / len(parts)
        elif self.name == "AVG":
            result = _integer_mean(result, len(parts), dtype)
        return (result ^ sign if sign else result).to(dtype)


def _integer_mean(total: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Divides an integer sum as NCCL does: the sum wraps around in its dtype, and the quotient is truncated."""
    if dtype == torch.uint64:
        return torch.tensor([value // count for value in total.to(dtype).tolist()], dtype=dtype, device="cpu")
    return total.to(dtype).long().div(count, rounding_mode="trunc")


def reduce_exactly(original: Function) -> Function:
    """Wraps an all-reduce, reduce or reduce-scatter to give NCCL's result, on the host if the back end cannot."""
    scatters = "scatter" in original.__name__
    num_tensor_args = 2 if scatters else 1  # the outputs come first, then the inputs

    target = context.device()

    @wraps(original)
    def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        outputs = _as_list(args[0]) if len(args) >= num_tensor_args else []
        if not outputs or outputs[0].device.type != target or outputs[0].is_sparse:
            return original(group, *args, **kwargs)
        reduction = _Reduction.of([*args[num_tensor_args:], *kwargs.values()])
        keeps_input = scatters or reduction.root not in (None, group.rank())
        is_old_scatter = scatters and (original.__name__ == "reduce_scatter" or reduction.name != "SUM")
        is_in_gloo = target == "cpu" and (_GLOO_IS_RECENT or not is_old_scatter)
        if is_in_gloo and all(reduction.is_in_gloo(output.dtype) and output.is_contiguous() for output in outputs):
            if keeps_input and not scatters:  # gloo's reduce overwrites the tensor on every rank
                args = (_cloned(args[0]), *args[1:])
            return original(group, *args, **kwargs)
        if target == "npu" and all(reduction.is_in_hccl(output.dtype, scatters) for output in outputs):
            if reduction.name == "PREMUL_SUM" or (reduction.name == "AVG" and not scatters):
                # torch_npu scales in place, even a tensor that NCCL only reads.
                args = (
                    (*args[: num_tensor_args - 1], _cloned(args[num_tensor_args - 1]), *args[num_tensor_args:])
                    if keeps_input
                    else args
                )
            return original(group, *args, **kwargs)
        for output, pieces in zip(outputs, _inputs(args[num_tensor_args - 1], group.size(), scatters), strict=True):
            results = _reduce_on_host(group, pieces, reduction)
            if scatters or not keeps_input:
                _bits(output).copy_(_bits(results[group.rank() if scatters else 0].view(output.shape)))
        return completed_work(outputs)

    return collective


def _as_list(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _cloned(tensors: Any) -> Any:
    return tensors.clone() if isinstance(tensors, Tensor) else [_cloned(item) for item in tensors]


def _inputs(given: Any, world_size: int, scatters: bool) -> Iterator[list[Tensor]]:
    """Yields this rank's input for each output, as a list: one piece for each rank in a reduce-scatter, else one."""
    for tensors in _as_list(given):
        if not isinstance(tensors, Tensor):
            yield list(tensors)
        else:
            yield list(tensors.reshape(world_size, -1)) if scatters else [tensors]


def _reduce_on_host(group: dist.ProcessGroup, pieces: list[Tensor], reduction: _Reduction) -> Sequence[Tensor]:
    """All-gathers the pieces as integers and reduces them on the CPU. It is exact, and costs two host syncs."""
    if reduction.factor is not None:
        pieces = [piece * reduction.factor for piece in pieces]
    local = torch.cat([_bits(piece).reshape(-1) for piece in pieces])
    gathered = local.new_empty(group.size() * len(local))
    if len(local):
        group._allgather_base(gathered, local).wait()
    parts = gathered.cpu().view(pieces[0].dtype).view(group.size(), sum(piece.numel() for piece in pieces))
    return list(reduction.reduce(parts).split([piece.numel() for piece in pieces]))


def completed_work(outputs: list[Tensor]) -> dist.Work:
    """Returns the ``async_op`` handle of a collective that has already finished."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(outputs)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined, no-any-return]
