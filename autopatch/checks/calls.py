"""Chooses which calls ``--check`` compares with the original, and decides whether a rule's patch may take each."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from autopatch.base import machine, outcomes, process
from autopatch.base.types import Device, Function
from autopatch.checks import compare, reference
from autopatch.checks.check_log import RuleChecks
from autopatch.checks.compare import CheckedCall, Unchecked

_CALLS_PER_SIGNATURE = 2  # how many calls with each signature are compared, in each layer


class CheckedRule(Protocol):
    """Declares what a comparison needs from the rule under test and from the run."""

    checks: RuleChecks

    def device(self) -> Device:
        """Returns the device that "cuda" means."""

    def uncounted(self) -> AbstractContextManager[None]:
        """Keeps the calls made inside it out of the report."""

    def announce(self, mismatch: str) -> None:
        """Warns of a mismatch from whichever rank it happens on, or raises."""


def approves(
    rule: CheckedRule, patched: Function, original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> bool:
    """Says whether ``patched`` may take this call, and compares it with ``original`` if the call is of a new kind."""
    checks = rule.checks
    if outcomes.is_trial() or torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
        return not checks.mismatch
    callers = _calling_layers()
    layer = args[0] if args and isinstance(args[0], nn.Module) else next(iter(callers), None)
    site = id(layer), torch.is_grad_enabled(), _signature(args), _signature(list(kwargs.items()))
    is_backward = torch._C._current_graph_task_id() != -1
    if is_backward and site in checks.ran_forward:  # a checkpoint's recomputation must run what forward ran
        return checks.ran_forward[site]
    if not checks.mismatch and checks.tries[site] < _CALLS_PER_SIGNATURE:
        checks.tries[site] += 1
        call = CheckedCall.of(original, args, kwargs)
        if differences := _differences(rule, patched, original, call):
            checks.mismatch = _bug_report(differences, call, layer, callers)
            rule.announce(checks.mismatch)
    if not is_backward:
        checks.ran_forward[site] = not checks.mismatch
    return not checks.mismatch


def _differences(rule: CheckedRule, patched: Function, original: Function, call: CheckedCall) -> list[str]:
    """Runs both functions on copies of the call, logs the outcome, and returns a line for each difference."""
    checks = rule.checks
    try:
        with rule.uncounted(), outcomes.trial(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            baseline = reference.independent(original) if rule.device() == "npu" else original
            verdict = compare.compare(patched, baseline, call)
    except Unchecked as reason:
        checks.unchecked.update(reason.args)
        return []
    except Exception as error:
        checks.unchecked[f"comparing raised {type(error).__name__}"] += 1
        return []
    if not verdict.differences:
        checks.note_agreement(verdict.error, verdict.tolerance, verdict.has_gradients)
    return verdict.differences


def _signature(value: Any) -> Any:
    """Returns a signature of what may select another code path: types, dtypes, flags, and which sizes are 1."""
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return type(value), value.dtype, value.requires_grad, *(size == 1 for size in value.shape)
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value[:16]))
    return value if isinstance(value, bool) else type(value)


def _calling_layers() -> list[nn.Module]:
    """Returns the modules whose calls are on the stack, innermost first."""
    layers = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_call_impl" and isinstance(layer := frame.f_locals.get("self"), nn.Module):
            layers.append(layer)
        frame = frame.f_back
    return layers


def _bug_report(differences: list[str], call: CheckedCall, layer: nn.Module | None, callers: list[nn.Module]) -> str:
    tensors = [value for name, given in call.items() for _, value in compare.leaves(given, name)]
    device = next((value.device for value in tensors if isinstance(value, Tensor)), torch.device("cpu"))
    state = [_name_of(device), "with gradients" if torch.is_grad_enabled() else "without gradients"]
    if torch.is_autocast_enabled(device.type):
        state.append(f"autocast to {torch.get_autocast_dtype(device.type)}")
    if process.rank() is not None:
        state.append(f"rank {process.rank()} of {process.world_size()}")
    facts = {
        "layer": [_path_of(layer, callers)],
        "differs": differences[:8],
        "inputs": [f"{name} = {compare.describe(value)}" for name, value in call.items()],
        "ran on": [", ".join(state)],
        "versions": [machine.describe(machine.installed())],
    }
    rows = [(label * (not n), line) for label, lines in facts.items() for n, line in enumerate(lines)]
    return "\n".join(f"  {label:9} {line}" for label, line in rows)


def _path_of(layer: nn.Module | None, callers: list[nn.Module]) -> str:
    if layer is None:
        return "none: no module made the call"
    paths = (path for root in reversed(callers) for path, module in root.named_modules() if module is layer)
    path = next(paths, "")
    return f"{path} ({type(layer).__name__})" if path else type(layer).__name__


def _name_of(device: torch.device) -> str:
    get_name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{device} ({get_name(device)})" if get_name else str(device)
