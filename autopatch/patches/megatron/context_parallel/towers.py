"""Each ``TransformerBlock`` is a tower. Its size follows from the names under which the model keeps it."""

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
from autopatch.patches.megatron.context_parallel import groups

_RULE = "context-parallel-megatron.towers"
_USUAL_NAMES = {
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
    kind: str
    is_megatrons: bool  # as the "decoder" that GPT and ViT both have


@dataclass(eq=False)
class Tower:
    peers: groups.Peers | None
    holders: list[_Holder] = field(default_factory=list)  # innermost first
    setting: str | None = None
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
        """What to write after ``cp.``."""
        return next((holder.attribute for holder in self._named() if holder.attribute.isidentifier()), self.name)

    def settings(self) -> Iterator[str]:
        """Those that mean this tower, the most specific first."""
        given, named = context.tower_sizes(), self._named()
        names = [name for holder in self.holders for name in (holder.attribute * (holder in named), holder.kind)]
        for name in [*names, "TransformerBlock"]:
            usual = (short for short, others in _USUAL_NAMES.items() if name in others)
            yield from (setting for setting in (name, *usual) if setting in given)

    def _named(self) -> list[_Holder]:
        """The script's own names, if it gives any: its ``decoder`` must not mean the ViT's as well."""
        return [holder for holder in self.holders if not holder.is_megatrons] or self.holders


_towers: WeakSet[Tower] = WeakSet()


def of(block: Any) -> Tower:
    tower: Tower | None = vars(block).get("_autopatch_tower")
    if tower is None:
        block._autopatch_tower = tower = Tower(groups.peers())
        tower.setting = next(tower.settings(), None)
        _towers.add(tower)
    return tower


def learn_names(module: ModuleType) -> None:
    """A tower gets its name only after it is built, when the model assigns it to an attribute."""

    def on_assignment(owner: Any, attribute: str, child: Any) -> None:
        if child is None or attribute == _WRAPPED:
            return
        for block in child.modules():
            if isinstance(block, module.TransformerBlock) and not (tower := of(block)).has_run:
                in_megatron = any(base.__module__.startswith("megatron.core.models.") for base in type(owner).__mro__)
                is_megatrons = in_megatron and block is child and attribute in ("decoder", "encoder")
                tower.holders.append(_Holder(attribute, type(owner).__name__, is_megatrons))
                tower.setting = next(tower.settings(), None)

    context.assign_entry(torch.nn.modules.module._global_module_registration_hooks, _RULE, on_assignment)


def _found() -> list[tuple[str, list[str]]]:
    return [(tower.name, list(tower.settings())) for tower in _towers]


def _check(found: list[tuple[str, list[str]]]) -> None:
    matched = {setting for _, settings in found for setting in settings}
    if unmatched := sorted(context.tower_sizes().keys() - matched):
        names = ", ".join(sorted({name for name, _ in found}))
        raise context.refusal(_RULE, f"cp.{unmatched[0]} matches no tower. The towers are: {names}.")


def check_settings() -> None:
    _check(_found())


def check_on_all_stages(original: Function) -> Function:
    """A stage holds only some of the towers, and the start of a schedule is where all stages meet."""
    is_due = bool(context.tower_sizes())

    @wraps(original)
    def forward_backward(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_due
        if is_due and groups.peers() is not None:
            from megatron.core import parallel_state

            group = parallel_state.get_pipeline_model_parallel_group()
            stages = [_found()] * group.size()
            dist.all_gather_object(stages, _found(), group=group)
            _check([tower for stage in stages for tower in stage])
            is_due = False
        return original(*args, **kwargs)

    return forward_backward
