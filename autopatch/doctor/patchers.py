"""Finds other patching tools, such as MindSpeed, that are active, imported by the script, or merely installed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from autopatch._gate import BUILT_IN_PACKAGES, GATE
from autopatch.doctor.findings import Finding, Level
from autopatch.table.rules import Rule


class _Patcher(NamedTuple):
    name: str
    modules: tuple[str, ...]  # importing one of these patches, or is the first step to it
    packs: tuple[str, ...]  # autopatch's packs that do the same job, even through other targets
    level: Level
    advice: str


_TRANSFER = _Patcher(
    "torch_npu's transfer_to_npu",
    ("torch_npu.contrib.transfer_to_npu",),
    ("device-torch",),
    "fault",
    'Remove its import, and unset TORCH_TRANSFER_TO_NPU. autopatch maps "cuda" by itself.',
)
_MINDSPEED = _Patcher(
    "MindSpeed",
    ("mindspeed.megatron_adaptor", "mindspeed_llm", "mindspeed_mm"),
    (),
    "warning",
    "Remove its import, and move your own patches to autopatch.mindspeed. To keep it: --disable 'megatron*,*-megatron'",
)
_LIGER = _Patcher(
    "Liger-Kernel",
    ("liger_kernel",),
    ("kernels-transformers",),
    "warning",
    "Use one of the two: take out apply_liger_kernel and use_liger_kernel, or give --disable kernels-transformers",
)
_KNOWN = (_TRANSFER, _MINDSPEED, _LIGER)
_NOT_PATCHERS = {
    *BUILT_IN_PACKAGES,
    *sys.stdlib_module_names,
    "autopatch",
    "torch_npu",
    "typing_extensions",
    "kernels",
    "multiprocess",
}


def _defining_modules(value: Any) -> Iterator[str]:
    """Yields the modules that define a function and its wrappers, by ``__globals__``, which ``wraps`` does not copy."""
    for _ in range(20):
        if issubclass(type(value), type):
            yield value.__module__
            return
        if (names := getattr(value, "__globals__", None)) is not None:
            yield names.get("__name__", "")
        if (value := getattr(value, "__wrapped__", None)) is None:
            return


def of_target(rule: Rule, *values: Any) -> set[str]:
    """Returns the modules of other tools that have patched a rule's target, whose objects are ``values``."""
    found = {module for value in values for module in _defining_modules(value)}
    if rule.target.parts[0] not in BUILT_IN_PACKAGES:  # an unknown library may re-export from any package
        return {module for module in found if _known(module)}
    packages = {module.partition(".")[0]: module for module in sorted(found)}
    others = {module for package, module in packages.items() if package not in _NOT_PATCHERS}
    return {module for module in found if _known(module, rule.target.parts[0])} | others


def _known(module: str, library: str = "") -> _Patcher | None:
    package = module.partition(".")[0]
    if package == "mindspeed":
        return None if library == package else _MINDSPEED
    return next((patcher for patcher in _KNOWN if _is_in(module, patcher.modules)), None)


def _is_in(module: str, parents: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{parent}.") for parent in parents)


def loaded() -> list[str]:
    return [module for patcher in _KNOWN for module in patcher.modules if sys.modules.get(module)]


def findings(
    rules: list[Rule], in_place: dict[str, list[str]], imported: list[str], script: str, stand_ins: list[str]
) -> Iterator[Finding]:
    """Yields a finding for each other tool that patches the same code as one of ``rules``, which are on.

    ``in_place`` maps each module of such a tool to the names of the rules whose targets it has patched. ``imported``
    is what ``script`` imports. The modules in ``stand_ins`` are autopatch's own, and so no other tool.
    """
    for patcher in (patcher for patcher in _KNOWN if not _is_in(patcher.modules[0], tuple(stand_ins))):
        seen = [module for module in in_place if _known(module) is patcher]
        use = "is in place once the libraries have loaded" if seen else ""
        use = use or (f"is imported by {script}" if any(_is_in(name, patcher.modules) for name in imported) else "")
        if patcher is _TRANSFER and os.environ.get("TORCH_TRANSFER_TO_NPU") == "1":
            use = "is turned on by TORCH_TRANSFER_TO_NPU"
        folders = _folders(patcher.modules[0].partition(".")[0])
        if not use and (patcher is _TRANSFER or not folders):  # transfer_to_npu ships with every torch_npu
            continue
        targets = _mindspeed_targets(folders) if patcher is _MINDSPEED else set()
        shared = {rule.pack for rule in rules if rule.pack in patcher.packs}
        shared |= {rule.name for rule in rules if rule.target.path in targets}
        shared |= {name for module in seen for name in in_place[module] if name.partition(".")[0] not in shared}
        if shared and use:
            yield Finding(
                patcher.level,
                patcher.name,
                f"It {use}, and patches the same as {_abbreviated(shared)}.",
                patcher.advice,
            )
        elif shared:
            problem = f"It is installed. If your script uses it, it patches the same as {_abbreviated(shared)}."
            yield Finding("note", patcher.name, problem, patcher.advice)
    for module, names in in_place.items():
        if not _known(module):
            advice = 'Make sure that both are meant. "autopatch verify" shows whether the numbers hold.'
            yield Finding("warning", module, f"It has patched the target of {_abbreviated(names)} too.", advice)


def _abbreviated(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)


def _folders(package: str) -> list[str]:
    spec = GATE.find_unhooked(package, None)
    return list(spec.submodule_search_locations or ()) if spec else []


def _mindspeed_targets(folders: list[str]) -> set[str]:
    """Returns the targets of the ``register_patch`` calls in MindSpeed's source folders."""
    targets = set()
    for path in (path for folder in folders for path in Path(folder).rglob("*.py")):
        with suppress(OSError):
            targets.update(re.findall(r"""register_patch\(\s*["']([\w.]+)["']""", path.read_text("utf-8", "replace")))
    return targets
