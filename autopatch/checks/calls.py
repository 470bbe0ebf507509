"""Chooses which calls to compare, and decides whether a rule's code may run."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from autopatch._gate import GATE
from autopatch.base import machine, outcomes, process
from autopatch.base.errors import AutopatchError, StrictError
from autopatch.checks import compare
from autopatch.checks.compare import CheckedCall, Unchecked
from autopatch.engine.counting import at_trace_time
from autopatch.patches.arguments import Function

if TYPE_CHECKING:
    from autopatch.checks.check_log import RuleChecks
    from autopatch.engine.session import Session

_CALLS = 2  # of each kind, in each layer


def approves(
    rule: str,
    patched: Function,
    original: Function,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    *,
    can_fall_back: bool = True,
) -> bool:
    """Whether ``patched`` may take this call. Both sides run on copies, so the caller still has to make it."""
    session = GATE.session
    if session is None:
        return True
    if torch.compiler.is_compiling():
        return bool(_note_compiled(rule))
    checks = session.checks.of(rule)
    if outcomes.is_trial() or torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
        return not checks.mismatch
    callers = _calling_layers()
    layer = args[0] if args and isinstance(args[0], nn.Module) else next(iter(callers), None)
    site = id(layer), torch.is_grad_enabled(), _kind(args), _kind(list(kwargs.items()))
    is_backward = torch._C._current_graph_task_id() != -1
    if is_backward and site in checks.ran_forward:  # checkpointing must repeat what forward did
        return checks.ran_forward[site]
    if not checks.mismatch and checks.tries[site] < _CALLS:
        checks.tries[site] += 1
        call = CheckedCall.of(original, args, kwargs)
        if differences := _differences(session, checks, patched, original, call):
            checks.mismatch = _bug_report(differences, call, layer, callers)
            _announce(session, rule, checks.mismatch, can_fall_back)
    if not is_backward:
        checks.ran_forward[site] = not checks.mismatch
    return not checks.mismatch


@at_trace_time
def _note_compiled(rule: str) -> bool:
    assert GATE.session is not None
    checks = GATE.session.checks.of(rule)
    checks.unchecked["torch.compile traced it"] += 1
    return not checks.mismatch


def _differences(
    session: Session, checks: RuleChecks, patched: Function, original: Function, call: CheckedCall
) -> list[str]:
    tallies = [(state.tally, state.tally.calls) for state in session.states.values()]
    try:
        with outcomes.trial(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            verdict = compare.compare(patched, original, call)
    except Unchecked as reason:
        checks.unchecked.update(reason.args)
        return []
    except Exception as error:
        checks.unchecked[f"comparing raised {type(error).__name__}"] += 1
        return []
    finally:
        for tally, calls in tallies:
            tally.calls = calls
    if not verdict.differences:
        checks.note_agreement(verdict.error, verdict.tolerance, verdict.has_gradients)
    return verdict.differences


def _kind(value: Any) -> Any:
    """What may send a call another way. Sizes are left out, but for a size of 1, as in decoding."""
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return type(value), value.dtype, value.requires_grad, *(size == 1 for size in value.shape)
    if isinstance(value, (list, tuple)):
        return tuple(map(_kind, value[:16]))
    return value if isinstance(value, bool) else type(value)


def _calling_layers() -> list[nn.Module]:
    """Innermost first."""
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
    ask = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{device} ({ask(device)})" if ask else str(device)


def _announce(session: Session, name: str, report: str, can_fall_back: bool) -> None:
    """From whichever rank it happens on."""
    head = f"{session.table.rules.get(name, name)} failed --check."
    advice = f"  To run without it: --disable {name}"
    if session.table.options.strict:
        raise StrictError(f"{head}\n{report}\n{advice}")
    if not can_fall_back:
        raise AutopatchError(f"{head} The original cannot take over in mid-run.\n{report}\n{advice}")
    process.say(f"warning: {head} The original runs in its place from now on.\n{report}\n{advice}")
