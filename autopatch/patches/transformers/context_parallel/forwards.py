"""Takes over the ``forward`` of some modules for the length of a block, so that the model still copies and pickles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn

from autopatch.base.types import Function
from autopatch.patches import compiling


@contextmanager
def replaced(modules: list[nn.Module], run: Function) -> Iterator[None]:
    """Makes each module call ``run(module, its_forward, *args, **kwargs)``. Hooks and FSDP run around that.

    ``run`` is never compiled, even if the script has compiled the module.
    """
    own = [vars(module).get("forward") for module in modules]
    for module in modules:
        forward = module.forward
        vars(module)["forward"] = stand_in = partial(compiling.outside_graphs(run), module, forward)
        vars(stand_in)["__wrapped__"] = forward  # for code that reads its signature
    try:
        yield
    finally:
        for module, before in zip(modules, own, strict=True):
            vars(module).pop("forward")
            if before is not None:
                vars(module)["forward"] = before


def children_of(module: nn.Module) -> list[nn.Module]:
    """Returns the modules that this one's code calls: its children, and the members of its lists and dicts."""
    found: list[nn.Module] = []
    for child in module.children():
        found += children_of(child) if type(child).forward is nn.Module.forward else [child]
    return list(dict.fromkeys(found))
