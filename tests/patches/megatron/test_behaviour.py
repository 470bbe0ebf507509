"""What the Megatron rules do beside giving the right numbers: memory, settings, errors and random streams."""

import copy
import inspect
import sys
import types

import pytest
import torch
from torch.utils.data import DataLoader

import autopatch
from megatron_cases.layout_table import HAS_MORE, MODELS, OFFSETS
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core import tensor_parallel
    from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.torch_norm import L2Norm

    from megatron_cases import models

pytestmark = pytest.mark.patched(ranks=1, library="megatron")


@pytest.fixture(autouse=True)
def started():
    models.start()


def logits_of(model, length=16, batch=2, mask=None, **keywords):
    tokens = models.tokens(batch, length)
    return model(tokens, models.positions(tokens), mask, **keywords)


def kept_for_backward(model, length=16, **keywords):
    """The size of each storage that autograd still holds after the forward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        logits = logits_of(model, length, **keywords)
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    logits.sum().backward()
    return list(sizes.values())


def recomputing(model):
    return [layer.layer_number for layer in model.decoder.layers if getattr(layer, "recompute_input_layernorm", False)]


def calls(rule):
    return next(entry["calls"] for entry in autopatch.status()["rules"] if entry["id"] == rule)


# Specs.


def test_every_norm_is_ours():
    for block_spec in (False, True):
        model = models.make_model(num_layers=1, normalization="RMSNorm", qk_layernorm=True, block_spec=block_spec)
        before = calls("kernels-megatron.rms-norm")
        logits_of(model)
        assert calls("kernels-megatron.rms-norm") - before == 5  # input, query, key, pre-MLP and final


def test_spec_arguments_are_passed_on():
    for build in (gpt_layer_specs.get_gpt_layer_local_spec, gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec):
        assert build(qk_l2_norm=True).submodules.self_attention.submodules.q_layernorm is L2Norm
        assert "MoELayer" in repr(build(num_experts=2).submodules.mlp)


def test_te_layers_are_real_and_keep_their_names():
    te = gpt_layer_specs if models.RELEASE < 13 else sys.modules["megatron.core.extensions.transformer_engine"]
    for name in ("TELinear", "TEDotProductAttention", "TEColumnParallelGroupedLinear", "TEColumnParallelLinear"):
        assert inspect.isclass(getattr(te, name)) and issubclass(getattr(te, name), torch.nn.Module)
    model = models.make_model(spec="te")
    linear = model.decoder.layers[0].self_attention.linear_qkv
    assert [name for name, _ in linear.named_parameters()] == ["layer_norm_weight", "layer_norm_bias", "weight", "bias"]
    local = models.make_model()
    assert model.state_dict().keys() != local.state_dict().keys()
    assert {shard.key for shard in model.sharded_state_dict().values()} == {
        shard.key for shard in local.sharded_state_dict().values()
    }


def test_te_extra_state_loads():
    model = models.make_model(**MODELS["moe"], spec="te", moe_grouped_gemm=True)
    places = ["final_layernorm", "layers.0.self_attention.core_attention", "layers.0.mlp.experts.linear_fc1"]
    extra = {f"decoder.{place}._extra_state": torch.empty(0, dtype=torch.uint8) for place in places}
    assert tuple(model.load_state_dict({**model.state_dict(), **extra})) == ([], [])


@pytest.mark.needs("megatron-core>=0.16")
def test_te_op_fuser_and_multi_token_prediction_build():
    config = models.make_config(num_layers=1, mtp_num_layers=1, mtp_loss_scaling_factor=0.1)
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(use_te_op_fuser=True)
    extra = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, use_transformer_engine=True)
    model = models.GPTModel(config, spec, models.VOCABULARY, 16, mtp_block_spec=extra).cuda()
    logits_of(model, labels=models.tokens(2, 16, 1)).mean().backward()
    assert all(parameter.grad.any() for name, parameter in model.mtp.named_parameters() if "weight" in name)


def test_megatrons_own_fused_norm_needs_no_apex():
    norm = FusedLayerNorm(models.make_config(layernorm_zero_centered_gamma=True, persist_layer_norm=True), 1024).cuda()
    x = torch.randn(3, 1024, device="cuda")
    torch.testing.assert_close(norm(x), torch.nn.functional.layer_norm(x, [1024]))


def test_zero_centred_gamma_keeps_its_precision_in_bf16():
    norm = gpt_layer_specs.TENorm(
        models.make_config(normalization="RMSNorm", layernorm_zero_centered_gamma=True, bf16=True), 4096
    )
    torch.nn.init.constant_(norm.weight, 0.003)  # in bf16, 1 + 0.003 is 1
    x = (torch.randn(256, 4096, device="cuda") * torch.rand(256, 1, device="cuda").exp()).bfloat16()
    gain = norm(x).double().norm() / torch.nn.functional.rms_norm(x.double(), [4096], eps=norm.eps).norm()
    assert norm(x).dtype == torch.bfloat16 and gain.item() == pytest.approx(1.003, abs=5e-4)


# Switches.


def test_a_switch_that_is_set_late_falls_back():
    config = models.make_config(bf16=True)
    config.masked_softmax_fusion = config.apply_rope_fusion = config.gradient_accumulation_fusion = True
    model = models.make_model(config).bfloat16()
    model.decoder.layers[0].self_attention.core_attention.scale_mask_softmax.register_forward_hook(lambda *_: None)
    logits_of(model, 32).sum().backward()
    assert model.output_layer.weight.grad.any()


def test_what_cannot_work_is_refused_at_construction():
    refused = {
        "fp8='hybrid' needs Transformer Engine": {"fp8": "hybrid"},
        "qk_clip=True needs Transformer Engine": {"qk_clip": True},
        "moe_token_dispatcher_type='flex' needs DeepEP": {"num_moe_experts": 2, "moe_token_dispatcher_type": "flex"},
        "context_parallel_size=2, and initialize_model_parallel was given 1": {
            "context_parallel_size": 2,
            "spec": "te",
        },
        "noop_layers has 4, and the layers are 0 to 3": {"noop_layers": "1,4"},
        "noop_layers has -1": {"noop_layers": [-1]},
        "noop_layers must be layer numbers": {"noop_layers": "1-2"},
        "noop_layers must be layer numbers, .* not \\[1.5\\]": {"noop_layers": [1.5]},
        "recompute_norm must be True or False": {"recompute_norm": "false"},
        "recompute_norm_num_layers must be a count": {"recompute_norm": True, "recompute_norm_num_layers": -2},
    }
    if not HAS_MORE:
        del refused["qk_clip=True needs Transformer Engine"]
    for message, description in refused.items():
        with pytest.raises(autopatch.AutopatchError, match=f'rule "megatron-.*{message}'):
            models.make_model(**description)


# Attention.


def test_no_score_matrix_is_kept():
    padding = torch.zeros(2, 1, 1, 512, dtype=torch.bool, device="cuda")
    for description, mask in [
        ({}, None), ({}, padding), ({"attention_dropout": 0.1}, None), (OFFSETS, None),
        ({"window_size": (30, 0) if HAS_MORE else None}, None), (MODELS["mla"], None),
    ]:  # fmt: skip
        largest = max(kept_for_backward(models.make_model(num_layers=1, **description), 512, mask=mask))
        assert largest < 512 * 512 * 4, description


def test_a_hook_on_the_weights_still_sees_them():
    model, seen = models.make_model(num_layers=1), []
    softmax = model.decoder.layers[0].self_attention.core_attention.scale_mask_softmax
    softmax.register_forward_hook(lambda _module, _inputs, weights: seen.append(weights.shape))
    logits_of(model)
    assert seen == [(2, 4, 16, 16)]


def test_bad_attention_inputs_name_the_rule():
    model = models.make_model(num_layers=1, positions="learned_absolute")
    edges = torch.tensor([0, 9, 20], device="cuda")
    for message, keywords in {
        "must be bool": {"mask": torch.zeros(1, 1, 16, 16, device="cuda")},
        "does not broadcast": {"mask": torch.zeros(1, 1, 20, 20, dtype=torch.bool, device="cuda")},
        "do not fit in 16 tokens": {"batch": 1, "packed_seq_params": PackedSeqParams("thd", edges, edges)},
        "a batch of one": {"packed_seq_params": PackedSeqParams("thd", edges, edges)},
    }.items():
        with pytest.raises(autopatch.AutopatchError, match=f'rule ".*attention": in layer 1, .*{message}'):
            logits_of(model, **keywords)


def test_recompute_repeats_the_dropout_of_long_sequences():
    def gradients(**description):
        models.seed(3)
        model = models.make_model(num_layers=2, attention_dropout=0.3, hidden_dropout=0.1, **description)
        logits_of(model, 300).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    torch.testing.assert_close(gradients(**full), gradients())
    torch.testing.assert_close(gradients(recompute_granularity="selective"), gradients())


# Memory settings.


def test_norm_recompute_frees_two_outputs_a_layer():
    for spec in ("local", "te"):
        description = {"normalization": "RMSNorm", "spec": spec}
        plain = sum(kept_for_backward(models.make_model(**description)))
        for count in (0, 1, 4):
            model = models.make_model(**description, recompute_norm=True, recompute_norm_num_layers=count)
            output, statistic = 16 * 2 * 32 * 4, 16 * 2 * 4
            assert plain - sum(kept_for_backward(model)) == 2 * count * (output + statistic), (spec, count)


def test_norm_recompute_chooses_layers_that_keep_something():
    two = {"recompute_norm": True, "recompute_norm_num_layers": 2}
    block = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
    assert recomputing(models.make_model(recompute_norm=True)) == [1, 2, 3, 4]
    assert recomputing(models.make_model(**two, **block)) == [2, 3]
    assert recomputing(models.make_model(**two, noop_layers="0,2")) == [2, 4]
    assert recomputing(models.make_model(recompute_norm_num_layers=2)) == []


def test_noop_layers_hold_nothing_and_leave_the_spec_alone():
    config = models.make_config(noop_layers="0,3")
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    padded = models.GPTModel(copy.deepcopy(config), spec, models.VOCABULARY, 16)
    whole = models.GPTModel(models.make_config(), spec, models.VOCABULARY, 16)
    assert [bool(layer.state_dict()) for layer in padded.decoder.layers] == [False, True, True, False]
    assert all(layer.state_dict() for layer in whole.decoder.layers)


def test_global_arguments_count_and_the_config_beats_them():
    # megatron.training is not in the wheel; this is the one name of it that is read.
    holder = sys.modules["megatron.training.global_vars"] = types.ModuleType("global_vars")
    holder._GLOBAL_ARGS = types.SimpleNamespace(recompute_norm=True, recompute_norm_num_layers=None, noop_layers={1})
    try:
        assert recomputing(models.make_model()) == [1, 3, 4]
        assert recomputing(models.make_model(recompute_norm=False)) == []
    finally:
        del sys.modules["megatron.training.global_vars"]


# Random streams.


def draws(seed, count=4):
    return torch.rand(count, generator=torch.Generator().manual_seed(seed))


def test_forked_streams_are_apart_and_go_on():
    models.seed(3)
    tracker, found = tensor_parallel.get_cuda_rng_tracker(), {}
    for _ in range(2):
        found.setdefault(3, []).append(torch.rand(2, device="cuda"))
        for name, seed in [("model-parallel-rng", 3 + 2718), ("expert-parallel-rng", 3 + 1024)]:
            with tracker.fork(name):
                found.setdefault(seed, []).append(torch.rand(2, device="cuda"))
    assert all(torch.equal(torch.cat(parts), draws(seed)) for seed, parts in found.items())


def test_seeding_the_device_keeps_the_hosts_seed():
    torch.manual_seed(11)
    tensor_parallel.model_parallel_cuda_manual_seed(22)
    host, device, state = torch.rand(2), torch.rand(4, device="cuda"), torch.get_rng_state()
    assert torch.equal(torch.cat([host, torch.rand(2)]), draws(11)) and torch.equal(device, draws(22))
    torch.set_rng_state(state)
    assert torch.equal(torch.rand(2), draws(11)[2:]) and torch.initial_seed() == 11
    torch.manual_seed(33)
    assert torch.equal(torch.rand(4), draws(33))


def test_host_weights_and_shuffles_follow_the_hosts_seed():
    def drawn(host, device):
        torch.manual_seed(host)
        tensor_parallel.model_parallel_cuda_manual_seed(device)
        config = models.make_config(use_cpu_initialization=True)
        linear = ColumnParallelLinear(4, 4, config=config, init_method=config.init_method)
        return linear.weight.tolist(), next(iter(DataLoader(range(20), 20, shuffle=True))).tolist()

    assert drawn(11, 22) == drawn(11, 23)
    assert all(one != other for one, other in zip(drawn(11, 22), drawn(12, 22), strict=True))


def test_a_data_loader_does_not_move_the_devices_stream():
    models.seed(3)
    seeds = {iter(DataLoader(range(4)))._base_seed for _ in range(3)}
    assert len(seeds) == 3 and torch.equal(torch.rand(4, device="cuda"), draws(3))


# Experts.


@pytest.mark.patched(alone=True)  # it leaves two rules in place
def test_experts_can_keep_the_stock_forward():
    callers = set()

    def watch(original):
        def forward(self, *args, **kwargs):
            callers.add((type(self).__name__, self.is_expert))
            return original(self, *args, **kwargs)

        return forward

    for linear in (ColumnParallelLinear, RowParallelLinear):
        autopatch.register(f"{linear.__module__}.{linear.__name__}.forward", wrap=watch)
    outputs = []
    for stock in (False, True):
        models.seed(3)
        callers.clear()
        outputs.append(logits_of(models.make_model(**MODELS["moe"], stock_expert_linears=stock)))
        assert len(callers) == (2 if stock else 4) and any(is_expert for _, is_expert in callers) != stock
    assert torch.equal(*outputs)
