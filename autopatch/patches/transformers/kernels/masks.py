"""Describes attention masks by their pattern (window, packed sequences, padding), and builds them only when read.

A "request" is the keyword arguments of one of transformers' mask builders.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels import devices
from autopatch.kernels.attention import Packing
from autopatch.kernels.deferred import Deferred, shaped
from autopatch.patches.fusing import recognition
from autopatch.patches.transformers.kernels import intervals
from autopatch.patches.transformers.versions import mask_requests

_MIN_MEAN_LENGTH = 64  # below this, a kernel call for each packed sequence costs more than it saves


class Pattern(NamedTuple):
    """Which keys each query sees."""

    left: int | None  # how many keys before its own position; None for all
    right: int | None  # how many after it: 0 is causal
    packing: Packing | None = None  # the packed sequences, over the flattened [batch * seq] tokens
    padding: Tensor | None = None  # [batch, 1, 1, kv_len]; True masks a key out


class Mask(Deferred):
    """A deferred mask, [batch, 1, q_len, kv_len]. The attention kernel reads its pattern, and never builds it."""

    pattern: Pattern
    shared: dict[Any, Any]  # caches what the kernel derives from the pattern, for all layers

    def derived(self, form: Tensor, operator: Any, args: Any, kwargs: dict[str, Any]) -> Mask:
        result = super().derived(form, operator, args, kwargs)
        result.pattern, result.shared = self.pattern, self.shared
        return result

    def is_pattern_for(self, layer: torch.nn.Module) -> bool:
        """Says whether the layer may go by the pattern. It may not once the mask is built, as code may have changed it.

        A checkpoint's recomputation must do as the forward pass did, even if a later layer has built the mask since.
        """
        key = "by pattern", getattr(layer, "layer_idx", id(layer))  # under --cp, ``layer`` is a copy for one call
        if self.is_pending:
            self.shared[key] = True
        return self.is_pending or (key in self.shared and torch._C._current_graph_task_id() != -1)

    def copy_for_check(self) -> Tensor:
        if not self.is_pending:
            return super().copy_for_check()
        twin = Mask(self._form, self.device, self.peek)
        twin.pattern, twin.shared = self.pattern, {}
        return twin


def deferred(original: Function) -> Function:
    """Wraps ``sdpa_mask`` or ``eager_mask``, to return a deferred ``Mask`` where a ``Pattern`` describes it."""
    from transformers import masking_utils

    is_eager = original is masking_utils.eager_mask
    is_stock = (is_eager or original is masking_utils.sdpa_mask) and not hasattr(original, "_autopatch_rule")

    @wraps(original)
    def build(*args: Any, **request: Any) -> Any:
        if torch.compiler.is_compiling() or args or not (is_stock and _can_defer(request)):
            return original(*args, **request)
        for name in ("attention_mask", "cache_position"):
            if request.get(name) is not None:
                request[name] = request[name].clone()  # it may be read much later
        if not _is_needed({**request, "allow_is_causal_skip": False} if is_eager else request):
            return None
        one_row = {**mask_requests.for_queries(request, 0, 1), **intervals.NO_SKIPS, "use_vmap": False}
        real_keys = masking_utils.sdpa_mask(**{**one_row, "mask_function": _any_key})
        function = request.get("mask_function", masking_utils.causal_mask_function)
        pattern: Pattern | None = Pattern(None, 0)
        if function is not masking_utils.causal_mask_function:
            bounds = intervals.of_mask(request)
            pattern = bounds and _pattern(*bounds, is_one_call=devices.is_npu(real_keys))
        padding = None if request.get("attention_mask") is None or real_keys.all() else ~real_keys
        if pattern is None or (pattern.packing is not None and padding is not None):
            return original(**request)
        dtype = request.get("dtype", torch.float32) if is_eager else torch.bool
        like = real_keys.expand(-1, -1, request["kv_length"], -1)
        return _mask(partial(_with_vmap, original, request), like, dtype, pattern._replace(padding=padding))

    return build


def _with_vmap(builder: Callable[..., Tensor], request: dict[str, Any]) -> Tensor:
    """Calls a mask builder with ``vmap`` enabled: a deferred mask is built inside an operator, where it is off."""
    with ExitStack() as stack:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            key = getattr(torch._C.DispatchKey, f"FuncTorch{name}")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        return builder(**request)


def _any_key(_batch: Tensor, _head: Tensor, _query: Tensor, key: Tensor) -> Tensor:
    return key >= 0


class _Needed(Exception):
    pass


def _is_needed(request: dict[str, Any]) -> bool:
    """Says whether transformers would build a mask, and not return None. Its builder is stopped as it starts on one."""
    from transformers import masking_utils

    def stop(*_indices: Tensor) -> Tensor:
        raise _Needed

    try:
        return masking_utils.sdpa_mask(**{**request, "mask_function": stop, "use_vmap": False}) is not None
    except _Needed:
        return True


def _can_defer(request: dict[str, Any]) -> bool:
    sizes = [request.get("batch_size"), mask_requests.query_count(request), request.get("kv_length")]
    if any(type(size) is not int for size in sizes) or not (sizes[0] and sizes[1] == sizes[2] != 1):
        return False
    sample = torch.empty(0, dtype=torch.float32, device=mask_requests.device(request))
    return not recognition.why_no_kernel(sample) and mask_requests.starts_at_zero(request)


def _mask(build: Callable[[], Tensor], like: Tensor, dtype: torch.dtype, pattern: Pattern) -> Mask:
    form = shaped(*like.shape, dtype=dtype)
    if (
        dtype == torch.bool and pattern.packing is None and pattern.padding is None
    ):  # transformers also expands it over the batch
        mask = Mask(form[:1].expand_as(form), like.device, lambda: build()[:1].contiguous().expand(form.shape))
    else:
        mask = Mask(form, like.device, lambda: build().contiguous())
    mask.pattern, mask.shared = pattern, {}
    return mask


def _pattern(first: Tensor, stop: Tensor, is_one_call: bool) -> Pattern | None:
    """Returns the pattern in which each query sees the keys in [first, stop), or None if none fits or pays off.

    Both tensors are [batch, seq]. ``is_one_call`` says that the device runs all packed sequences in one kernel call.
    """
    batch, seq_len = first.shape
    positions = torch.arange(seq_len, device=first.device)
    left, right = int((positions - first).max()), int((stop - 1 - positions).max())
    if min(left, right) < 0:
        return None
    begins = (first == positions) if left else (positions == 0).expand(batch, -1)
    if not begins[:, 0].all():
        return None
    starts = begins.flatten().nonzero()[:, 0]
    lengths = starts.diff(append=starts.new_tensor([batch * seq_len]))
    sequence_first = (starts % seq_len).repeat_interleave(lengths).view(batch, seq_len)
    sequence_stop = sequence_first + lengths.repeat_interleave(lengths).view(batch, seq_len)
    if not (
        first.equal(sequence_first.maximum(positions - left))
        and stop.equal(sequence_stop.minimum(positions + right + 1))
    ):
        return None
    is_packed, reach = len(starts) > batch, int(lengths.max()) - 1
    if is_packed and not is_one_call and batch * seq_len < _MIN_MEAN_LENGTH * len(starts):
        return None
    packing = Packing(starts.tolist(), lengths.tolist()) if is_packed else None
    return Pattern(None if left >= reach else left, None if right >= reach else right, packing)
