"""Updates the tables in which torch looks up its own functions by identity, so that they hold the patched ones."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from types import ModuleType
from typing import Any

from autopatch.base.errors import AutopatchError
from autopatch.base.types import Function
from autopatch.patches import context


def _needs_its_patch(function: Any) -> list[Any]:
    """Returns the rules whose wrap of a function TorchScript must not leave out."""
    rules = context.rules_on(function)
    return [rule for rule in rules if rule.action == "wrap" and rule.traits.torchscript == "patched"]


def register_patches(torch: ModuleType) -> None:
    """Registers the patched functions with TorchScript, ``__torch_function__``, lazy modules and default devices."""
    builtins = torch.jit._builtins
    functions = type(torch._C._VariableFunctions)
    for module in (torch, torch.fft, torch.nn.functional):
        for name, patch in list(vars(module).items()):
            if not inspect.isfunction(patch) or not context.rules_on(patch):
                continue
            # __torch_function__ gets its "func" from here, and compares it with torch.<name>.
            if module is torch and name in vars(functions):
                context.assign(functions, name, staticmethod(patch))
            operator = builtins._find_builtin(inspect.unwrap(patch))
            if operator and not _needs_its_patch(patch):
                builtins._register_builtin(patch, operator)

    lazy = torch.nn.parameter.UninitializedTensorMixin
    present = [getattr(torch.Tensor, method.__name__, method) for method in lazy._allowed_methods]
    context.assign(lazy, "_allowed_methods", present)
    if "torch.utils._device" in sys.modules:
        sys.modules["torch.utils._device"]._device_constructors.cache_clear()


def refuse_wrapped_source(original: Function) -> Function:
    """Makes ``torch.jit.script`` raise for a wrapped function, whose source it would compile without the wrap."""

    @wraps(original)
    def parse(fn: Any, *args: Any, **kwargs: Any) -> Any:
        for rule in _needs_its_patch(fn):
            raise AutopatchError(
                f"torch.jit.script would compile {rule.target.text} without the wrap of {rule}. "
                f'Write that rule as a "replace", or skip it: AUTOPATCH_DISABLE={rule.name}'
            )
        return original(fn, *args, **kwargs)

    return parse
