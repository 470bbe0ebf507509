"""Attention masks that say what they are (a band, packed sequences, padding), and are built only if code reads them."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autopatch.kernels import devices
from autopatch.kernels.attention import Packing
from autopatch.kernels.deferred import Deferred, shaped
from autopatch.patches.arguments import Function
from autopatch.patches.transformers import recognition

_SCANNED_AT_ONCE = 2**22
_SHORTEST_MEAN_SEQUENCE = 64  # below this, a call for each sequence costs more than it saves


class Pattern(NamedTuple):
    left: int | None
    right: int | None
    packing: Packing | None = None  # over the batch's tokens, row after row
    padding: Tensor | None = None  # [batch, 1, 1, keys]; True hides a key


class Mask(Deferred):
    pattern: Pattern
    shared: dict[Any, Any]

    def derived(self, form: Tensor, operator: Any, args: Any, kwargs: dict[str, Any]) -> Mask:
        result = super().derived(form, operator, args, kwargs)
        result.pattern, result.shared = self.pattern, self.shared
        return result

    def twin(self) -> Tensor:
        if not self.is_pending:
            return super().twin()
        twin = Mask(self._form, self.device, self.peek)
        twin.pattern, twin.shared = self.pattern, {}
        return twin


def deferred(original: Function) -> Function:
    """Wraps ``sdpa_mask`` or ``eager_mask``."""
    from transformers import masking_utils

    is_eager = original is masking_utils.eager_mask
    is_stock = (is_eager or original is masking_utils.sdpa_mask) and not hasattr(original, "_autopatch_rule")

    @wraps(original)
    def build(*args: Any, **request: Any) -> Any:
        if torch.compiler.is_compiling() or args or not (is_stock and _can_defer(request)):
            return original(*args, **request)
        if request.get("attention_mask") is not None:
            request["attention_mask"] = request["attention_mask"].clone()  # it may be read much later
        # With a function that shows everything, the builder still decides whether any mask is needed.
        skips = {"allow_is_causal_skip": False} if is_eager else {}
        real_keys = masking_utils.sdpa_mask(**{**request, **skips, "mask_function": _any_key, "use_vmap": False})
        if real_keys is None:
            return None
        function = request.get("mask_function", masking_utils.causal_mask_function)
        pattern = Pattern(None, 0) if function is masking_utils.causal_mask_function else _scan(request)
        padding = None if request.get("attention_mask") is None or real_keys[:, :, :1].all() else ~real_keys[:, :, :1]
        if pattern is None or (pattern.packing is not None and padding is not None):
            return original(**request)
        dtype = request.get("dtype", torch.float32) if is_eager else torch.bool
        return _mask(lambda: original(**request), real_keys, dtype, pattern._replace(padding=padding))

    return build


def _any_key(_batch: Tensor, _head: Tensor, _query: Tensor, key: Tensor) -> Tensor:
    return key >= 0


def _can_defer(request: dict[str, Any]) -> bool:
    sizes = [request.get(name) for name in ("batch_size", "q_length", "kv_length")]
    offsets = [request.get(name, 0) for name in ("q_offset", "kv_offset")]
    if any(type(number) is not int for number in sizes + offsets) or any(offsets):
        return False
    sample = torch.empty(0, dtype=torch.float32, device=request.get("device", "cpu"))
    return bool(sizes[0] and sizes[1] == sizes[2] != 1 and not recognition.why_no_kernel(sample))


def _mask(build: Callable[[], Tensor], like: Tensor, dtype: torch.dtype, pattern: Pattern) -> Mask:
    form = shaped(*like.shape, dtype=dtype)
    if dtype == torch.bool and pattern.packing is None and pattern.padding is None:  # stock shares one row, too
        mask = Mask(form[:1].expand_as(form), like.device, lambda: build()[:1].contiguous().expand(form.shape))
    else:
        mask = Mask(form, like.device, lambda: build().contiguous())
    mask.pattern, mask.shared = pattern, {}
    return mask


def _scan(request: dict[str, Any]) -> Pattern | None:
    """Looks at every entry, a few rows at a time, so it needs to know nothing about the mask's function."""
    from transformers import masking_utils

    batch, tokens = request["batch_size"], request["q_length"]
    whole = {**request, "attention_mask": None, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    step, runs = max(1, _SCANNED_AT_ONCE // (batch * tokens)), []
    for start in range(0, tokens, step):
        shown = masking_utils.sdpa_mask(**{**whole, "q_offset": start, "q_length": min(step, tokens - start)})
        shown = F.pad((shown[:1] if shown.stride(0) == 0 else shown)[:, 0], (1, 1))
        rows = shown.size(0) * shown.size(1)
        edges = (shown[..., 1:] ^ shown[..., :-1]).view(-1).nonzero()
        if len(edges) != 2 * rows:
            return None
        edges = edges.view(rows, 2) - torch.arange(rows, device=edges.device)[:, None] * (tokens + 1)
        runs.append(edges.view(len(shown), -1, 2).expand(batch, -1, -1))
    first, stop = torch.cat(runs, 1).cpu().unbind(-1)
    return _pattern(first, stop, is_one_call=devices.is_npu(shown))


def _pattern(first: Tensor, stop: Tensor, is_one_call: bool) -> Pattern | None:
    """Each query sees the keys from ``first`` up to ``stop``."""
    batch, tokens = first.shape
    own = torch.arange(tokens, device=first.device)
    left, right = int((own - first).max()), int((stop - 1 - own).max())
    if min(left, right) < 0:
        return None
    begins = (first == own) if left else (own == 0).expand(batch, -1)
    if not begins[:, 0].all():
        return None
    starts = begins.flatten().nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([batch * tokens]))
    sequence_first = (starts % tokens).repeat_interleave(lengths).view(batch, tokens)
    sequence_stop = sequence_first + lengths.repeat_interleave(lengths).view(batch, tokens)
    if not (first.equal(sequence_first.maximum(own - left)) and stop.equal(sequence_stop.minimum(own + right + 1))):
        return None
    is_packed, reach = len(starts) > batch, int(lengths.max()) - 1
    if is_packed and not is_one_call and batch * tokens < _SHORTEST_MEAN_SEQUENCE * len(starts):
        return None
    packing = Packing(starts.tolist(), lengths.tolist()) if is_packed else None
    return Pattern(None if left >= reach else left, None if right >= reach else right, packing)
