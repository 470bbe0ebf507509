"""Transformer Engine's layers save their FP8 scales as ``_extra_state``. Ours load a state with or without it."""

from __future__ import annotations

from typing import Any

from torch import nn


class IgnoresExtraState(nn.Module):  # type: ignore[misc]
    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in [name for name in state if name.startswith(f"{prefix}_extra_state")]:
            del state[name]
        if isinstance(self, WithEmptyExtraState):
            state[f"{prefix}_extra_state"] = None
        super()._load_from_state_dict(state, prefix, *args, **kwargs)


class WithEmptyExtraState(IgnoresExtraState):
    """Also saves the entry, as Megatron's own linear layers do."""

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: Any) -> None:
        pass
