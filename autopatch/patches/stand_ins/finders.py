"""Decides, for each import of a CUDA-only package, whether it gets the stand-in, the real package or nothing.

A stand-in serves only part of its package. So a library that probes for the package is told that it is absent, and
keeps to its own fallback. The script's probes, and every import that has no fallback, get the stand-in.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType

from autopatch.patches import context
from autopatch.patches.stand_ins import hiding, probes
from autopatch.patches.torch import callers

# These may count as the script when they ask for CUDA, but they probe as libraries do.
_FRAMEWORKS = ("autopatch", "megatron", "lightning", "lightning_fabric", "pytorch_lightning")


@dataclass(frozen=True)
class Finder:
    """Is what a rule's ``finder`` key names. The engine calls it."""

    hides_installed: bool = False
    answers_script_probes: bool = True
    is_sign_of_a_device: bool = False  # so whoever would survive without it is told that it is absent
    joins_folder: bool = False  # whether the modules in a mere folder of the package's name come before the stand-in's
    # For each package, a module that only its port to Ascend has. That port is left alone on an NPU.
    ascend_ports: Mapping[str, str] = field(default_factory=dict)

    def choose(
        self, installed: ModuleSpec | None, stand_in: ModuleSpec, applies: Callable[[], bool]
    ) -> ModuleSpec | None:
        """Returns the spec to import, or None for none. ``applies`` tests the rule's conditions, such as the device."""
        if installed is not None and installed.origin is None and not _is_in_environment(installed):
            if self.joins_folder:
                paths = [*(installed.submodule_search_locations or ()), *(stand_in.submodule_search_locations or ())]
                stand_in.submodule_search_locations = paths
                return stand_in if self.is_wanted() and applies() else installed
            installed = None  # a mere folder of that name, such as the checkout that the package was built from
        if installed is not None and not (self.hides_installed and _is_in_environment(installed)):
            return installed
        is_wanted = self.is_wanted()
        if installed is None and not is_wanted:
            return None
        if "torch" not in sys.modules and importlib.util.find_spec("torch") is not None:
            importlib.import_module("torch")  # only torch can tell the device
        if not applies() or (installed is not None and self._is_ascend_port(stand_in.name)):
            return installed
        if installed is not None:
            hiding.hide_installed(stand_in.name)
        if is_wanted and probes.is_find_spec():
            hiding.give_version(stand_in.name, lambda: _is_script(probes.asker()))
        return stand_in if is_wanted else None

    def is_wanted(self) -> bool:
        """Says whether the import that is under way gets the stand-in."""
        frame = probes.prober(any_handler=self.is_sign_of_a_device)
        return frame is None or (self.answers_script_probes and _is_script(frame))

    def loaded(self, name: str, rule: str) -> None:
        hiding.hide_stand_in(name, rule, self.is_wanted)

    def _is_ascend_port(self, name: str) -> bool:
        return name in self.ascend_ports and context.device() == "npu" and _is_on_disk(self.ascend_ports[name])


where_missing = Finder()
instead_of_installed = Finder(hides_installed=True)
unless_ascend_port = Finder(
    hides_installed=True,
    ascend_ports={"apex": "apex.optimizers.npu_fused_adam", "liger_kernel": "triton.backends.ascend"},
)
only_if_required = Finder(answers_script_probes=False)
beside_own_modules = Finder(answers_script_probes=False, joins_folder=True)
only_if_fatal = Finder(answers_script_probes=False, is_sign_of_a_device=True)


def _is_script(frame: FrameType | None) -> bool:
    if frame is None or probes.package_of(frame) in _FRAMEWORKS:
        return False
    return callers.Audience().includes(frame.f_code, frame.f_globals)


def _is_in_environment(spec: ModuleSpec) -> bool:
    """Says whether pip installed a package. If not, it is the program's own, and may well run on any device."""
    path = spec.origin or next(iter(spec.submodule_search_locations or [""]))
    return not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))


def _is_on_disk(module: str) -> bool:
    """Looks for a dotted module, without importing its packages."""
    path: list[str] | None = None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True
