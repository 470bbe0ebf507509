"""Implements MindSpeed's patch manager on autopatch, so that a patch table needs only its import line changed.

The patches wait for their modules to load, and the report shows them in the pack "mindspeed".
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

from autopatch.runtime import api
from autopatch.runtime import mindspeed_adaptor as _adaptor
from autopatch.runtime.mindspeed_table import Entry, refresh_adapter

__all__ = ["MindSpeedPatchesManager"]


class MindSpeedPatchesManager:
    patches_info: ClassVar[dict[str, Entry]] = {}

    @staticmethod
    def register_patch(
        orig_func_name: str, new_func: Any = None, force_patch: bool = False, create_dummy: bool = False
    ) -> None:
        """Records a patch, which ``apply_patches`` installs.

        A function whose name ends in "wrapper" or "decorator" wraps the target; anything else replaces it, and a
        second replacement needs ``force_patch``. ``create_dummy`` creates the target and its packages if absent.
        """
        entries = MindSpeedPatchesManager.patches_info
        if orig_func_name in entries:
            entries[orig_func_name].set_patch_func(new_func, force_patch)
        else:
            entries[orig_func_name] = Entry(orig_func_name, new_func)
        entries[orig_func_name].create_dummy |= create_dummy

    @staticmethod
    def apply_patches() -> None:
        """Patches the modules that have loaded, and each of the others as it loads. Activates autopatch if need be."""
        entries = [entry for entry in MindSpeedPatchesManager.patches_info.values() if not entry.is_applied]
        api.remove_rules(rule for entry in entries for rule in entry.rules)
        rules = dict.fromkeys(rule for entry in entries for rule in entry.new_rules())
        api.add_rules([rule for rule in rules if not api.is_registered(rule)])
        refresh_adapter()

    @staticmethod
    def remove_patches() -> None:
        """Restores every target at once, and forgets its patches. What ``create_dummy`` created stays."""
        entries = MindSpeedPatchesManager.patches_info.values()
        api.remove_rules(rule for entry in entries for rule in entry.rules)
        for entry in entries:
            entry.clear()
        refresh_adapter()

    @staticmethod
    def remove_wrappers(
        orig_func_name: str, wrappers_name: str | Iterable[str] | None, remove_check: bool = True
    ) -> None:
        """Drops the wrappers of these names, or with None all of them, from the next ``apply_patches`` on."""
        entry = MindSpeedPatchesManager.patches_info.get(orig_func_name)
        if entry is None:
            raise ValueError(f"no patch is registered for {orig_func_name}")
        if not entry.remove_wrappers(wrappers_name) and remove_check:
            raise RuntimeError(f"{orig_func_name} has no wrapper called {wrappers_name!r}")


# What the stand-in for mindspeed.megatron_adaptor does. They are not public under these names.
_repatch, _watch_flags = _adaptor.repatch, _adaptor.watch_flags
