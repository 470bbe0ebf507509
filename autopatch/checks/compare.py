"""Runs two functions on copies of one call, and compares their outputs, their in-place writes and their gradients."""

from __future__ import annotations

import inspect
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.checks import dropout
from autopatch.checks.sandbox import Sandbox, version
from autopatch.kernels.stock import Stock

_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_GRADIENT = "gradient of "


class Unchecked(Exception):
    """Says why a call could not be compared. It has no message if the kernel left the call to the original."""


class CheckedCall(NamedTuple):
    """Holds the arguments of a call, with a name for each to use in messages."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    names: list[str]  # one for each of ``args``

    @classmethod
    def of(cls, function: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> CheckedCall:
        names: list[str] = []
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(function).parameters.values()
            names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
        return cls(args, kwargs, (names + [f"argument {n + 1}" for n in range(len(names), len(args))])[: len(args)])

    def items(self) -> list[tuple[str, Any]]:
        return [*zip(self.names, self.args, strict=True), *self.kwargs.items()]


@dataclass
class Verdict:
    """Holds the outcome of a comparison: the largest relative error, and a line for each result that is wrong."""

    error: float
    tolerance: float
    has_gradients: bool
    differences: list[str]


@dataclass
class _Run:
    first: str | None  # the name of its first output, whether or not that was asked for
    outputs: dict[str, Any]
    gradients: dict[str, Tensor]
    inputs: dict[str, Tensor]
    written: set[str]
    is_random: bool

    def results(self, written: Collection[str]) -> dict[str, Any]:
        after = {f"{name} after the call": self.inputs[name] for name in written}
        return {**self.outputs, **after, **self.gradients}


def compare(patched: Function, reference: Function, call: CheckedCall) -> Verdict:
    """Compares ``patched`` with ``reference`` on this call, or raises ``Unchecked`` if that cannot be done."""
    found: _Run | Exception
    try:
        found = _run(patched, call)
    except Unchecked:
        raise
    except Exception as error:
        found = error
    try:
        expected = _run(reference, call, found.outputs if isinstance(found, _Run) else None)
    except Exception as error:
        raise Unchecked(f"the original raised {_brief(error)}") from None
    if isinstance(found, Exception):
        if isinstance(found, (MemoryError, torch.cuda.OutOfMemoryError)):
            raise Unchecked("there was no memory for it")
        return Verdict(math.inf, 1.0, False, [f"the rule's code raised {_brief(found)}"])
    if expected.first and expected.first not in found.outputs:  # later ones, such as attention weights, may be None
        return Verdict(math.inf, 1.0, False, [f"the rule's code gives no {expected.first}"])
    if found.outputs.keys() - expected.outputs.keys():
        found = _run(patched, call, expected.outputs)
    return _judge(found, expected, lambda cast: _run(reference, call, expected.outputs, cast))


def _judge(found: _Run, expected: _Run, rerun_in: Callable[[torch.dtype], _Run]) -> Verdict:
    """Compares two runs. ``rerun_in(dtype)`` repeats the reference in a higher precision, to settle large errors."""
    written = sorted(found.written | expected.written)
    ours, theirs = found.results(written), expected.results(written)
    if not theirs:
        raise Unchecked("it gives no tensor or number")
    tolerance = _tolerance([*expected.inputs.values(), *expected.outputs.values()])
    errors = _errors(ours, theirs)
    wrong = [name for name, error in errors.items() if not error <= tolerance]
    if wrong and (found.is_random or expected.is_random):
        raise Unchecked("it draws random numbers")
    if wrong:
        # Where terms cancel, the original is inexact too, so accept an error of up to 3 times its own.
        with suppress(Exception):  # an NPU has few float64 operators
            truth = rerun_in(torch.float32 if tolerance > _TOLERANCES[torch.float32] else torch.float64)
            our_errors, their_errors = (
                _errors(side, truth.results(written), any_dtype=True) for side in (ours, theirs)
            )
            wrong = [
                name for name in wrong if math.isinf(errors[name]) or not our_errors[name] <= 3 * their_errors[name]
            ]
    differences = [_difference(name, ours.get(name), theirs[name], errors[name], tolerance) for name in wrong]
    return Verdict(max(errors.values()), tolerance, any("gradient" in name for name in theirs), differences)


def _run(
    function: Function, call: CheckedCall, only: Collection[str] | None = None, cast: torch.dtype | None = None
) -> _Run:
    """Runs ``function`` and its backward on copies of the call's arguments, without dropout.

    ``only`` names the outputs to use, and ``cast`` is a dtype for the floating-point copies.
    """
    with Sandbox(cast) as sandbox, ExitStack() as modes:
        values = [0.0 if dropout.is_rate(name, value) else sandbox.copy(value, name) for name, value in call.items()]
        inputs = {name: tensor for name, (tensor, _) in sandbox.inputs.items()}
        device_types = {tensor.device.type for tensor in inputs.values()}
        for device_type in device_types if cast else ():
            modes.enter_context(torch.autocast(device_type, enabled=False))
        result = function(*values[: len(call.args)], **dict(zip(call.kwargs, values[len(call.args) :], strict=True)))
        if isinstance(result, Stock):
            raise Unchecked
        outputs = {name: value for name, value in leaves(result, "output") if only is None or name in only}
        written = {name for name, (tensor, before) in sandbox.inputs.items() if version(tensor) != before}
        is_random = sandbox.drew_random_numbers()
        for device_type in device_types:  # as in a script's own backward
            modes.enter_context(torch.autocast(device_type, enabled=False))
        gradients = _gradients(outputs, sandbox.leaves)
        outputs = {name: value.detach() if isinstance(value, Tensor) else value for name, value in outputs.items()}
    return _Run(
        next((name for name, _ in leaves(result, "output")), None), outputs, gradients, inputs, written, is_random
    )


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yields each tensor and number in a nested value, with its path from ``name``."""
    if isinstance(value, (Tensor, int, float)):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}")
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name}[{index}]")


