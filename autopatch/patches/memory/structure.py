"""Looks at what a module is made of: its hooks, its code from outside the known libraries, and its state."""

from __future__ import annotations

import dis
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator
from functools import cache, cached_property
from types import CellType
from typing import Any, cast

import torch
from torch import nn

from autopatch.kernels.memory.state import Container, Part

# The hooks of these libraries fetch weights. They must run again in a recomputation, and are written for that.
_SHARDERS = ("torch.distributed.", "deepspeed.", "accelerate.", "megatron.core.distributed.")
_KNOWN = (
    "torch.nn.", "transformers.", "kernels._internals.", "kernels.layer.", "peft.", "bitsandbytes.", "megatron.core.",
    "transformer_engine.", "autopatch.", *_SHARDERS,
)  # fmt: skip
_CONTAINERS = (dict, list, set, deque, Counter, OrderedDict, defaultdict)


def _home(function: Any) -> str:
    """Returns the name of the Python module that defines a hook."""
    function = getattr(function, "func", function)
    function = getattr(function, "__func__", function)
    names = getattr(function, "__globals__", {})  # functools.wraps copies __module__, but not this
    home = str(names.get("__name__", type(function).__module__))
    is_decorated = home.startswith("torch._") and hasattr(function, "__wrapped__")  # as by torch.compiler.disable
    return _home(function.__wrapped__) if is_decorated else home


@cache
def _is_foreign(forward: Any) -> bool:
    """Says whether a ``forward``, or a wrapper around it, comes from outside the known libraries."""
    inner = getattr(forward, "__wrapped__", None)
    return not _home(forward).startswith((*_KNOWN, "torch.")) or (inner is not None and _is_foreign(inner))


@cache
def _is_record(cls: type) -> bool:
    """Says whether the objects of a class may be where the script keeps its counters."""
    is_ours = not f"{cls.__module__}.".startswith((*_KNOWN, "torch.", "builtins.", "functools.", "logging."))
    return is_ours and not issubclass(cls, (nn.Module, torch.Tensor, type))


class Structure:
    """A module and its submodules, as they are at one call of its ``forward``."""

    def __init__(self, root: nn.Module) -> None:
        self.root, self.modules = root, list(root.modules())
        everywhere = nn.modules.module
        shared = [*everywhere._global_forward_pre_hooks.values(), *everywhere._global_forward_hooks.values()]
        # The hooks that run inside the root's forward. A forward that is set on one module counts as a hook.
        self.hooks = [(root, hook) for hook in shared]
        for module in self.modules[1:]:
            if module._forward_pre_hooks or module._forward_hooks or "forward" in vars(module):
                own = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
                self.hooks += [(module, hook) for hook in (*own, vars(module).get("forward")) if hook is not None]

    def key(self) -> Hashable:
        """Returns a value that is equal for modules which run the same code."""
        hooks = (getattr(getattr(hook, "func", hook), "__code__", type(hook)) for _, hook in self.hooks)
        return self.root.training, *map(type, self.modules), *hooks

    def switches(self) -> Hashable:
        """Returns the submodules' flags and rates, such as those of dropout."""
        return tuple(value for part in self.modules for value in vars(part).values() if type(value) in (bool, float))

    def eps(self) -> float | None:
        """Returns the eps that all the norms have, or None."""
        found = {vars(part).get(name) for part in self.modules for name in ("eps", "variance_epsilon")}
        values = [value for value in found if isinstance(value, float)]
        return values[0] if len(values) == 1 else None

    def has_foreign_code(self) -> bool:
        """Says whether a ``forward`` or a hook comes from outside the known libraries."""
        return bool(self.why_not_twice()) or any(_is_foreign(type(module).forward) for module in self.modules)

    def has_backward_hooks(self) -> bool:
        return any(module._backward_hooks or module._backward_pre_hooks for module in self.modules[1:])

    def why_not_twice(self) -> str:
        """Says which hook of the script a second call would run again, or returns ""."""
        for module, hook in self.hooks:
            if not _home(hook).startswith(_KNOWN):
                return f"a hook on {type(module).__name__} would run twice"
        return ""

    def fetches_weights(self) -> bool:
        """Says whether submodules gather their own weights when they are called, as under ZeRO-3."""
        is_wrapped = any(type(module).__module__.startswith(_SHARDERS) for module in self.modules[1:])
        return is_wrapped or any(_home(hook).startswith(_SHARDERS) for _, hook in self.hooks)

    def containers(self) -> list[Container]:
        """Returns the dicts and lists that hold the modules' state, and the global ones that custom modules name."""
        return list({id(value): value for value in self._state if type(value) in _CONTAINERS}.values())

    def generators(self) -> list[Part]:
        """Returns the state of the random generators that the modules hold or name."""
        found = {id(value): value for value in self._state if torch._C.Generator in type(value).__mro__}
        return [Part(generator.get_state, generator.set_state) for generator in found.values()]

    @cached_property
    def _state(self) -> list[Any]:
        found: list[Any] = []
        skipped = ("_modules", "_parameters") if self.fetches_weights() else ("_modules",)
        for module in _outside_wrappers(self.root):
            held = (value for name, value in vars(module).items() if not (name in skipped or name.endswith("_hooks")))
            found += [vars(module), *held, *_globals_of(type(module))]
        found += [vars(value) for value in found if _is_record(cast(Any, type(value))) and hasattr(value, "__dict__")]
        return found


def _outside_wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """Yields a module and its submodules, but not those whose attributes FSDP sets anew for backward."""
    yield module
    for child in module.children():
        if not type(child).__module__.startswith(_SHARDERS):
            yield from _outside_wrappers(child)


def _globals_of(cls: type[nn.Module]) -> list[Any]:
    """Returns the globals, closure variables and class attributes that a custom module's ``forward`` may change."""
    if not _is_foreign(cls.forward) or not inspect.isfunction(forward := inspect.unwrap(cls.forward)):
        return []
    names, cells = forward.__code__.co_names, forward.__closure__ or ()
    found = [*map(forward.__globals__.get, names), *map(vars(cls).get, names), *map(_contents, cells)]
    return [*found, forward.__globals__] if _sets_a_global(forward.__code__) else found


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is not bound yet
        return None


@cache
def _sets_a_global(code: Any) -> bool:
    return any(instruction.opname == "STORE_GLOBAL" for instruction in dis.get_instructions(code))
