"""What the formulas share: refusing a call, and random numbers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RuntimeError(f"fake CANN: outside the operator's contract: {rule}")


def one_dtype(tensors: Iterable[Tensor], allowed: tuple[torch.dtype, ...] = FLOATS) -> None:
    dtypes = {tensor.dtype for tensor in tensors}
    require(len(dtypes) == 1 and dtypes <= set(allowed), f"one dtype of {allowed}, not {dtypes}")


@contextmanager
def seeded(seed: int, offset: int) -> Iterator[None]:
    """Inside, the CPU's random numbers follow from a state of the NPU's generator. The host's stream is kept."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((seed % 2**64, offset)) % 2**32)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
