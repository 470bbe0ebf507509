"""Lists the tensors that a part of the autograd graph has saved for backward."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autopatch.kernels.memory.values import Value

Node = Any  # a node of the autograd graph, whose attributes depend on its operator
_UNPACK = methodcaller("get")
# Older releases of torch do not show which saved tensors have hooks, and to read such a tensor is to run its hook.
IS_READABLE = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


class Slot(NamedTuple):
    """One saved tensor of one node."""

    tensor: Tensor
    raw: Any  # torch's SavedTensor, which is valid only while its node is alive

    def replace_by(self, value: Value) -> None:
        """Makes the node let go of its tensor, and ask ``value`` for it in backward."""
        self.raw.register_hooks(lambda _tensor: value, _UNPACK)


Graph = dict[Node, dict[str | int, Slot]]  # each node's slots, by argument name or by index in ``saved_tensors``


def position() -> int:
    """Returns the number that this thread's next autograd node will get."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def since(start: int, outputs: Iterable[Tensor]) -> Graph:
    """Returns the nodes that lead to ``outputs`` and were made from the ``position`` ``start`` on.

    Tensors that have saved-tensor hooks already are left out.
    """
    graph: Graph = {}
    stop, pending = position(), [output.grad_fn for output in outputs]
    while pending:
        node: Node = pending.pop()
        if node is not None and node not in graph and start <= node._sequence_nr() < stop:
            names = _saved_names(node.__class__)
            graph[node] = _slots(node, names) if names else {}
            pending += [edge[0] for edge in node.next_functions]
    return graph


@cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_"))


def _slots(node: Node, names: tuple[str, ...]) -> dict[str | int, Slot]:
    slots: dict[str | int, Slot] = {}
    is_custom = isinstance(node, torch.autograd.function.FunctionCtx)
    try:
        for name in names:
            raw = getattr(node, f"_raw_saved_{name}")
            raws = raw if isinstance(raw, tuple) else (raw,)
            if raw is None or all(each.unpack_hook for each in raws):
                continue
            saved: Any
            if any(each.unpack_hook for each in raws):  # to unpack them together would run the hooks
                saved = [None if each.unpack_hook else each.data for each in raws]
            else:
                saved = node.saved_tensors if is_custom else getattr(node, f"_saved_{name}")
            pairs = enumerate(zip(saved, raws, strict=True)) if isinstance(raw, tuple) else [(name, (saved, raw))]
            slots.update({key: Slot(*pair) for key, pair in pairs if is_plain(pair[0])})
    except RuntimeError:  # a tensor was changed in place, or freed. That is for backward to report, if it gets here.
        return {}
    return slots


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_weight(tensor: Tensor) -> bool:
    return isinstance(base_of(tensor), nn.Parameter)


def has_memory(tensor: Tensor) -> bool:
    """Says whether a tensor can be read. ZeRO-3, FSDP and Megatron empty some between their uses."""
    return bool(tensor.numel() and tensor.untyped_storage().nbytes())
