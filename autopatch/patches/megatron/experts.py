"""Patches for mixture-of-experts layers: grouped GEMM without its CUDA extension, and the experts' linear layers."""

from __future__ import annotations

import copy
from functools import wraps
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels.grouped import grouped_matmul
from autopatch.patches import context
from autopatch.patches.megatron import extensions, settings


def _gmm(a: Tensor, b: Tensor, batch_sizes: Tensor, trans_b: bool = False) -> Tensor:
    return grouped_matmul(a, b.transpose(1, 2) if trans_b else b, batch_sizes)


def supply_grouped_gemm(module: ModuleType) -> None:
    extensions.skip_if_works("grouped_gemm")
    package = SimpleNamespace(ops=SimpleNamespace(gmm=_gmm))
    context.assign(module, "grouped_gemm", package)
    context.assign(module, "ops", package.ops)


def in_any_dtype(original: Function) -> Function:
    """Lets ``GroupedMLP`` run in any dtype where our grouped GEMM replaces the extension, which needs bf16."""
    is_ours = not extensions.works("grouped_gemm")

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if is_ours and not self.config.bf16:
            self.config = copy.copy(self.config)  # the layer reads this field only to assert it
            self.config.bf16 = True

    return __init__


def with_bias(original: Function) -> Function:
    """Fixes the bias of an expert's ``RowParallelLinear``: its gradient's reduction, and its in-place addition."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.is_expert and self.bias is not None:
            self.bias.sequence_parallel = False
            if self.tp_group.size() == 1 < self.config.tensor_model_parallel_size:  # it does not duplicate rank 0's
                self.bias.tensor_model_parallel, self.bias.partition_dim, self.bias.partition_stride = True, 0, 1
            self.register_forward_hook(_writable_output)

    return __init__


def _writable_output(_linear: Any, _inputs: Any, outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    output, bias = outputs
    return output.clone() if output.requires_grad and output._is_view() else output, bias


def stock_linears(original: Function) -> Function:
    """Gives the experts' linear layers Megatron's unpatched forward, if ``stock_expert_linears`` is set."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not settings.switch("stock_expert_linears", self.config, "megatron-layers.stock-expert-linears"):
            return
        from megatron.core.tensor_parallel import layers

        for expert in self.local_experts:
            for linear, kind in ((expert.linear_fc1, "ColumnParallelLinear"), (expert.linear_fc2, "RowParallelLinear")):
                if isinstance(linear, getattr(layers, kind)):
                    linear.forward = MethodType(context.original(f"{layers.__name__}.{kind}.forward"), linear)

    return __init__
