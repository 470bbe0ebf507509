"""Liger's modules, and its functions that patch transformers. Only the second kind imports transformers."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from autopatch.patches.stand_ins import unserved

from .cross_entropy import LigerCrossEntropyLoss
from .fused_linear_cross_entropy import LigerFusedLinearCrossEntropyLoss
from .geglu import LigerGEGLUMLP
from .layer_norm import LigerLayerNorm
from .rms_norm import LigerRMSNorm
from .rope import liger_rotary_pos_emb
from .swiglu import LigerBlockSparseTop2MLP, LigerPhi3SwiGLUMLP, LigerQwen3MoeSwiGLUMLP, LigerSwiGLUMLP

__all__ = [
    "LigerBlockSparseTop2MLP",
    "LigerCrossEntropyLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerGEGLUMLP",
    "LigerLayerNorm",
    "LigerPhi3SwiGLUMLP",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerRMSNorm",
    "LigerSwiGLUMLP",
    "liger_rotary_pos_emb",
]
_unserved = unserved.names(
    "device-liger.liger", __name__, "Use a plain layer.", lambda name: name.startswith(("Liger", "liger_"))
)


def __getattr__(name: str) -> Any:
    if name == "AutoLigerKernelForCausalLM":
        return getattr(import_module(".auto_model", __name__), name)
    if name.startswith(("apply_liger_kernel_to_", "_apply_liger_kernel")):
        return getattr(import_module(".monkey_patch", __name__), name)
    return _unserved(name)
