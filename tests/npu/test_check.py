"""``--check`` finds a fault in any of the NPU's fused operators, since its reference uses none of them."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import autopatch

pytestmark = [pytest.mark.patched(options=["--check"]), pytest.mark.usefixtures("fake_npu")]


def failed_rules():
    """Trains a step and decodes a token, with each of the six operators."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from autopatch.runtime import current

    current.run.checks.__init__()
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    tokens = torch.arange(8).cuda()[None]
    torch.manual_seed(0)
    for kind, dtype in (("llama", torch.float32), ("llama", torch.bfloat16), ("mixtral", torch.bfloat16)):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **heads)).to("cuda", dtype)
        model(tokens, labels=tokens).loss.backward()
        with torch.no_grad():
            model.eval()(tokens)
    checks = autopatch.status()["checks"]
    assert not any(check["unchecked"] for check in checks), checks
    return {check["rule"] for check in checks if check["mismatch"]}


def test_right_operators_pass():
    assert failed_rules() == set()


@pytest.mark.parametrize("factor", [1.5, torch.nan])
@pytest.mark.parametrize(
    ("operator", "rule"),
    [
        ("npu_fusion_attention", "attention"),
        ("npu_fusion_attention_grad", "attention"),
        ("npu_fused_infer_attention_score", "attention"),
        ("npu_rms_norm", "norm"),
        ("npu_rotary_mul", "rotary"),
        ("npu_swiglu", "swiglu"),
        pytest.param(
            "npu_grouped_matmul",
            "experts",
            marks=[pytest.mark.needs("transformers>=5.2"), pytest.mark.needs("torch>=2.9")],
        ),
    ],
)
def test_a_faulty_operator_is_found(monkeypatch, operator, rule, factor):
    from fake_cann import formulas

    call = formulas.call

    def faulty(formula, schema, given):
        is_hit = schema.name.removesuffix("_v3") == f"npu::{operator}"  # torch_npu's SDPA has a name of its own for it
        return tree_map_only(torch.Tensor, lambda x: x * factor if is_hit else x, call(formula, schema, given))

    monkeypatch.setattr(formulas, "call", faulty)
    assert any(rule in name for name in failed_rules())
