"""torch knows its own functions by identity in several tables. These keep them true once patched."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from types import ModuleType
from typing import Any

from autopatch.base.errors import AutopatchError
from autopatch.patches import context
from autopatch.patches.arguments import Function
from autopatch.table.rules import Rule

# A call that torch can run as it stands gives the same result with their wraps and without.
_KEEP_RESULTS = ("device", "compat")


def _rules_on(function: Any) -> list[Rule]:
    """The rules in a stack of wraps, outermost first."""
    rules: dict[Rule, None] = {}

    def note(layer: Any) -> bool:
        rule = getattr(layer, "_autopatch_rule", None)
        if isinstance(rule, Rule):
            rules[rule] = None
        return False

    inspect.unwrap(function, stop=note)
    return list(rules)


def _changes_results(function: Any) -> Rule | None:
    return next(
        (rule for rule in _rules_on(function) if rule.action == "wrap" and rule.family not in _KEEP_RESULTS), None
    )


def introduce_patches(torch: ModuleType) -> None:
    builtins = torch.jit._builtins
    functions = type(torch._C._VariableFunctions)
    for module in (torch, torch.fft, torch.nn.functional):
        for name, patch in list(vars(module).items()):
            if not inspect.isfunction(patch) or not _rules_on(patch):
                continue
            # __torch_function__ gets its "func" from here, and compares it with torch.<name>.
            if module is torch and name in vars(functions):
                context.assign(functions, name, staticmethod(patch))
            operator = builtins._find_builtin(inspect.unwrap(patch))
            if operator and not _changes_results(patch):
                builtins._register_builtin(patch, operator)

    lazy = torch.nn.parameter.UninitializedTensorMixin
    present = [getattr(torch.Tensor, method.__name__, method) for method in lazy._allowed_methods]
    context.assign(lazy, "_allowed_methods", present)
    if "torch.utils._device" in sys.modules:
        sys.modules["torch.utils._device"]._device_constructors.cache_clear()


def refuse_wrapped_source(original: Function) -> Function:
    @wraps(original)
    def parse(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if rule := _changes_results(fn):
            raise AutopatchError(
                f"torch.jit.script would compile {rule.target.text} without the wrap of {rule}. "
                f'Write that rule as a "replace", or skip it: AUTOPATCH_DISABLE={rule.name}'
            )
        return original(fn, *args, **kwargs)

    return parse
