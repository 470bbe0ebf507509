"""The short forms of the sweeps in tools/sweeps."""

import pytest

from forks import STOCK, Interpreter
from support import ROOT

SWEEPS = ROOT / "tools/sweeps"
# One of each way to write attention, a norm, the rotary embedding or the loss.
TYPES = "llama gpt_oss deepseek_v3 gemma2 gemma3n_text cohere glm4 gptj gpt2 bert opt phi3 granite_swa llama4 mamba"
# One of each way to pass state between layers or to place tokens.
MATCHING = "gemma3n_text gemma4_assistant gemma2 opt gpt2 gptj bert deepseek_v32 modernbert-decoder llama4"
VERDICTS = {**dict.fromkeys(MATCHING.split(), "matches"), "gpt_neo": "partly", "reformer": "whole"}


@pytest.mark.needs("transformers>=5.20")  # the sweeps are for older ones
@pytest.mark.slow(target="npu")
def test_model_types_match_stock(project, target):
    python = Interpreter(target, options=None)  # a sweep starts autopatch by itself
    project.fork(python, SWEEPS / "kernels.py", "--device", target.name, *TYPES.split(), timeout=600).ok()
    rows = project.report("sweep.json")
    stock = {
        (name, rule): sorted(filter(None, counts))
        for name, row in rows.items()
        for rule, counts in row["kernels"].items()
        if any(counts)
        and rule not in ("swiglu", "transformers")  # the last is memory.transformers, which skips small inputs
    }
    assert stock == {
        ("gemma2", "attention"): ["it uses tanh"],
        ("gemma3n_text", "rms-norm"): ["it has no weight"],
        ("cohere", "rms-norm"): ["its values or gradients differ from the standard layer's"],
    }
    assert all(row["cases"] == 4 and row["kernels"]["loss"] for row in rows.values())
    assert all({"attention", "rotary"} <= rows[name]["kernels"].keys() for name in ("llama", "glm4", "gptj"))


@pytest.mark.needs("transformers>=5.20")
def test_model_types_match_stock_under_cp(project):
    project.fork(STOCK, SWEEPS / "context_parallel.py", *VERDICTS, ranks=2, timeout=600).ok()
    verdicts = {name: row["verdict"] for name, row in project.report("split_sweep.json").items()}
    assert verdicts == VERDICTS
