"""The values of operators that the CPU lacks. A formula raises for a call outside the vendor's documented limits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fake_cann.formulas import attention, basic, layers, recurrent
from fake_cann.formulas.contract import require, seeded

__all__ = ["BY_NAME", "RANDOM", "call", "seeded"]

Formula = Callable[..., Any]
_SPELLINGS = {"scale_value": "scale"}
# These arguments choose how a kernel works, or give it what a formula works out again.
_WITHOUT_EFFECT = {"gen_mask_parallel", "sync", "softmax_in", "mask"}


class _Gradient:
    """The formula of a backward operator: autograd of the forward's, with the same random numbers."""

    def __init__(self, forward: Formula, grad_output: str, inputs: list[str]) -> None:
        self.forward, self.grad_output, self.inputs = forward, grad_output, inputs
        self.parameters = {*inspect.signature(forward).parameters, grad_output, "seed", "offset"}

    def __call__(self, /, **given: Any) -> list[Tensor | None]:
        # Another thread has none of the caller's state: no_grad, inference mode or the hooks of checkpointing.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self.differentiate, given).result()

    def differentiate(self, given: dict[str, Any]) -> list[Tensor | None]:
        grad_output, seed, offset = given.pop(self.grad_output), given.pop("seed", 0), given.pop("offset", 0)
        leaves = {name: given[name].clone().requires_grad_() for name in self.inputs if name in given}
        with seeded(int(seed), int(offset)) if given.get("keep_prob", 1) < 1 else nullcontext():
            output = tree_leaves(self.forward(**{**given, **leaves}))[0]
        found = dict(zip(leaves, torch.autograd.grad(output, list(leaves.values()), grad_output), strict=True))
        return [found.get(name) for name in self.inputs]


_matmul_gradient = _Gradient(basic.matmul, "grad", ["self", "other"])


def _matmul_backward(grad: Tensor, self: Tensor, other: Tensor) -> Any:
    """Where two batches of matrices broadcast, torch_npu leaves the sum over the batch to autograd."""
    if min(self.ndim, other.ndim) > 2:
        self, other = (part.expand(*grad.shape[:-2], -1, -1) for part in (self, other))
    return _matmul_gradient(grad=grad, self=self, other=other)


def _matmul_double_backward(grad_self: Any, grad_other: Any, grad_out: Tensor, self: Tensor, other: Tensor) -> Any:
    """Each of the product's two gradients is itself a product."""
    grad_self = torch.zeros_like(self) if grad_self is None else grad_self
    grad_other = torch.zeros_like(other) if grad_other is None else grad_other
    return [grad_self @ other + self @ grad_other, *_matmul_gradient(grad=grad_out, self=grad_self, other=grad_other)]


_attention_gradient = _Gradient(attention.npu_fusion_attention, "dy", ["query", "key", "value", "pse", "sink"])
BY_NAME: dict[str, Formula] = {
    "npu_fusion_attention": attention.npu_fusion_attention,
    "npu_fusion_attention_v3": attention.npu_fusion_attention,
    "npu_fusion_attention_grad": _attention_gradient,
    "npu_fusion_attention_grad_v3": _attention_gradient,
    "npu_fused_infer_attention_score": attention.npu_fused_infer_attention_score,
    "npu_rms_norm": layers.npu_rms_norm,
    "npu_rms_norm_backward": layers.npu_rms_norm_backward,
    "npu_rotary_mul": layers.npu_rotary_mul,
    "npu_rotary_mul_backward": _Gradient(layers.npu_rotary_mul, "grad", ["self", "r1", "r2"]),
    "npu_swiglu": layers.npu_swiglu,
    "npu_swiglu_backward": _Gradient(layers.npu_swiglu, "grad_output", ["self"]),
    "npu_grouped_matmul": layers.npu_grouped_matmul,
    "npu_moe_token_permute": layers.npu_moe_token_permute,
    "npu_moe_token_unpermute": layers.npu_moe_token_unpermute,
    "_npu_moe_token_unpermute": layers.npu_moe_token_unpermute_for_training,
    "npu_lstm": recurrent.npu_lstm,
    "npu_lstm_backward": recurrent.npu_lstm_backward,
    "_npu_dropout": basic.npu_dropout,
    "npu_dropout_backward": basic.npu_dropout_backward,
    "native_dropout": basic.native_dropout,
    "native_dropout_backward": basic.native_dropout_backward,
    "npu_dtype_cast": basic.cast,
    "_npu_dtype_cast": basic.cast,
    "_fused_adamw_": basic.fused_adamw,
    "histc": basic.histc,
    "log_sigmoid_backward": basic.log_sigmoid_backward,
    "matmul_backward": _matmul_backward,
    "matmul_double_backward": _matmul_double_backward,
    "native_layer_norm_backward": basic.native_layer_norm_backward,
}
RANDOM = {"npu_fusion_attention", "npu_fusion_attention_v3", "_npu_dropout"}


@cache
def _parameters(formula: Formula) -> set[str]:
    return formula.parameters if isinstance(formula, _Gradient) else set(inspect.signature(formula).parameters)


def call(formula: Formula, schema: Any, given: dict[str, Any]) -> Any:
    """Passes the operator's arguments by name. One that the formula does not take must have its default."""
    known, arguments = _parameters(formula), {}
    for argument in schema.arguments:
        name, value = _SPELLINGS.get(argument.name, argument.name), given.get(argument.name)
        name = "self" if name == "input" and name not in known else name
        if value is None and argument.has_default_value():
            continue
        if name in known:
            arguments[name] = value
        elif name not in _WITHOUT_EFFECT:
            is_default = not len(value) if isinstance(value, (Tensor, list)) else value == argument.default_value
            require(is_default, f"{name} of {schema.name} is not simulated")
    result = formula(**arguments)
    is_one_tensor = len(schema.returns) == 1 and str(schema.returns[0].type) == "Tensor"
    return tree_leaves(result)[0] if is_one_tensor else result
