"""Reads schemas and shape functions from the real torch-npu wheel, which cannot be imported without CANN."""

import ast
import math
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ._contract import require
from .utils import get_cann_version


def _shapes(result):
    return [(tuple(part.shape), part.dtype) for part in tree_leaves(result) if isinstance(part, torch.Tensor)]


class Vendor:
    def __init__(self, folder):
        self._package = Path(folder, "torch_npu")
        self._schemas = (self._package / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()

    def schema(self, name):
        return re.search(rf"func: ({name}\(.*)", self._schemas)[1]

    def compare(self, name, args, kwargs, result):
        args, kwargs = tree_map_only(torch.Tensor, lambda part: torch.empty_like(part, device="meta"), (args, kwargs))
        expected = _shapes(_shape_functions(self._package)[name](*args, **kwargs))
        require(_shapes(result) == expected, f"the vendor's {name} gives {expected}, not {_shapes(result)}")


@cache
def _shape_functions(package):
    """Runs only the file's definitions. Its other statements import the real package and change torch's operators."""
    path, found = package / "op_plugin/meta/_meta_registrations.py", {}

    def impl(_library, name):
        return lambda function: found.setdefault(name, function)

    types = ("hifloat8", "float4_e2m1fn_x2", "float4_e1m2fn_x2", "float8_e8m0fnu", "int4")
    names = {
        "math": math, "torch": torch, "impl": impl, "m": None, "m_aten": None, "get_cann_version": get_cann_version,
        "torch_npu": SimpleNamespace(**{name: name for name in types}), "ops_error": lambda _code: "",
        "ErrCode": SimpleNamespace(VALUE=None, PARAM=None, TYPE=None, NOT_SUPPORT=None),
    }  # fmt: skip
    module = ast.parse(path.read_text())
    module.body = [node for node in module.body if isinstance(node, ast.FunctionDef) or _is_constant(node)]
    exec(compile(module, path, "exec"), names)
    names["_warn_npu_fusion_attention_compile_once"] = lambda: None  # nothing is being compiled
    return found


def _is_constant(node):
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper()
