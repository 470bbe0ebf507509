"""Reroutes the CPU operators that are slow on this processor: half precision to float32, and float32 to oneDNN."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from autopatch.base.types import Function
from autopatch.kernels import operands, processor
from autopatch.kernels.half import attention, convolution, products
from autopatch.kernels.onednn import attention as onednn_attention
from autopatch.kernels.onednn import products as onednn_products
from autopatch.patches import context
from autopatch.patches.torch.kernels.dispatch import Kernel, register

_FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def half_products(_torch: ModuleType) -> None:
    kernels = _product_kernels(products.why_stock, products.multiply)
    kernels["_addmm_activation"] = Kernel(_why_no_activation, _addmm_activation)
    _in_half("half-products", processor.has_fast_products, kernels)


def _product_kernels(why_stock: Callable[..., str], multiply: Function) -> dict[str, Kernel]:
    """Adapts two functions of ``addmm``'s arguments to each operator for products."""
    kernels = {}
    for ndim, plain, adding in ((2, "mm", "addmm"), (3, "bmm", "baddbmm")):
        general = Kernel(partial(why_stock, ndim), multiply)
        kernels[plain] = kernels[f"{plain}.out"] = Kernel(*(partial(function, None) for function in general))
        kernels[adding] = kernels[f"{adding}.out"] = general
        kernels[f"{adding}_"] = Kernel(*map(_in_place, general))
    return kernels


def _in_place(function: Function) -> Function:
    return lambda addend, *args, **kwargs: function(addend, *args, **kwargs, out=addend)


def _why_no_activation(*args: Tensor, use_gelu: bool = False, **scales: Any) -> str:
    return products.why_stock(2, *args, **scales)


def _addmm_activation(*args: Tensor, use_gelu: bool = False, **scales: Any) -> Any:
    """Serves ``nn.TransformerEncoderLayer`` in evaluation mode. As in stock, the activation follows the rounding."""
    output = products.multiply(*args, **scales)
    return torch.ops.aten.gelu_(output) if use_gelu else output.relu_()


def half_convolutions(_torch: ModuleType) -> None:
    kernels = {
        "_convolution": Kernel(convolution.why_stock, convolution.forward),
        "convolution_backward": Kernel(convolution.why_stock_backward, convolution.backward),
    }
    _in_half("half-convolutions", processor.has_fast_products, kernels)


def half_attention(_torch: ModuleType) -> None:
    kernels = {
        _FLASH: Kernel(attention.why_stock, attention.forward),
        f"{_FLASH}_backward": Kernel(operands.why_not_attention_backward, attention.backward),
    }
    _in_half("half-attention", processor.has_fast_attention, kernels)


def _in_half(rule_id: str, is_fast: Callable[[torch.dtype], bool], kernels: dict[str, Kernel]) -> None:
    if not (slow := [dtype for dtype in (torch.bfloat16, torch.float16) if not is_fast(dtype)]):
        context.skip("this processor is fast in bfloat16 and in float16")
    for name, kernel in kernels.items():
        register(f"kernels-cpu.{rule_id}", name, slow, kernel)


def float32_products(_torch: ModuleType) -> None:
    _in_float32("float32-products", _product_kernels(onednn_products.why_stock, onednn_products.multiply))


def float32_attention(_torch: ModuleType) -> None:
    kernels = {
        _FLASH: Kernel(onednn_attention.why_stock, onednn_attention.forward),
        f"{_FLASH}_backward": Kernel(onednn_attention.why_stock_backward, onednn_attention.backward),
    }
    _in_float32("float32-attention", kernels)


def _in_float32(rule_id: str, kernels: dict[str, Kernel]) -> None:
    if not processor.is_held_back_by_mkl():
        context.skip("oneDNN is known to beat MKL only on AMD's Zen 5 and later, with AVX-512")
    for name, kernel in kernels.items():
        register(f"kernels-cpu.{rule_id}", name, [torch.float32], kernel)
