"""Gives each of torch_npu's operators its values. The native library imports this when a card starts.

The CPU computes the values first. Then torch_npu's own kernel runs, with its checks, shapes, dtypes, allocations and
random offsets, and its launches compute nothing. Last, the values are written into what that kernel returned.
"""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame
from torch.utils._pytree import tree_leaves, tree_map_only

import fake_cann
from fake_cann import build, formulas, host

# These launch no kernel themselves: they describe or copy memory, or call other operators.
_LEFT_ALONE = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_with_format", "set_", "resize_",
    "resize_as_", "as_strided_", "is_set_to", "record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense",
    "_has_compatible_shallow_copy_type", "_to_copy", "_copy_from", "_copy_from_and_resize", "copy_memory_", "squeeze_",
    "unsqueeze_", "_fused_sdp_choice", "scaled_dot_product_attention", "dropout", "dropout_",
}  # fmt: skip
# torch_npu waits for these kernels, to learn the shape or the value of the result. An empty launch has neither.
_READ_BACK = {
    "nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive", "equal", "allclose",
}  # fmt: skip
# Copies keep NaN even on a card that saturates.
_COPIES = {"copy_", "clone", "cat", "stack", "fill_", "index", "index_select", "gather", "embedding", "repeat"}
# Random operators then draw from the CPU's generator, as in a copy of the script that was edited for the CPU.
_HOST_RANDOM = os.environ.get("FAKE_NPU_HOST_RANDOM", "0") != "0"

_native = fake_cann.library()
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "npu")}
_BACKEND_SELECT = DispatchKeySet(DispatchKey.BackendSelect)
_ABOVE_THE_BACKEND = DispatchKeySet(DispatchKey.AutocastCPU)
for _key in ("AutogradFunctionality", "ADInplaceOrView", "Python", "PythonTLSSnapshot"):
    _ABOVE_THE_BACKEND = _ABOVE_THE_BACKEND.add(getattr(DispatchKey, _key))


@contextmanager
def _plain_cpu() -> Iterator[None]:
    """Hides the fake's work from the caller's autograd, autocast and modes."""
    with torch._C.DisableTorchFunction(), torch._C._ForceDispatchKeyGuard(_BACKEND_SELECT, _ABOVE_THE_BACKEND):
        yield


