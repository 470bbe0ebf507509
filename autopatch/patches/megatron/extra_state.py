"""Lets our layers load checkpoints with or without ``_extra_state``, where Transformer Engine keeps FP8 scales."""

from __future__ import annotations

from typing import Any

from torch import nn


class IgnoresExtraState(nn.Module):
    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        for name in [name for name in state if name.startswith(f"{prefix}_extra_state")]:
            del state[name]
        if isinstance(self, WithEmptyExtraState):
            state[f"{prefix}_extra_state"] = None
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


class WithEmptyExtraState(IgnoresExtraState):
    """Also saves an empty ``_extra_state``, as Megatron's own linear layers do."""

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: Any) -> None:
        pass
