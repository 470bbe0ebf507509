"""Collectives on the dtypes and reductions that NCCL has and HCCL or gloo lacks.

These wrap the methods of ``ProcessGroup``, through which all of ``torch.distributed``'s functions go.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import context

_INTEGER_OF_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REDUCED = {*_INTEGER_OF_WIDTH.values(), torch.float16, torch.bfloat16, torch.float32}
# torch_npu reduces these as int32, but not in a reduce-scatter.
_WIDENED = {torch.bool, torch.uint8}
_IN_GLOO = _REDUCED - {torch.int16} | _WIDENED | {torch.float64}
_GLOO_IS_RECENT = torch.__version__ >= "2.9"  # before, it has no AVG, and a reduce-scatter only sums one tensor
_COMBINE = {
    "SUM": torch.add, "AVG": torch.add, "PREMUL_SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum,
    "MAX": torch.maximum, "BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor,
}  # fmt: skip


def _bits(tensor: Tensor) -> Tensor:
    """The same memory as integers."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.detach().view(_INTEGER_OF_WIDTH[real.element_size()])


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach()[..., None].view(torch.int8)


def _movable(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_lacking = value.dtype not in _REDUCED and value.dtype not in _WIDENED
        if value.is_cpu:
            is_lacking = context.device() == "cpu" and value.dtype not in _IN_GLOO
            return _bytes(value) if is_lacking and type(value) is Tensor and value.is_contiguous() else value
        return _bits(value) if is_lacking and value.device.type == "npu" else value
    if isinstance(value, dist.P2POp) and (bits := _movable(value.tensor)) is not value.tensor:
        twin = object.__new__(dist.P2POp)
        vars(twin).update(vars(value), tensor=bits)
        return twin
    return [_movable(item) for item in value] if isinstance(value, list) else value


def as_integers(original: Function) -> Function:
    """For a collective that only moves values."""

    @wraps(original)
    def collective(*args: Any, **kwargs: Any) -> Any:
        return original(*map(_movable, args), **{name: _movable(value) for name, value in kwargs.items()})

    return collective


class _Reduction(NamedTuple):
    name: str  # of the ReduceOp
    factor: Tensor | float | None  # what PREMUL_SUM multiplies this rank's input by
    root: int | None

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> _Reduction:
        """A method takes either an options object, or the root and the ReduceOp themselves."""
        op, root = dist.ReduceOp.SUM, None
        for value in arguments:
            op, root = getattr(value, "reduceOp", op), getattr(value, "rootRank", root)
            op = value if isinstance(value, (dist.ReduceOp, dist.ReduceOp.RedOpType)) else op
            root = value if type(value) is int else root
        kind, factor = op.__getstate__() if isinstance(op, dist.ReduceOp) else (op, None)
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
        return dtype in _REDUCED or (dtype in _WIDENED and not scatters)

    def of_parts(self, parts: Tensor) -> Tensor:
        """Reduces a CPU tensor of [ranks, n] to [n], in the order of the ranks."""
        dtype, combine = parts.dtype, _COMBINE[self.name]
        sign = 0
        if dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has no arithmetic on these
            sign = -(2**63) if dtype == torch.uint64 and self.name in ("MIN", "MAX") else 0  # keeps their order
            parts = parts.to(torch.int64) ^ sign
        elif dtype.is_floating_point and dtype.itemsize < 4:
            parts = parts.float()
        result = functools.reduce(combine, parts)
        if self.name == "AVG" and (dtype.is_floating_point or dtype.is_complex):
            result = result / len(parts)
        elif self.name == "AVG":
            result = _integer_mean(result, len(parts), dtype)
        return (result ^ sign if sign else result).to(dtype)


def _integer_mean(total: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """As in NCCL, the sum wraps around in its dtype, and the quotient is truncated."""
    if dtype == torch.uint64:
        return torch.tensor([value // count for value in total.to(dtype).tolist()], dtype=dtype, device="cpu")
    return total.to(dtype).long().div(count, rounding_mode="trunc")


def reduce_exactly(original: Function) -> Function:
    """For all-reduce, reduce and reduce-scatter, coalesced or not."""
    scatters = "scatter" in original.__name__
    count = 2 if scatters else 1  # of the arguments that hold tensors: the outputs, and then the inputs

    target = context.device()

    @wraps(original)
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = _listed(args[0]) if len(args) >= count else []
        if not outputs or outputs[0].device.type != target or outputs[0].is_sparse:
            return original(group, *args, **kwargs)
        reduction = _Reduction.of([*args[count:], *kwargs.values()])
        keeps_input = scatters or reduction.root not in (None, group.rank())
        is_old_scatter = scatters and (original.__name__ == "reduce_scatter" or reduction.name != "SUM")
        is_in_gloo = target == "cpu" and (_GLOO_IS_RECENT or not is_old_scatter)
        if is_in_gloo and all(reduction.is_in_gloo(output.dtype) and output.is_contiguous() for output in outputs):
            if keeps_input and not scatters:  # gloo adds up in every rank's tensor
                args = (_cloned(args[0]), *args[1:])
            return original(group, *args, **kwargs)
        if target == "npu" and all(reduction.is_in_hccl(output.dtype, scatters) for output in outputs):
            if reduction.name == "PREMUL_SUM" or (reduction.name == "AVG" and not scatters):
                # torch_npu scales in place, even a tensor that NCCL only reads.
                args = (*args[: count - 1], _cloned(args[count - 1]), *args[count:]) if keeps_input else args
            return original(group, *args, **kwargs)
        for output, pieces in zip(outputs, _inputs(args[count - 1], group.size(), scatters), strict=True):
            results = _on_the_host(group, pieces, reduction)
            if scatters or not keeps_input:
                _bits(output).copy_(_bits(results[group.rank() if scatters else 0].view(output.shape)))
        return finished(outputs)

    return collective


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _cloned(tensors: Any) -> Any:
    return tensors.clone() if isinstance(tensors, Tensor) else [_cloned(item) for item in tensors]


def _inputs(given: Any, ranks: int, scatters: bool) -> Iterator[list[Tensor]]:
    """For each output, the pieces of this rank's input: one for each rank in a reduce-scatter, or else one."""
    for tensors in _listed(given):
        if not isinstance(tensors, Tensor):
            yield list(tensors)
        else:
            yield list(tensors.reshape(ranks, -1)) if scatters else [tensors]


def _on_the_host(group: Any, pieces: list[Tensor], reduction: _Reduction) -> Sequence[Tensor]:
    """Gathers every rank's bits and reduces them on the CPU, which costs two host syncs and loses nothing."""
    if reduction.factor is not None:
        pieces = [piece * reduction.factor for piece in pieces]
    own = torch.cat([_bits(piece).reshape(-1) for piece in pieces])
    gathered = own.new_empty(group.size() * len(own))
    if len(own):
        group._allgather_base(gathered, own).wait()
    parts = gathered.cpu().view(pieces[0].dtype).view(group.size(), sum(piece.numel() for piece in pieces))
    return list(reduction.of_parts(parts).split([piece.numel() for piece in pieces]))


def finished(outputs: list[Tensor]) -> Any:
    """The handle for ``async_op``. The work is done already, so the result is right even if nobody waits."""
    future = torch.futures.Future()
    future.set_result(outputs)
    return torch._C._distributed_c10d._create_work_from_future(future)
