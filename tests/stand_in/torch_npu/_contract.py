"""What the operators share: refusing a call, and counting one."""

import atexit
import json
import os
from collections import Counter

import torch

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
operator_calls = Counter()


def require(condition, rule):
    if not condition:
        raise RuntimeError(f"outside the operator's contract: {rule}")


def one_dtype(tensors, allowed=FLOATS):
    dtypes = {tensor.dtype for tensor in tensors}
    require(len(dtypes) == 1 and dtypes <= set(allowed), f"one dtype of {allowed}, not {dtypes}")


@atexit.register
def _write_calls():
    if path := os.environ.get("STAND_IN_CALLS"):
        with open(path, "a") as file:
            file.write(json.dumps(operator_calls) + "\n")
