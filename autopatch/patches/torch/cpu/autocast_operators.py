"""Registers CPU autocast kernels for the operators that only CUDA's autocast casts."""

from __future__ import annotations

from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from autopatch.base.compiling import at_trace_time
from autopatch.patches import context

# The operators that are in neither set run in float32.
_IN_HALF = {
    "addmv", "addr", "mv", "einsum", "chain_matmul", "linalg_multi_dot", "convolution", "_convolution",
    "gru_cell", "lstm_cell", "rnn_relu_cell", "rnn_tanh_cell",
}  # fmt: skip
_IN_WIDEST = {
    "addcdiv",
    "addcmul",
    "atan2",
    "bilinear",
    "cross",
    "dot",
    "vdot",
    "index_put",
    "tensordot",
    "scatter_add",
}
_ONLY_ON_CUDA = ("cudnn_", "_thnn_", "_scaled_dot_product_")
_CASTS = (torch.float16, torch.bfloat16, torch.float32)
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_state = SimpleNamespace(is_on=False)


@at_trace_time
def follow_cuda() -> None:
    """Makes CPU autocast cast the same operators as CUDA's, from now on."""
    # It stays on: activation checkpointing re-enters autocast as "cpu", and must get the same dtypes.
    if not _state.is_on:
        _library()
        context.assign(_state, "is_on", True)


@cache
def _library() -> torch.library.Library:
    library, registered = torch.library.Library("aten", "IMPL"), torch._C._dispatch_get_registrations_for_dispatch_key
    for full_name in sorted(set(registered("AutocastCUDA")) - set(registered("AutocastCPU"))):
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten" and not name.startswith(_ONLY_ON_CUDA):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(operator, partial(_kernel, operator, name), "AutocastCPU")
    return library


def _kernel(operator: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_KEY), torch._C.DisableTorchFunction():
        given = tree_leaves((args, kwargs))
        if _state.is_on and not any(isinstance(value, torch.dtype) for value in given):
            is_wide = any(isinstance(value, Tensor) and value.dtype is torch.float32 for value in given)
            is_half = name in _IN_HALF or (name in _IN_WIDEST and not is_wide)
            dtype = torch.get_autocast_dtype("cpu") if is_half else torch.float32
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.dtype in _CASTS else x, (args, kwargs))
        return operator(*args, **kwargs)
