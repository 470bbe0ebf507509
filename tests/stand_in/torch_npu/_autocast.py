"""autocast("npu"), with the lists of operators that torch's headers give for an accelerator."""

import re
from functools import partial, reduce
from pathlib import Path

import torch

_KEY = "AutocastPrivateUse1"
_aten, _any = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


def _is_eligible(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return is_float and value.device.type == "npu"


def _cast(value, dtype):
    if isinstance(value, (list, tuple)):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _call_in(dtype, operator, args, kwargs):
    return operator(*_cast(args, dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})


def _half(operator, args, kwargs):
    return _call_in(torch._C.get_autocast_dtype("npu"), operator, args, kwargs)


def _full(operator, args, kwargs):
    return _call_in(torch.float32, operator, args, kwargs)


def _full_unless_told(operator, args, kwargs):
    is_told = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return operator(*args, **kwargs) if is_told else _full(operator, args, kwargs)


def _widest(operator, args, kwargs):
    dtypes = [value.dtype for value in args if _is_eligible(value)]
    return _call_in(reduce(torch.promote_types, dtypes, torch._C.get_autocast_dtype("npu")), operator, args, kwargs)


def _kernel(policy, operator, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _KEY))):
        return policy(operator, args, kwargs)


def register():
    _any.fallback(torch.library.fallthrough_kernel, _KEY)
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    policies = {"LOWER_PRECISION_FP": _half, "FP32": _full, "FP32_SET_OPT_DTYPE": _full_unless_told, "PROMOTE": _widest}
    for macro, policy in policies.items():
        listed = re.search(rf"(?s)#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listed):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            _aten.impl(operator, partial(_kernel, policy, operator), _KEY)
