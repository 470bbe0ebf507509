"""The objects that take the place of saved tensors, and give them back in backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from autopatch.base.errors import AutopatchError

_CURE = "If the script runs without autopatch, run it with --set recompute=none and without offload."


class Source(Protocol):
    """Gives a tensor that lies elsewhere."""

    def get(self) -> Tensor:
        """Returns the tensor, and may hold on to it for the next call."""

    def peek(self) -> Tensor:
        """Returns the tensor, and holds on to nothing."""


def require_unchanged(tensor: Tensor, version: int) -> None:
    """Raises as autograd does, which cannot check the versions of tensors that have saved-tensor hooks."""
    if tensor._version != version:
        raise AutopatchError(
            "autopatch: one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {tensor.dtype} {list(tensor.shape)} is at version {tensor._version}; expected version "
            f"{version}. {_CURE}"
        )


class Kept:
    """A tensor that stays in memory: on its device, or on the host after ``move_to``."""

    formula, does_work = "kept", False

    def __init__(self, tensor: Tensor, *, is_leaf: bool = False) -> None:
        # ZeRO-3 swaps a weight's data, which an alias would not follow. Any other tensor would keep its graph alive.
        is_number = not (tensor.dim() or tensor.requires_grad)  # which a dispatch mode cannot detach
        self.tensor = tensor if is_leaf or is_number else tensor.detach()
        self.needs_leaf = is_leaf
        self._version = tensor._version
        self._moved: Source | None = None

    def move_to(self, source: Source) -> None:
        self._moved = source
        self.tensor.data = self.tensor.new_empty(0)  # it still shares the version counter

    def get(self) -> Tensor:
        require_unchanged(self.tensor, self._version)
        if self._moved is not None:
            return self._moved.get()
        if self.tensor.numel() and not self.tensor.untyped_storage().nbytes():  # to read it would crash the process
            raise AutopatchError(f"autopatch: a tensor that backward needs was freed after its layer had run. {_CURE}")
        return self.tensor

    def peek(self) -> Tensor:
        return self.tensor if self._moved is None else self._moved.peek()

    def kept(self) -> Iterator[Kept]:
        yield self


class Rebuilt:
    """A tensor that is computed at its first use in backward, and freed with the last node that has saved it."""

    def __init__(self, name: str, function: Callable[..., Tensor], *inputs: Value, is_view: bool = False) -> None:
        self._function, self._inputs = function, inputs
        self._tensor: Tensor | None = None
        self.formula: str = f"{name}({', '.join(part.formula for part in inputs)})"
        self.does_work: bool = not is_view or any(part.does_work for part in inputs)
        self.needs_leaf: bool = any(part.needs_leaf for part in inputs)

    def get(self) -> Tensor:
        if self._tensor is None:
            # The inputs go at once: an upcast copy, say, is of no further use.
            self._tensor, self._inputs = self._run([part.get() for part in self._inputs]), ()
        return self._tensor

    def peek(self) -> Tensor:
        return self._run([part.peek() for part in self._inputs]) if self._tensor is None else self._tensor

    def _run(self, inputs: list[Tensor]) -> Tensor:
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._function(*inputs)

    def kept(self) -> Iterator[Kept]:
        for part in self._inputs:
            yield from part.kept()


Value = Kept | Rebuilt