def _gradients(outputs: dict[str, Any], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    if not inputs:
        return {}
    terms = [
        (output * _grad_output(name, output)).sum()
        for name, output in outputs.items()
        if isinstance(output, Tensor) and output.requires_grad
    ]
    found = torch.autograd.grad(terms, list(inputs.values()), allow_unused=True) if terms else [None] * len(inputs)
    pairs = zip(inputs.items(), found, strict=True)
    return {
        _GRADIENT + name: torch.zeros_like(leaf) if gradient is None else gradient for (name, leaf), gradient in pairs
    }


def _grad_output(name: str, like: Tensor) -> Tensor:
    """Returns a reproducible random ``grad_output``, as a plain sum would hide errors that cancel.

    Its values are exact in every float dtype.
    """
    generator = torch.Generator("cpu").manual_seed(zlib.crc32(name.encode()))
    steps = torch.randint(8, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return (steps.to(like.device, like.dtype) - 3.5) / 2


def _tolerance(values: list[Any]) -> float:
    """Returns the tolerance of the least precise dtype among the values, autocast's and TF32."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    for device_type in {tensor.device.type for tensor in tensors}:
        if torch.is_autocast_enabled(device_type):
            dtypes.add(torch.get_autocast_dtype(device_type))
        if device_type == "cuda" and torch.float32 in dtypes and allows_tf32():
            dtypes.add(torch.float16)  # TF32 has the mantissa of float16
    return max((_TOLERANCES.get(dtype, 0.25) for dtype in dtypes), default=_TOLERANCES[torch.float64])


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def _errors(found: dict[str, Any], expected: dict[str, Any], any_dtype: bool = False) -> dict[str, float]:
    """Returns the relative error of each result.

    A gradient's scale is at least 1% of the largest gradient's, since one that should be zero is all rounding error.
    """
    largest = max((_largest(value) for name, value in expected.items() if name.startswith(_GRADIENT)), default=0.0)
    return {
        name: _error(found.get(name), value, 0.01 * largest * name.startswith(_GRADIENT), any_dtype)
        for name, value in expected.items()
    }


def _largest(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def _error(found: Any, expected: Any, floor: float, any_dtype: bool) -> float:
    """Returns the larger of two relative errors: in the L2 norm, and of the worst entry against the largest."""
    if found is None or isinstance(found, Tensor) != isinstance(expected, Tensor):
        return math.inf
    if not isinstance(expected, Tensor):
        found, expected = (torch.tensor(number, dtype=torch.float64, device="cpu") for number in (found, expected))
    if found.shape != expected.shape or (found.dtype != expected.dtype and not any_dtype):
        return math.inf
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else math.inf
    accum_dtype = torch.promote_types(expected.dtype, torch.float32)
    found, expected = (part.detach().to_dense().to(accum_dtype) for part in (found, expected))
    gap = (found - expected).masked_fill((found == expected) | (found.isnan() & expected.isnan()), 0)
    if not gap.isfinite().all():
        return math.inf
    if not (worst := _largest(gap)):
        return 0.0
    if not (scale := max(_largest(expected), floor)):
        return math.inf
    size = max(float((expected.nan_to_num(0, 0, 0) / scale).norm()), floor / scale)
    return max(worst / scale, float((gap / scale).norm()) / size)


def _difference(name: str, found: Any, expected: Any, error: float, tolerance: float) -> str:
    if math.isfinite(error):
        return f"{name}, {describe(expected)}: error {error:.1e} (tolerance {tolerance:.0e})"
    ours, theirs = (describe(part, with_strides=False) for part in (found, expected))
    if ours != theirs:
        return f"{name}: {ours}, and the original gives {theirs}"
    is_nan = found.is_floating_point() and not found.isfinite().equal(expected.isfinite())
    return f"{name}, {theirs}: " + ("NaN or infinity in other places" if is_nan else "other values")


def describe(value: Any, with_strides: bool = True) -> str:
    """Returns a short description of a value for a message, such as ``float32[2, 8]``."""
    if isinstance(value, Tensor):
        is_strided = with_strides and value.layout == torch.strided and not value.is_contiguous()
        kind = "" if type(value) in (Tensor, torch.nn.Parameter) or not with_strides else f"{type(value).__name__} "
        strides = f" with strides {value.stride()}" if is_strided else ""
        return f"{kind}{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, (list, tuple)) and len(value) <= 8:
        return f"({', '.join(map(describe, value))})"
    is_plain = value is None or isinstance(value, (int, float, str, torch.dtype)) or hasattr(value, "_name_")
    return repr(value) if is_plain else type(value).__name__


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
