"""Finds a layer's process groups. Older releases of Megatron have only the global ones."""

from __future__ import annotations

from typing import Any

_GETTERS = {
    "tp": "get_tensor_model_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "cp": "get_context_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "tp_ep": "get_expert_tensor_and_model_parallel_group",
    "expt_tp": "get_expert_tensor_parallel_group",
    "expt_dp": "get_expert_data_parallel_group",
}


class Global:
    """Gives ``parallel_state``'s global groups the attribute names of a ``pg_collection``: ``tp``, ``pp`` and so on."""

    def __getattr__(self, name: str) -> Any:
        from megatron.core import parallel_state

        if name not in _GETTERS:
            raise AttributeError(name)
        return getattr(parallel_state, _GETTERS[name])()


def of(layer: Any) -> Any:
    """Returns the layer's ``pg_collection``, or the global groups if it has none."""
    return getattr(layer, "pg_collection", None) or Global()
