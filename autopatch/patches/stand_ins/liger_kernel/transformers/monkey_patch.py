"""Liger's ``apply_liger_kernel_to_*`` functions.

autopatch's kernels reach every transformers model as it is built, and give the numbers of its own layers. So Liger's
switches for single layers have nothing left to do. What remains is the arguments that Liger adds to ``forward``.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from autopatch.base.types import Function
from autopatch.patches.stand_ins.liger_models import extend_forward

PREFIX = "apply_liger_kernel_to_"
SWITCHES = (
    "rope", "cross_entropy", "fused_linear_cross_entropy", "rms_norm", "layer_norm", "swiglu", "geglu", "relu_squared",
)  # fmt: skip
_CLASS_NAMES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


def _apply_liger_kernel(model_type: str, **kwargs: Any) -> None:
    if kwargs.get("fused_linear_cross_entropy", True):
        for names in _CLASS_NAMES:
            if model_type in names:
                extend_forward(getattr(transformers, names[model_type]))


def _apply_liger_kernel_to_instance(model: Any, **kwargs: Any) -> None:
    if kwargs.get("fused_linear_cross_entropy", True):
        extend_forward(type(model.get_base_model() if hasattr(model, "get_base_model") else model))


@cache
def _apply_function(model_type: str) -> Function:
    def apply(
        rope: bool = True,
        cross_entropy: bool = False,
        fused_linear_cross_entropy: bool = True,
        rms_norm: bool = True,
        swiglu: bool = True,
        model: Any = None,
        *,
        layer_norm: bool = True,
        geglu: bool = True,
        relu_squared: bool = True,
    ) -> None:
        if model is None:
            _apply_liger_kernel(model_type, fused_linear_cross_entropy=fused_linear_cross_entropy)
        else:
            _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=fused_linear_cross_entropy)

    apply.__name__ = apply.__qualname__ = PREFIX + model_type
    return apply


MODEL_TYPE_TO_APPLY_LIGER_FN = {name: _apply_function(name) for names in _CLASS_NAMES for name in names}


def __getattr__(name: str) -> Function:
    if not name.startswith(PREFIX):
        raise AttributeError(f"autopatch's stand-in for {__name__} has no attribute {name!r}")
    return _apply_function(name.removeprefix(PREFIX))
