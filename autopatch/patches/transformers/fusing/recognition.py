"""Decides whether a call is one of the standard layer: by its traced operations, then by a small numeric probe."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from autopatch.base import outcomes
from autopatch.patches import stock_torch
from autopatch.patches.transformers.fusing.tracing import Trace, Unlike

Plan = TypeVar("Plan")
DIFFERS = "its values or gradients differ from the standard layer's"
# What layers of every kind may do beside their own arithmetic.
COMMON_OPERATIONS = {
    "add", "sub", "mul", "truediv", "div", "neg", "pow", "floordiv", "getitem", "shape", "size", "dtype", "device",
    "to", "float", "type", "type_as", "contiguous", "view", "reshape", "transpose", "permute", "expand", "unsqueeze",
    "flatten",
}  # fmt: skip
_MOST_VARIANTS = 256
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Verdicts(Generic[Plan]):
    """The plan, or the reason that there is none, for each way in which one function gets called."""

    def __init__(self) -> None:
        self._known: dict[object, list[tuple[Trace, Plan | str]]] = {}
        self._count = 0

    def get(self, key: object, layer: Any, recognise: Callable[[Trace], Plan]) -> Plan | str:
        for trace, verdict in self._known.get(key, ()):
            if trace.admits(layer):
                return verdict
        if self._count >= _MOST_VARIANTS:
            return "its settings keep changing"
        self._count += 1
        trace = Trace()
        verdict = _in_clean_thread(lambda: recognise(trace))
        self._known.setdefault(key, []).append((trace, verdict))
        return verdict


def _in_clean_thread(recognise: Callable[[], Plan]) -> Plan | str:
    """Autocast, checkpointing, inference mode and the default device all belong to a thread."""
    verdicts: list[Plan | str] = []

    def run() -> None:
        try:
            with outcomes.trial():
                verdicts.append(recognise())
        except Unlike as reason:
            verdicts.append(str(reason))
        except Exception as error:
            verdicts.append(f"the probe raised {type(error).__name__}")

    thread = threading.Thread(target=run, name="autopatch probe")
    thread.start()
    thread.join()
    return verdicts[0]


def why_no_kernel(*tensors: Any, replaces: stock_torch.Replaced | None = None) -> str:
    """Empty if a kernel may run now, on these, in place of those functions of torch."""
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            return f"it was given a {type(tensor).__name__}"
        if tensor.dtype not in _FLOATS or tensor.is_meta or tensor.is_nested or tensor.device != tensors[0].device:
            return "it was given float64, meta or nested tensors, or tensors on two devices"
    if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it ran under torch.jit.trace or torch.func"
    return stock_torch.why_in_a_mode() if replaces is None else replaces.why_changed()


def random_tensors(**shapes: Iterable[int]) -> dict[str, Tensor]:
    """From a generator of their own, so that the script's random numbers stay as they are."""
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(*shape, generator=generator, dtype=torch.float32) for name, shape in shapes.items()}


def agree(one: Callable[..., Any], other: Callable[..., Any], inputs: Mapping[str, Tensor]) -> bool:
    """Whether two functions of these inputs give the same tensors, and the same gradients."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    results = []
    for function in (one, other):
        outputs = function(leaves)
        upstream = random_tensors(**{str(index): output.shape for index, output in enumerate(outputs)})
        total = sum((output * weight).sum() for output, weight in zip(outputs, upstream.values(), strict=True))
        results.append([*outputs, *torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)])
    return len(results[0]) == len(results[1]) and all(
        found.shape == expected.shape and (found - expected).norm() <= 2e-5 * expected.norm()
        for found, expected in zip(*results, strict=True)
    )
