"""What Megatron-LM's flags ask for: refusals, and layers that only Transformer Engine would bring."""

import json
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import autopatch

pytestmark = [pytest.mark.needs("megatron-core>=0.16,<0.17"), pytest.mark.patched(ranks=1, library="megatron")]


@pytest.fixture
def models():
    from megatron_cases import models

    models.start()
    return models


def validate(**given):
    from autopatch.patches.megatron.unsupported_flags import refuse_together

    return refuse_together(vars)(Namespace(**{"num_experts": None, "transformer_impl": "local", **given}))


def test_flags_that_cannot_run_are_refused_together_with_a_cure():
    with pytest.raises(autopatch.AutopatchError) as error:
        validate(fp8="hybrid", nccl_ub=True, cuda_graph_impl="local", moe_token_dispatcher_type="flex", num_experts=4)
    lines = [line.strip() for line in str(error.value).splitlines()[1:]]
    assert [line.split(" needs ")[0] for line in lines] == [
        "--fp8-format hybrid", "--cuda-graph-impl local", "--moe-token-dispatcher-type flex", "--use-nccl-ub",
    ]  # fmt: skip
    assert "--bf16" in lines[0] and "alltoall" in lines[2]


def test_flags_that_ask_for_nothing_pass_unchanged():
    given = {
        "fp8": None, "cuda_graph_impl": "none", "moe_token_dispatcher_type": "flex", "optimizer": "adam",
        "data_parallel_sharding_strategy": "no_shard", "cpu_offloading_num_layers": 0,
    }  # fmt: skip
    assert validate(**given).items() >= given.items()


@pytest.mark.parametrize(
    "given", [{"use_torch_fsdp2": True, "num_experts": 4}, {"use_megatron_fsdp": True, "swiglu": True}]
)
def test_a_run_whose_first_checkpoint_would_fail_is_refused_only_if_it_saves(given):
    assert validate(**given).items() >= given.items()
    with pytest.raises(autopatch.AutopatchError, match="save"):
        validate(**given, save="checkpoints")


def test_a_recomputed_mlp_with_a_bias(models):
    def gradients(**description):
        models.seed(1)
        model, tokens = models.make_model(spec="te", num_layers=1, **description), models.tokens(2, 5)
        loss = model(tokens, models.positions(tokens), None, labels=tokens).mean()
        assert all(parameter.is_leaf for parameter in model.parameters())  # or else backward would never end
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(gradients(recompute_granularity="selective", recompute_modules=["mlp"]), gradients())


def test_experts_in_a_latent_space(models):
    model = models.make_model(spec="te", num_layers=1, num_moe_experts=2, moe_latent_size=8, add_bias_linear=False)
    layer, x = model.decoder.layers[0].mlp, torch.randn(5, 2, 32, device="cuda")
    weights, latent = layer.router(x)[0].view(5, 2, 2), F.linear(x, layer.fc1_latent_proj.weight)
    outputs = [
        F.linear(F.gelu(F.linear(latent, expert.linear_fc1.weight)), expert.linear_fc2.weight)
        for expert in layer.experts.local_experts
    ]
    mixed = (torch.stack(outputs, -1) * weights[:, :, None]).sum(-1)
    assert_close(layer(x)[0], F.linear(mixed, layer.fc2_latent_proj.weight))


def test_a_linear_layer_in_place_of_attention(models):
    from megatron.core.models.gpt.heterogeneous.heterogeneous_layer_specs import get_gpt_heterogeneous_layer_spec
    from megatron.core.transformer.heterogeneous.heterogeneous_config import HeterogeneousTransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock

    block = {
        "attention": {"no_op": False, "replace_with_linear": True, "num_query_groups": None},
        "mlp": {"no_op": True, "replace_with_linear": False, "ffn_hidden_size": None},
    }
    config = HeterogeneousTransformerConfig(
        num_layers=1, hidden_size=32, num_attention_heads=4, hidden_dropout=0.0,
        heterogeneous_layers_config_encoded_json=json.dumps({"block_configs": [block]}),
    )  # fmt: skip
    spec = get_gpt_heterogeneous_layer_spec(config, use_te=True)
    layer, x = models.shake(TransformerBlock(config, spec)).cuda().layers[0], torch.randn(5, 2, 32, device="cuda")
    linear = layer.self_attention
    normalized = F.layer_norm(x, (32,), linear.layer_norm_weight, linear.layer_norm_bias)
    assert_close(layer(x)[0], x + F.linear(normalized, linear.weight, linear.bias))
