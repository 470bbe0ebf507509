"""Runs torchvision's ``normalize`` in one pass over the image, where torchvision makes two."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.patches import context

_LARGEST_SHIFT = 16  # of mean / std: scaling first rounds at that size, where subtracting first may be exact


def in_one_pass(original: Callable[..., Tensor]) -> Function:
    is_mindspore = context.adapter() is not None

    @wraps(original)
    def normalize_image(image: Tensor, mean: Any, std: Any, inplace: bool = False) -> Tensor:
        is_plain = type(image) is Tensor and image.dtype == torch.float32 and image.ndim >= 3
        if not is_plain or image.requires_grad or not (_is_numbers(mean) and _is_numbers(std)) or not all(std):
            return original(image, mean, std, inplace)
        if is_mindspore:
            return original(image, mean, std, inplace) if inplace else _by_numpy(image, mean, std)
        if {len(mean), len(std)} != {image.size(-3)} or image.device.type != "cpu":
            return original(image, mean, std, inplace)
        if any(abs(centre / each) > _LARGEST_SHIFT for centre, each in zip(mean, std, strict=True)):
            return original(image, mean, std, inplace)
        is_channels_last = image.stride(-3) == 1 and image.stride(-1) == image.size(-3) > 1
        scale, shift = _rows(tuple(mean), tuple(std), image.size(-1), is_channels_last)
        return torch.addcmul(shift, image, scale, out=image if inplace else torch.empty_like(image))

    return normalize_image


def _is_numbers(values: Any) -> bool:
    return isinstance(values, (list, tuple)) and all(type(value) in (int, float) for value in values)


@lru_cache(maxsize=64)
def _rows(mean: tuple[float, ...], std: tuple[float, ...], width: int, is_channels_last: bool) -> list[Tensor]:
    """Returns the scale and the shift for one row of pixels, each [channels, 1, width].

    They have the image's memory layout, as only then is the loop vectorised.
    """
    tables = [[1 / each for each in std], [-centre / each for centre, each in zip(mean, std, strict=True)]]
    rows = [torch.tensor(table, dtype=torch.float32, device="cpu").repeat(width, 1).T for table in tables]
    return [(row if is_channels_last else row.contiguous())[:, None] for row in rows]


def _by_numpy(image: Tensor, mean: Any, std: Any) -> Tensor:
    import numpy as np

    centre, spread = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (mean, std))
    return torch.from_numpy((image.cpu().numpy() - centre) / spread).to(image.device)
