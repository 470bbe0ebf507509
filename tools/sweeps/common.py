"""What both sweeps do: run stock first, start autopatch, and compare."""

import sys
import warnings
from collections import Counter

import torch
import transformers

import autopatch

TOLERANCE = 1e-4
FUSED = ""


def quietly():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def start(device, **options):
    autopatch.activate(device=device, enable=["kernels-transformers"], log="quiet", **options)


def outcomes():
    """Calls so far, by rule and by the reason for stock code."""
    counts = Counter()
    for entry in autopatch.status()["layers"]:
        if entry["rule"].startswith(("kernels-torch.", "kernels-cpu.")):  # these serve any model
            continue
        for reason, calls in {FUSED: entry["fused"], **entry["stock"]}.items():
            counts[entry["rule"].partition(".")[2], reason] += calls
    return counts


def error_between(found, expected):
    """The largest relative error. A gradient that is zero but for rounding is measured against the others."""
    (loss, gradients), (exact_loss, exact) = found, expected
    if gradients.keys() != exact.keys():
        return float("inf")
    floor = 1e-2 * max(value.norm() for value in exact.values())
    errors = [(gradients[name] - value).norm() / value.norm().clamp(min=floor) for name, value in exact.items()]
    return torch.tensor([abs(loss / exact_loss - 1), *errors]).max().nan_to_num(float("inf")).item()


def stock_results(model_type, cases, step):
    """Only the cases that stock can run: some types take no positions, or give NaN for left padding."""
    results, failure = {}, None
    for case in cases:
        try:
            result = step(model_type, case, "cpu")
        except Exception as error:
            failure = error
            continue
        if error_between(result, result) == 0:
            results[case] = result
    if not results:
        print(f"{model_type} cannot be built: {failure!r}", file=sys.stderr)
    return results
