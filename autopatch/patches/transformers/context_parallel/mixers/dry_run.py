"""Stands in for a mixer function in a layer's dry run, so that the rest of the layer can be shown to be per-token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autopatch.parallel.dependence import NotPerToken
from autopatch.patches.transformers.context_parallel.mixers import check
from autopatch.patches.transformers.context_parallel.mixers.calls import Call, is_offsets, output_of, with_output
from autopatch.patches.transformers.context_parallel.proof import DryRunScope
from autopatch.patches.transformers.context_parallel.tokens import map_tensors, tensors_in


def placeholder(dry_run: DryRunScope, call: Call) -> Any:
    """Checks the call and its function, and returns a result in which each token depends on itself alone."""
    tracker, dim, length = dry_run.tracker, call.mixer.result.tokens, dry_run.tokens.length
    assert dim is not None
    with tracker.paused():
        token_dims, key = _token_dims(dry_run, call), _signature(call)
        if key not in dry_run.checked:
            dry_run.checked[key] = check.sample_result(call, dry_run.tokens, token_dims, dry_run.cp_size)
        sample = output_of(result := dry_run.checked[key])
        # A convolution's result is a slice on a shard. It is one here too, so that a view fails now if it ever will.
        halo = 1 if call.mixer.reach else 0
        output = sample.index_select(dim, torch.arange(halo + length, device=sample.device) % sample.size(dim))
        return with_output(result, tracker.mark(output.narrow(dim, halo, length), dim))


def _token_dims(dry_run: DryRunScope, call: Call) -> dict[str, int]:
    """Returns the sequence dimension of each argument with one. Raises ``NotPerToken`` if a shard cannot give one."""
    tracker, operands, dims = dry_run.tracker, call.operands, {}
    if next(iter(call.mixer.parameters)) not in operands:
        raise NotPerToken(f"its {call.name} takes other arguments than transformers' does")
    for name, (tensor, layout) in operands.items():
        if layout.tokens is not None:
            if tensor.dim() < 3 or (len(tensor), tensor.size(layout.tokens)) != dry_run.tokens:
                raise NotPerToken(f"it regroups its tokens for {call.name}")
            dims[name] = layout.tokens
        tracker.require(tensor, layout.tokens)
    for name, value in call.trimmed().others.items():
        for tensor in tensors_in(value):
            if is_offsets(name) or not tensor.dim():
                if tracker.has_tokens(tensor) or (tensor.dim() and not any(tensor is x for x in dry_run.masks)):
                    raise NotPerToken(f"it works out the {name} of {call.name} from its own tokens")
            # Only for integers that the layer was given, such as seq_idx, is the whole sequence's value at hand.
            elif any(value is given for given in tracker.positions) and (dim := dry_run.tokens.dim_of(tensor)):
                tracker.require(tensor, dim)
                dims[name] = dim
            else:
                raise NotPerToken(f"it gives {call.name} a tensor that cannot be split ({name})")
    return dims


def _signature(call: Call) -> object:
    """Returns a key that is equal for the calls that one check covers, as those of a model's layers usually are."""

    def described(tensor: Tensor) -> Any:
        return tensor.shape, tensor.dtype, torch.is_autocast_enabled(tensor.device.type)

    return call.function, repr(map_tensors(described, call.arguments.values))


def padding_mask(dry_run: DryRunScope, mask: Tensor) -> Tensor:
    """Resizes the layer's [batch, seq] mask to the dry run's tokens. Any other tensor passes through."""
    if mask.dim() != 2 or not any(mask is given for given in dry_run.masks):
        return mask
    with dry_run.tracker.paused():
        return dry_run.tracker.mark(mask.new_ones(len(mask), dry_run.tokens.length), 1)
