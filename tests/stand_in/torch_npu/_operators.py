"""Registers the operators as ``torch.ops.npu.*``."""

import inspect
import os
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from . import _attention, _layers
from ._contract import operator_calls, require
from ._vendor import Vendor

_MOST = _attention.UNLIMITED
# Used without the vendor's wheel. They hold only what is simulated.
_SCHEMAS = {
    _attention.npu_fusion_attention: f"""(Tensor query, Tensor key, Tensor value, int head_num, str input_layout,
        Tensor? pse=None, *, Tensor? atten_mask=None, float scale=1., float keep_prob=1., int pre_tockens={_MOST},
        int next_tockens={_MOST}, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0,
        Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)""",
    _attention.npu_fused_infer_attention_score: f"""(Tensor query, Tensor key, Tensor value, *, Tensor? atten_mask=None,
        int num_heads=1, float scale=1., int pre_tokens={_MOST}, int next_tokens={_MOST}, str input_layout="BSH",
        int num_key_value_heads=0, int sparse_mode=0) -> (Tensor, Tensor)""",
    _layers.npu_rms_norm: "(Tensor self, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)",
    _layers.npu_rotary_mul: '(Tensor self, Tensor r1, Tensor r2, str rotary_mode="half") -> Tensor',
    _layers.npu_swiglu: "(Tensor self, int dim=-1) -> Tensor",
    _layers.npu_grouped_matmul: """(Tensor[] x, Tensor[] weight, *, Tensor? group_list=None, int? split_item=0,
        int? group_type=None, int? group_list_type=0) -> Tensor[]""",
}
# As on the device, a backward pass through these only warns, and gives no gradients.
_WITHOUT_AUTOGRAD = (_attention.npu_fused_infer_attention_score, _layers.npu_grouped_matmul)
_library = torch.library.Library("npu", "DEF")


def _kernel(formula, schema, vendor, *args, **kwargs):
    name = formula.__name__
    # The dispatcher leaves out trailing defaults, but not those before an argument that was given.
    given = {**{argument.name: value for argument, value in zip(schema.arguments, args, strict=False)}, **kwargs}
    for argument in schema.arguments:
        if argument.name not in inspect.signature(formula).parameters and argument.name in given:
            value = given.pop(argument.name)
            is_default = not isinstance(value, torch.Tensor) and value == argument.default_value
            require(is_default, f"{argument.name} of {name} is not simulated")
    devices = {value.device for value in tree_leaves(given) if isinstance(value, torch.Tensor)}
    require(len(devices) == 1, f"all tensors of {name} on one NPU, not on {sorted(map(str, devices))}")
    operator_calls[name] += 1
    result = formula(**given)
    if vendor:
        vendor.compare(name, args, kwargs, result)
    return result


def register():
    """Gives the operators by name."""
    vendor = Vendor(folder) if (folder := os.environ.get("STAND_IN_VENDOR")) else None
    operators = {}
    for formula, own_schema in _SCHEMAS.items():
        name = formula.__name__
        _library.define(vendor.schema(name) if vendor else name + " ".join(own_schema.split()))
        operators[name] = getattr(torch.ops.npu, name)
        kernel = partial(_kernel, formula, operators[name].default._schema, vendor)
        if formula in _WITHOUT_AUTOGRAD:
            kernel = torch.no_grad()(kernel)
        else:
            _library.impl(name, kernel, "AutogradPrivateUse1")
        _library.impl(name, kernel, "PrivateUse1")
    return operators
