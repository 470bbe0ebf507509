"""Decides whether a function computes a standard layer: by its traced operations, then by a small numerical check."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from autopatch.base import outcomes
from autopatch.patches import stock_torch
from autopatch.patches.fusing.tracing import NotStandard, Trace

Plan = TypeVar("Plan")
DIFFERS = "its values or gradients differ from the standard layer's"
# The operations that a layer of any kind may use, beside those of its own formula.
COMMON_OPERATIONS = {
    "add", "sub", "mul", "truediv", "div", "neg", "pow", "floordiv", "getitem", "shape", "size", "dtype", "device",
    "to", "float", "type", "type_as", "contiguous", "view", "reshape", "transpose", "permute", "expand", "unsqueeze",
    "flatten",
}  # fmt: skip
_MAX_VARIANTS = 256
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Verdicts(Generic[Plan]):
    """Caches, for each way in which one function is called, the plan for its kernel or why there is none."""

    def __init__(self) -> None:
        self._known: dict[object, list[tuple[Trace, Plan | str]]] = {}
        self._count = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Leaves the traces out of a pickle. cloudpickle copies a script's classes, with their wrapped methods."""
        return Verdicts, ()

    def get(self, key: object, layer: Any, recognise: Callable[[Trace], Plan]) -> Plan | str:
        """Returns the verdict cached under ``key`` whose guards hold for ``layer``, or else runs ``recognise``.

        ``recognise`` fills an empty trace, and returns a plan or raises ``NotStandard``.
        """
        for trace, verdict in self._known.get(key, ()):
            if trace.admits(layer):
                return verdict
        if self._count >= _MAX_VARIANTS:
            return "its settings keep changing"
        self._count += 1
        trace = Trace()
        verdict = _in_clean_thread(lambda: recognise(trace))
        self._known.setdefault(key, []).append((trace, verdict))
        return verdict


def _in_clean_thread(recognise: Callable[[], Plan]) -> Plan | str:
    """Runs ``recognise`` in a new thread, and returns its plan or the reason that it failed.

    Autocast, checkpointing, inference mode and the default device are all thread-local, so the caller's do not apply.
    """
    verdicts: list[Plan | str] = []

    def run() -> None:
        try:
            with outcomes.trial():
                verdicts.append(recognise())
        except NotStandard as reason:
            verdicts.append(str(reason))
        except Exception as error:
            verdicts.append(f"tracing or checking it raised {type(error).__name__}")

    thread = threading.Thread(target=run, name="autopatch recognition")
    thread.start()
    thread.join()
    return verdicts[0]


def why_no_kernel(*tensors: Any, replaces: stock_torch.Replaced | None = None) -> str:
    """Returns the reason that no kernel may run on these tensors now, or "" if one may.

    ``replaces`` names the torch functions that the kernel would bypass, which other code must not have changed.
    """
    return why_not_plain(*tensors) or (replaces.why_changed() if replaces else stock_torch.why_function_mode())


def why_not_plain(*tensors: Any) -> str:
    """Returns the reason that these are not ordinary floating-point tensors in eager mode, or "" if they are."""
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            return f"it was given a {type(tensor).__name__}"
        if tensor.dtype not in _FLOATS or tensor.is_meta or tensor.is_nested or tensor.device != tensors[0].device:
            return "it was given float64, meta or nested tensors, or tensors on two devices"
    if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it ran under torch.jit.trace or torch.func"
    return ""


def random_tensors(**shapes: Iterable[int]) -> dict[str, Tensor]:
    """Returns a random float32 tensor for each shape, without drawing from the script's generator."""
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(*shape, generator=generator, dtype=torch.float32) for name, shape in shapes.items()}


def agree(one: Callable[..., Any], other: Callable[..., Any], inputs: Mapping[str, Tensor]) -> bool:
    """Says whether two functions, which each take the dict of inputs, give the same outputs and gradients."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    results = []
    for function in (one, other):
        outputs = function(leaves)
        grad_outputs = random_tensors(**{str(index): output.shape for index, output in enumerate(outputs)})
        total: Any = sum((output * grad).sum() for output, grad in zip(outputs, grad_outputs.values(), strict=True))
        results.append([*outputs, *torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)])
    return len(results[0]) == len(results[1]) and all(
        found.shape == expected.shape and (found - expected).norm() <= 2e-5 * expected.norm()
        for found, expected in zip(*results, strict=True)
    )
