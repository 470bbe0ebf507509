"""Matches each tower (a ``TransformerBlock``, such as a vision encoder's) with its ``--set cp.NAME=N`` setting.

NAME is an attribute under which the model keeps the block, the class of a module above it, or an alias such as "vit".
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import wraps
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist

from autopatch.base.types import Function
from autopatch.patches import context
from autopatch.patches.megatron.context_parallel import groups, support

_RULE = "context-parallel-megatron.towers"
_ALIASES = {
    "vit": (
        "vision_model", "visual", "vision_tower", "image_encoder", "vision_encoder", "CLIPViTModel", "RADIOViTModel",
        "VisionModalitySubmodules",
    ),
    "audio": ("audio_tower", "audio_model", "audio_encoder", "AudioModalitySubmodules"),
}  # fmt: skip
_WRAPPED = "module"  # the attribute of DistributedDataParallel and Float16Module


class _Holder(NamedTuple):
    """A module that has the block somewhere below one of its attributes."""

    attribute: str
    kind: str  # the module's class name
    is_megatrons: bool  # Megatron chose the attribute, like the "decoder" that GPT and ViT both have


@dataclass(eq=False)
class Tower:
    """The name and the context-parallel size of one ``TransformerBlock``."""

    cp_groups: groups.ContextParallelGroups | None
    holders: list[_Holder] = field(default_factory=list)  # innermost first
    setting: str | None = None  # the NAME of the cp.NAME that applies; with None, --cp does
    has_run: bool = False

    @property
    def size(self) -> int:
        return context.cp_size() if self.setting is None else context.tower_sizes()[self.setting]

    @property
    def name(self) -> str:
        attributes = [holder.attribute for holder in self._named()]
        return ".".join(reversed(attributes)) or "TransformerBlock"

    @property
    def short_name(self) -> str:
        """Returns the NAME to suggest for ``cp.NAME``."""
        return next((holder.attribute for holder in self._named() if holder.attribute.isidentifier()), self.name)

    def settings(self) -> Iterator[str]:
        """Yields the NAME of each given ``cp.NAME`` that matches this tower, the most specific first."""
        given, named = context.tower_sizes(), self._named()
        names = [name for holder in self.holders for name in (holder.attribute * (holder in named), holder.kind)]
        for name in [*names, "TransformerBlock"]:
            aliases = (short for short, others in _ALIASES.items() if name in others)
            yield from (setting for setting in (name, *aliases) if setting in given)

    def _named(self) -> list[_Holder]:
        """Returns the holders that the script named, or else all, so that its ``decoder`` does not match the ViT's."""
        return [holder for holder in self.holders if not holder.is_megatrons] or self.holders


_towers: WeakSet[Tower] = WeakSet()


def find(block: Any) -> Tower | None:
    """Returns the module's ``Tower``, or None if it is no block."""
    tower: Tower | None = vars(block).get("_autopatch_tower")
    return tower


def of(block: Any) -> Tower:
    """Returns the block's ``Tower``, which is created on first use."""
    if (tower := find(block)) is None:
        block._autopatch_tower = tower = Tower(groups.current())
        tower.setting = next(tower.settings(), None)
        _towers.add(tower)
    return tower


def learn_names(_module: ModuleType) -> None:
    """Hooks module registration to name the towers: a block gets its name when the model assigns it to an attribute."""

    def on_assignment(owner: Any, attribute: str, child: Any) -> None:
        if child is None or attribute == _WRAPPED:
            return
        for block in child.modules():
            if support.is_block(block) and not (tower := of(block)).has_run:
                in_megatron = any(base.__module__.startswith("megatron.core.models.") for base in type(owner).__mro__)
                is_megatrons = in_megatron and block is child and attribute in ("decoder", "encoder")
                tower.holders.append(_Holder(attribute, type(owner).__name__, is_megatrons))
                tower.setting = next(tower.settings(), None)

    # torch's own keys are integers, so this one cannot collide with them.
    hooks: dict[Any, Any] = torch.nn.modules.module._global_module_registration_hooks
    context.assign_entry(hooks, _RULE, on_assignment)


def _local_towers() -> list[tuple[str, list[str]]]:
    return [(tower.name, list(tower.settings())) for tower in _towers]


def _check(found: list[tuple[str, list[str]]]) -> None:
    matched = {setting for _, settings in found for setting in settings}
    if unmatched := sorted(context.tower_sizes().keys() - matched):
        names = ", ".join(sorted({name for name, _ in found}))
        raise context.refusal(_RULE, f"cp.{unmatched[0]} matches no tower. The towers are: {names}.")


def check_settings() -> None:
    """Raises if a ``cp.NAME`` matches none of this rank's towers."""
    _check(_local_towers())


def check_on_all_stages(original: Function) -> Function:
    """Makes the first pipeline schedule raise if a ``cp.NAME`` matches no tower on any stage.

    A stage holds only some of the towers, and the start of a schedule is a point that all stages reach.
    """
    is_due = bool(context.tower_sizes())

    @wraps(original)
    def forward_backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_due
        if is_due and groups.current() is not None:
            from megatron.core import parallel_state

            group = parallel_state.get_pipeline_model_parallel_group()
            stages = [_local_towers()] * group.size()
            dist.all_gather_object(stages, _local_towers(), group=group)
            _check([tower for stage in stages for tower in stage])
            is_due = False
        return original(*args, **kwargs)

    return forward_backward