class _Operator:
    def __init__(self, operator: Any, vendors: Callable[..., Any]) -> None:
        self.operator, self.vendors = operator, vendors
        self.name: str = operator.overloadpacket.__name__

    @cached_property
    def parameters(self) -> dict[str, Any]:
        return {argument.name: argument for argument in self.operator._schema.arguments}

    @cached_property
    def written(self) -> list[str]:
        return [name for name, one in self.parameters.items() if one.alias_info and one.alias_info.is_write]

    @cached_property
    def has_new_results(self) -> bool:
        return any(one.alias_info is None for one in self.operator._schema.returns)

    @cached_property
    def tensors(self) -> list[bool]:
        return [str(one.type) == "Tensor" for one in self.parameters.values()]

    @cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags or self.name in formulas.RANDOM

    def __call__(self, keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.parameters, args, strict=False), **kwargs)
        is_inner = _native.fake_cann_enter()
        try:
            if not is_inner:
                fake_cann.operators[self.name] += 1
            try:
                with _plain_cpu():
                    values, changed = self.compute(given, len(args), is_inner)
            except Exception:
                result = self.launch(keys, args, kwargs)  # torch_npu's own error comes first
                if is_inner:  # its inputs may have no values, and the outer operator fills in what matters
                    return result
                raise
            if self.name in _READ_BACK:
                return self.read_back(given, values)
            result = self.launch(keys, args, kwargs)
            is_arithmetic = self.name not in _COPIES
            with _plain_cpu():
                if self.has_new_results:
                    host.fill(result, values, is_arithmetic=is_arithmetic)
                for name in self.written:
                    host.fill(given.get(name), changed.get(name), is_arithmetic=is_arithmetic)
            return result
        finally:
            _native.fake_cann_leave()

    def compute(self, given: dict[str, Any], positional: int, is_inner: bool) -> tuple[Any, dict[str, Any]]:
        """The results, and the arguments as the operator leaves them. The real arguments are not changed yet."""
        on_host = {name: host.view(value, copy=name in self.written) for name, value in given.items()}
        formula = formulas.BY_NAME.get(self.name)

        def run() -> Any:
            if formula:
                return formulas.call(formula, self.operator._schema, on_host)
            items = list(on_host.items())
            return self.operator(*(value for _, value in items[:positional]), **dict(items[positional:]))

        # An inner operator's draws are overwritten, and a formula's backward must be able to repeat its draws.
        shares_the_hosts_stream = _HOST_RANDOM and not (is_inner or formula or given.get("generator"))
        if not self.is_random or shares_the_hosts_stream:
            return run(), on_host
        generator = given.get("generator") or torch.npu.default_generators[self.device(given).index]
        with formulas.seeded(generator.initial_seed(), generator.get_offset()):
            return run(), on_host

    def launch(self, keys: DispatchKeySet, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def as_tensor(number: Any) -> Tensor:
            """The dispatcher gives Python the 2 of ``x + 2`` as a number, and takes it back only as a tensor."""
            other = next(value for value in args if isinstance(value, Tensor))
            with _plain_cpu():
                return host.aten.scalar_tensor(number, dtype=torch.result_type(other, number), device=host.CPU)

        pairs = zip(args, self.tensors, strict=False)
        numbers = (int, float, complex)
        return self.vendors(
            keys, *(as_tensor(x) if is_tensor and isinstance(x, numbers) else x for x, is_tensor in pairs), **kwargs
        )

    def read_back(self, given: dict[str, Any], values: Any) -> Any:
        _native.aclopCompileAndExecute(self.name.encode())
        _native.aclrtSynchronizeStream(None)

        def on_device(value: Tensor) -> Tensor:
            out = given.get("out")
            result = (
                host.aten.empty.memory_format([0], dtype=value.dtype, device=self.device(given)) if out is None else out
            )
            host.aten.resize_(result, value.shape)
            with _plain_cpu():
                host.fill(result, value, is_arithmetic=False)
            return result

        return tree_map_only(Tensor, on_device, values)

    def device(self, given: dict[str, Any]) -> torch.device:
        tensors = (value for value in tree_leaves(given) if isinstance(value, Tensor) and not value.is_cpu)
        return next((tensor.device for tensor in tensors), torch.device("npu", torch.npu.current_device()))


def _needs_values(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    if operator.namespace == "npu":
        return name in formulas.BY_NAME  # the launch of any other is an error
    is_view = any(one.alias_info and not one.alias_info.is_write for one in operator._schema.returns)
    return not is_view and name not in _LEFT_ALONE


def _vendors_kernel(operator: Any) -> Callable[..., Any]:
    if hasattr(torch.library, "get_kernel"):
        return torch.library.get_kernel(operator, "PrivateUse1").call_boxed
    _keeper().keep_kernel(operator._schema.name.encode(), operator._schema.overload_name.encode())

    def call(_keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return operator._op_dk(DispatchKey.PrivateUse3, *args, **kwargs)

    return call


@cache
def _keeper() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(build.kernel_keeper()))


def _register() -> None:
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        operator = getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)
        if namespace in _libraries and operator is not None and _needs_values(operator):
            vendors = _vendors_kernel(operator)
            _libraries[namespace].impl(operator, _Operator(operator, vendors), "PrivateUse1", with_keyset=True)
    # torch_npu's autograd kernel for this one launches by itself, and would never reach the values above.
    _libraries["aten"].impl("one_hot", torch.library.fallthrough_kernel, "AutogradPrivateUse1")


# After a graph break, torch.compile would trace these kernels as if they were the script's own Python.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(_Operator.__call__.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    _register()
