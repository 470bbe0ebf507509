"""``AutoModelForCausalLM`` that accepts Liger's switches."""

from __future__ import annotations

from typing import Any

from transformers import AutoModelForCausalLM

from autopatch.base.types import Function

from .monkey_patch import SWITCHES, _apply_liger_kernel_to_instance


class AutoLigerKernelForCausalLM(AutoModelForCausalLM):  # type: ignore[misc]
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        return _built(AutoModelForCausalLM.from_pretrained, pretrained_model_name_or_path, *model_args, **kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _built(AutoModelForCausalLM.from_config, config, **kwargs)


def _built(build: Function, *args: Any, **kwargs: Any) -> Any:
    switches = {name: kwargs.pop(name) for name in SWITCHES if name in kwargs}
    model = build(*args, **kwargs)
    _apply_liger_kernel_to_instance(model, **switches)
    return model
