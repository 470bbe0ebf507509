"""Speeds up Qwen2-VL's image processor, which Qwen3-VL shares: the same image patches, in fewer passes and dimensions.

transformers converts a whole image to float, and then copies that three times or more. Here the bytes are put in patch
order first. Each band (a run of patches that fits the CPU's cache) is then converted and written to its final place.
"""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers.image_processing_utils import BatchFeature
from transformers.image_utils import SizeDict

from autopatch.base import outcomes
from autopatch.base.types import Function

_RULE = "compat-data.qwen-images"
_BAND_SIZE = 2**17  # elements in one band
_NORMALIZING = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


def by_bands(original: Function) -> Function:
    signature, source_module = inspect.signature(original), sys.modules[original.__module__]

    @wraps(original)
    def _preprocess(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = signature.bind(self, *args, **kwargs).arguments
        cause = _why_stock(self, options)
        outcomes.count_layer(_RULE, type(self).__name__, cause)
        if cause:
            return original(self, *args, **kwargs)
        images = [_resized(self, source_module, image[None], options)[0] for image in options["images"]]
        grids = [[1, *(side // options["patch_size"] for side in image.shape[1:])] for image in images]
        data = {"pixel_values": _patches(self, images, options), "image_grid_thw": torch.tensor(grids)}
        return BatchFeature(data=data, tensor_type=options["return_tensors"])

    return _preprocess


def _why_stock(processor: Any, options: dict[str, Any]) -> str:
    """Returns the reason that transformers' own code must process these images, or ""."""
    images, factor = options["images"], options["patch_size"] * options["merge_size"]
    for name in ("patchify", "rescale_and_normalize", "normalize", "rescale"):
        if hasattr(processor, name) and not getattr(processor, name).__module__.startswith("transformers."):
            return f"it has its own {name}"
    if not images or any(image.dim() != 3 for image in images):
        return "no images, or a video"
    if len({(image.dtype, image.device, image.shape[0]) for image in images}) > 1:
        return "images of different dtypes, devices or channel counts"
    if not options["do_resize"] and any(side % factor for image in images for side in image.shape[1:]):
        return "a size that patches do not fill"
    return ""


def _resized(processor: Any, source_module: Any, batch: Tensor, options: dict[str, Any]) -> Tensor:
    size, factor = options["size"], options["patch_size"] * options["merge_size"]
    if not options["do_resize"]:
        return batch
    if "resize" in vars(getattr(source_module, "Qwen2VLImageProcessor", object)):  # it finds the size itself
        return cast(Tensor, processor.resize(images=batch, size=size, resample=options["resample"], factor=factor))
    height, width = source_module.smart_resize(*batch.shape[-2:], factor, size["shortest_edge"], size["longest_edge"])
    method = {name: options[name] for name in ("interpolation", "resample") if name in options}
    return cast(Tensor, processor.resize(image=batch, size=SizeDict(height=height, width=width), **method))


def _patches(processor: Any, images: list[Tensor], options: dict[str, Any]) -> Tensor:
    """Returns the normalised ``pixel_values`` of all images, [patches, channels * frames * patch_size**2]."""
    patch, merge, frames = options["patch_size"], options["merge_size"], options["temporal_patch_size"]
    count, output, done = sum(image[0].numel() for image in images) // patch**2, None, 0
    for image in images:
        ordered = _in_patch_order(image, patch, merge)
        for band in ordered.split(
            max(1, _BAND_SIZE // ordered[0].numel()) if image.device.type == "cpu" else len(ordered)
        ):
            values = processor.rescale_and_normalize(band, *(options[name] for name in _NORMALIZING))
            if output is None:
                output = _empty(values, (count, values.shape[1], frames, patch * patch))
            output[done : done + len(values)] = values  # an image is the same in each frame
            done += len(values)
    assert output is not None
    return output.reshape(count, -1)


def _in_patch_order(image: Tensor, patch: int, merge: int) -> Tensor:
    """Reorders [channels, height, width] to [patches, channels, 1, patch**2], with each merged block's together."""
    channels, _, width = image.shape
    blocks, shape = (channels, -1, merge, patch, width // (patch * merge), merge), (-1, channels, 1, patch * patch)
    if not _suits_numpy(image, torch.uint8):
        return image.reshape(*blocks, patch).permute(1, 4, 2, 5, 0, 3, 6).reshape(shape)
    rows = np.ascontiguousarray(image.numpy()).view(f"V{patch}")  # a patch's row moves as one item
    return torch.from_numpy(rows.reshape(blocks).transpose(1, 4, 2, 5, 0, 3).copy().view(np.uint8).reshape(shape))


def _empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Allocates a tensor, through NumPy where possible.

    NumPy asks Linux for huge pages. With small ones, the page faults cost more than all the arithmetic.
    """
    return torch.from_numpy(np.empty(shape, np.float32)) if _suits_numpy(like, torch.float32) else like.new_empty(shape)


def _suits_numpy(tensor: Tensor, dtype: torch.dtype) -> bool:
    return bool(tensor.dtype == dtype and tensor.device.type == "cpu" and not tensor.requires_grad)
