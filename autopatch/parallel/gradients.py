"""Takes the mean of a group's gradients where no data-parallel wrapper will."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopatch.parallel.split import Linear, summed

_waiting: set[tuple[int, int]] = set()


def with_mean_gradient(tensor: Tensor, group: Any) -> Tensor:
    """A copy, for an input that all ranks share: what lies before it gets the whole gradient on each of them."""
    return Linear.apply(lambda x: (x.clone(),), lambda x: (summed(x, group) / group.size(),), tensor)[0]


def average_after_backward(output: Tensor, model: nn.Module, group: Any) -> None:
    """What earlier passes left in ``grad`` is the same on all ranks, so accumulation needs nothing more."""

    def queue(_gradient: Tensor) -> None:
        key = torch._C._current_graph_task_id(), id(model)
        if key not in _waiting:
            _waiting.add(key)
            torch.autograd.Variable._execution_engine.queue_callback(lambda: finish(key))

    def finish(key: tuple[int, int]) -> None:
        _waiting.discard(key)
        _average(model.parameters(), group)

    output.register_hook(queue)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _average(parameters: Iterable[nn.Parameter], group: Any) -> None:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained:
        return
    # An expert may have had tokens on one rank only.
    users = torch.tensor([p.grad is not None for p in trained], dtype=torch.int32, device=trained[0].device)
    dist.all_reduce(users, group=group)
    pending = []
    for parameter, count in zip(trained, users.tolist(), strict=True):
        if count:
            gradient = parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            pending.append(dist.all_reduce(gradient.div_(group.size()), group=group, async_op=True))
    for work in pending:
        work.wait()
