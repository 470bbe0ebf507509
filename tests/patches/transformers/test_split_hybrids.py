"""Delta nets, Mamba layers and short convolutions run on shards, and give what stock gives on one rank."""

import copy
import os
import pickle
import random
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import autopatch
import beside_stock
from autopatch.kernels import recurrent
from beside_stock import DEVICE, FUSED, KERNELS, batch, reported, same_as_stock
from patched import IS_STOCK
from sweeps.common import outcomes

pytestmark = [
    pytest.mark.needs("transformers>=5.27"),
    pytest.mark.patched(on="cpu", ranks=3, options=[*KERNELS, "--cp=3"]),
    pytest.mark.patched(ranks=2, options=[*KERNELS, "--cp=2"], stock=True),
    pytest.mark.slow(target="npu"),
]

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
TOLERANCE = 1e-4
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
# One type for each function that mixes tokens.
SMALL = {
    "qwen3_next": TWO_LAYERS,
    "kimi_linear": TWO_LAYERS,
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "conv_bias": True},
    "mamba2": {"num_hidden_layers": 1},
    "mamba": {"num_hidden_layers": 1},
}
OTHERS = (
    "bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid jamba lara_mini lfm2_moe lfm3 nemotron_h olmo_hybrid "
    "qwen3_5_moe_text qwen3_5_text zamba zamba2"
)
# The file's own marks give 3 ranks on the CPU.
on_any_ranks = pytest.mark.parametrize(
    "variant",
    [
        "default",
        *(
            pytest.param(
                f"{ranks} ranks",
                marks=[
                    pytest.mark.slow,
                    pytest.mark.patched(on="cpu", ranks=ranks, options=[*KERNELS, f"--cp={ranks}"]),
                ],
            )
            for ranks in (2, 4)
        ),
    ],
)


@pytest.fixture(scope="module", autouse=True)
def group(target):
    beside_stock.join_the_ranks()


def model(name, **fields):
    """Its state decays slowly, so that a token depends on those of other ranks."""
    built = beside_stock.model(name, **{**SMALL.get(name, {}), **fields})
    for place, weight in built.named_parameters():
        if place.endswith("A_log"):
            weight.data.sub_(3)
    return built


def gradients(built, loss):
    """Each parameter's apart, or those of the heads would be lost among the others.

    Each gets one more element, so that an error below 1e-6 passes where terms have cancelled.
    """
    built.zero_grad()
    loss.backward()
    found = [value.grad for value in built.parameters() if value.grad is not None]
    wholes = [gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient for gradient in found]
    return loss.detach(), [F.pad(gradient.flatten(), (0, 1), value=1e-2) for gradient in wholes]


def step(built, inputs):
    """No part of any layer may run whole."""
    with reported("split", FUSED):
        return gradients(built, built(**inputs).loss)


@on_any_ranks
def test_each_kind_of_mixer_with_padding(variant):
    same_as_stock({name: step(model(name), batch("left", tokens=41)) for name in SMALL}, tolerance=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS.split())
def test_the_other_hybrids(name):
    same_as_stock(step(model(name), batch("left", tokens=41)), tolerance=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["inkling_text", "inkling2_text", "qwen4_text", "qwen4_moe_text", "qwen4_exp_text"])
def test_mixers_beside_parts_that_run_whole(name):
    built = model(name)
    same_as_stock(gradients(built, built(**batch("left", tokens=41)).loss), tolerance=TOLERANCE)
    kinds = {type(part).__name__ for part in built.modules()}
    mixers = {kind for kind in kinds if kind.endswith(("DeltaNet", "ShortConvolution"))}
    assert mixers
    if not IS_STOCK:
        assert not {entry["layer"] for entry in autopatch.status()["layers"] if entry["stock"]} & mixers


def random_model(rng):
    name, groups, kernel = rng.choice(["qwen3_next", "mamba2", "lfm2"]), rng.randint(1, 3), rng.randint(1, 6)
    heads = groups * rng.randint(1, 3)
    fields = {
        "qwen3_next": {
            "linear_num_key_heads": groups,
            "linear_num_value_heads": heads,
            "linear_conv_kernel_dim": kernel,
        },
        "mamba2": {"n_groups": groups, "num_heads": heads, "hidden_size": 8 * heads, "conv_kernel": kernel},
        "lfm2": {"conv_L_cache": kernel},
    }
    return model(name, **fields[name], use_cache=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(setting, marks=pytest.mark.patched(on="cpu", ranks=2, options=["--cp=2", f"--set={setting}"]))
        for setting in ("recompute=cheap", "recompute=layer", "cp_ring=2")
    ],
)
def test_under_other_settings(variant):
    results = [step(model(name, use_cache=False), batch("left", tokens=41)) for name in ("qwen3_next", "mamba2")]
    same_as_stock(results, tolerance=TOLERANCE)


@on_any_ranks
@pytest.mark.parametrize(("seed", "models"), [(1, 3), pytest.param(0, 12, marks=pytest.mark.slow)])
def test_random_heads_kernels_lengths_and_batches(variant, seed, models):
    rng, results = random.Random(seed), []
    for _ in range(models):
        built, tokens = random_model(rng), rng.choice([rng.randint(4, 7), rng.randint(9, 150)])
        kind = rng.choice(["plain", "packed", *["left", "right"] * (tokens > 8)])
        if rng.random() < 0.4:
            built.gradient_checkpointing_enable({"use_reentrant": rng.random() < 0.5})
        results.append(step(built, batch(kind, rng.randint(1, 2), tokens)))
    same_as_stock(results, tolerance=TOLERANCE)


@pytest.mark.slow
def test_half_precision_and_evaluation():
    built = model("qwen3_next", num_experts=0)
    with torch.autocast(DEVICE, torch.bfloat16), reported("split", FUSED):
        loss = built(**batch("right")).loss
    mixed = beside_stock.gradients(built, loss)
    with torch.inference_mode(), reported("split", FUSED):
        same_as_stock(mixed, built.eval().bfloat16()(**batch("left")).loss, tolerance=5e-2)


@pytest.mark.slow
def test_generation_copies_and_pickles_are_stock():
    built = model("qwen3_next")
    step(built, batch())
    pickled = pickle.dumps(built)
    assert b"autopatch" not in pickled
    results = [step(again, batch()) for again in (pickle.loads(pickled), copy.deepcopy(built))]
    tokens = built.eval().generate(batch()["input_ids"], max_new_tokens=3, do_sample=False)
    same_as_stock(results, tokens, tolerance=TOLERANCE)


@pytest.mark.slow
def test_wrappers_that_average_the_gradients():
    from torch.distributed.fsdp import fully_shard

    results = []
    for name in ("qwen3_next", "mamba2"):
        built = model(name, num_experts=0, use_cache=False)
        results.append(step(built if IS_STOCK else torch.nn.parallel.DistributedDataParallel(built), batch("left")))
        built = model(name, num_experts=0, use_cache=False)
        for part in [*built.base_model.layers, built] * (not IS_STOCK):
            fully_shard(part)
        results.append(step(built, batch("left")))
    same_as_stock(results, tolerance=TOLERANCE)


@pytest.mark.slow
def test_adapters_frozen_weights_and_checkpoints_around_the_mixer():
    peft = pytest.importorskip("peft")
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    adapted, frozen, checkpointed = (model("qwen3_next", use_cache=False) for _ in range(3))
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["in_proj_ba", "out_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(adapted.cpu(), lora).to(DEVICE)
    frozen.requires_grad_(False).model.layers[0].linear_attn.A_log.requires_grad_()
    apply_activation_checkpointing(checkpointed, check_fn=lambda part: type(part).__name__.endswith("DeltaNet"))
    same_as_stock([step(built, batch("left")) for built in (adapted, frozen, checkpointed)], tolerance=TOLERANCE)


@pytest.mark.slow
def test_compiled_layers():
    results = []
    for name in ("qwen3_next", "lfm2"):
        built = model(name, num_experts=0, use_cache=False)
        built.model.layers[0].compile(backend="eager", disable=IS_STOCK)
        results.append(step(built, batch("left")))
    same_as_stock(results, tolerance=TOLERANCE)


@pytest.mark.slow
def test_masks_of_any_type_and_as_long_as_the_dry_run():
    results = []
    for tokens, dtype in [(13, torch.bool), (17, torch.float32), (19, torch.int32)]:
        inputs = batch(rows=1, tokens=tokens)
        inputs["attention_mask"] = (torch.arange(tokens, device=DEVICE) % 5 != 3).to(dtype)[None]
        inputs["num_items_in_batch"] = torch.tensor(50, device=DEVICE)
        results += [step(model(name), inputs) for name in ("lfm2", "mamba2")]
    same_as_stock(results, tolerance=TOLERANCE)


def replace(monkeypatch, name, **functions):
    for function, replacement in functions.items():
        monkeypatch.setattr(import_module(f"transformers.models.{name}.modeling_{name}"), function, replacement)


def packed_convolution(hidden_states, weight, bias=None, activation=None, seq_idx=None, **_kwargs):
    assert seq_idx is None or (seq_idx.is_contiguous() and hidden_states.stride(1) == 1)  # as CUDA's kernel does
    return recurrent.causal_conv1d(hidden_states.mT, weight, bias, seq_idx, silu=activation is not None).mT


def packed_delta_rule(query, key, value, g, beta, cu_seqlens=None, **_kwargs):
    assert cu_seqlens[-1] == value.size(1)
    seq_idx = (torch.arange(value.size(1), device=value.device)[:, None] >= cu_seqlens).sum(1)[None]
    query, key = (F.normalize(x, dim=-1).repeat_interleave(value.size(2) // x.size(2), 2) for x in (query, key))
    return recurrent.gated_delta_rule(query, key, value, g, beta, 0.25, seq_idx=seq_idx)[0], None


def packed_scan(hidden_states, dt, A, B, C, seq_idx=None, **_kwargs):
    """A running sum within each sequence."""
    B, C = (x.repeat_interleave(len(A) // x.size(2), 2) for x in (B, C))
    is_seen = (seq_idx[:, :, None] == seq_idx[:, None]).tril()
    scores = torch.einsum("bqhn,bkhn,bqk->bqkh", C, B, is_seen.to(B.dtype))
    return torch.einsum("bqkh,bkhd->bqhd", scores * A, hidden_states * dt[..., None])


def flattened(*lengths):
    """What ``DataCollatorWithFlattening`` gives, with ``seq_idx`` and the keywords for flash attention."""
    counts = torch.tensor(lengths, device=DEVICE)
    offsets = F.pad(counts.cumsum(0), (1, 0)).int()
    return {
        **batch(rows=1, tokens=sum(lengths)),
        "position_ids": torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None],
        "seq_idx": torch.tensor([[index for index, n in enumerate(lengths) for _ in range(n)]], device=DEVICE).int(),
        **{
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": max(lengths),
            "max_length_k": max(lengths),
        },
        "use_cache": False,
    }


def test_packed_sequences_with_kernels_that_keep_them_apart(monkeypatch):
    """Sequences start at a shard's edge, within its halo, and nowhere near it."""
    replace(
        monkeypatch, "qwen3_next", causal_conv1d_fn=packed_convolution, torch_chunk_gated_delta_rule=packed_delta_rule
    )
    replace(monkeypatch, "mamba2", causal_conv1d_fn=packed_convolution, mamba2_chunk_scan=packed_scan)
    replace(monkeypatch, "mamba2", mamba2_split_conv1d_scan_combined=lambda *_args, **_kwargs: None)
    results = []
    for built in (model("qwen3_next"), model("mamba2")):
        results.append(step(built, flattened(12, 4, 7, 13)))
        built.gradient_checkpointing_enable()
        results.append(step(built, flattened(5, 1, 30)))
    same_as_stock(results, tolerance=TOLERANCE)


def test_packed_sequences_that_stock_refuses_are_refused_alike():
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        model("qwen3_next")(**flattened(12, 24))


def with_mixed_heads(query, key, value, g, beta, **_kwargs):
    return (value * beta[..., None]).cumsum(1) + 0.1 * value.mean(2, keepdim=True), None


def with_numbered_heads(query, key, value, g, beta, **_kwargs):
    return value.cumsum(1) * torch.linspace(1, 2, value.size(2), device=value.device)[:, None], None


def with_nan_for_small_keys(query, key, value, g, beta, **_kwargs):
    return value.cumsum(1) * (key.abs().amax(-1, keepdim=True) > 0.1).any().float().log().add(1).sqrt(), None


def with_a_longer_reach(hidden_states, weight, bias=None, **_kwargs):
    weight = F.pad(weight, (1, 0), value=0.3)
    return F.conv1d(F.pad(hidden_states, (weight.size(1) - 1, 0)), weight[:, None], bias, groups=len(weight))


def with_a_look_ahead(hidden_states, weight, bias=None, **_kwargs):
    return packed_convolution(F.pad(hidden_states, (-1, 1)), weight, bias)


def with_rotary_factors(hidden_states, weight, bias=None, position_embeddings=None, **_kwargs):
    factors = 1 if position_embeddings is None else position_embeddings[0][:, None, :, 0]
    return packed_convolution(hidden_states, weight, bias) * factors


@pytest.mark.slow
def test_a_function_that_reads_a_tensor_which_a_shard_would_leave_out(monkeypatch):
    replace(monkeypatch, "bailing_hybrid", causal_conv1d_fn=with_rotary_factors)
    built, before = model("bailing_hybrid", **TWO_LAYERS, use_cache=False), outcomes()
    same_as_stock(gradients(built, built(**batch()).loss), tolerance=TOLERANCE)
    assert IS_STOCK or any("is not a short causal convolution" in reason for _, reason in outcomes() - before)


@pytest.mark.parametrize(
    ("name", "impostor", "cause"),
    [
        ("torch_chunk_gated_delta_rule", with_mixed_heads, "mixes heads"),
        pytest.param("torch_chunk_gated_delta_rule", with_numbered_heads, "mixes heads", marks=pytest.mark.slow),
        pytest.param("torch_chunk_gated_delta_rule", with_nan_for_small_keys, "mixes heads", marks=pytest.mark.slow),
        ("causal_conv1d_fn", with_a_longer_reach, "is not a short causal convolution"),
        pytest.param(
            "causal_conv1d_fn", with_a_look_ahead, "is not a short causal convolution", marks=pytest.mark.slow
        ),
    ],
)
def test_a_function_is_not_trusted_for_its_name(monkeypatch, name, impostor, cause):
    replace(monkeypatch, "qwen3_next", **{name: impostor})
    built, before = model("qwen3_next", use_cache=False), outcomes()
    same_as_stock(beside_stock.gradients(built, built(**batch()).loss), tolerance=TOLERANCE)
    assert IS_STOCK or any(f"its {name} {cause}" in reason for _, reason in outcomes() - before)


@pytest.mark.slow
def test_a_function_that_is_replaced_between_steps(monkeypatch):
    built = model("qwen3_next")
    step(built, batch())
    replace(monkeypatch, "qwen3_next", causal_conv1d_fn=with_a_longer_reach)
    same_as_stock(beside_stock.gradients(built, built(**batch()).loss), tolerance=TOLERANCE)


def test_recomputation_by_other_means_is_refused():
    if IS_STOCK:
        return
    built, seen = model("lfm2"), []
    mixer = built.model.layers[0].conv
    stock_forward = mixer.forward
    mixer.forward = lambda *args, **kwargs: seen.append(kwargs["hidden_states"].shape) or stock_forward(*args, **kwargs)
    loss = built(**batch()).loss
    loss.register_hook(lambda _: stock_forward(torch.zeros(seen[-1], device=DEVICE)).sum())
    with pytest.raises(autopatch.AutopatchError, match="causal_conv1d_fn is being recomputed by other means"):
        loss.backward()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "qwen3_next")) for name in SMALL]
)
def test_the_bytes_sent_are_those_of_the_docs(name, monkeypatch):
    if IS_STOCK:
        return
    rows, tokens, heads, k, v, state, kernel, e = 2, 12 * RANKS, 2 * RANKS, 8, 16, 4, 4, 2
    groups, inner = 1 if name == "mamba2" else RANKS, heads * v
    ssm = {"hidden_size": inner // 2, "intermediate_size": inner, "state_size": state, "conv_kernel": kernel}
    # The fields, the convolution's channels, and the bytes of a token over all ranks, in one direction.
    fields, channels, exchanged = {
        "qwen3_next": (
            {"linear_num_key_heads": groups, "linear_num_value_heads": heads, "linear_key_head_dim": k},
            2 * groups * k + heads * v,
            e * (2 * max(groups, RANKS) * k + heads * (2 * v + 1)) + 4 * heads,
        ),
        "kimi_linear": ({"linear_num_heads": heads}, 3 * heads * v, e * heads * (4 * v + 1) + 4 * heads * v),
        "lfm2": ({"conv_L_cache": kernel}, 64, 0),
        "mamba2": (
            {**ssm, "num_heads": heads, "n_groups": groups},
            inner + 2 * groups * state,
            e * (heads * (v + 1) + 2 * max(groups, RANKS) * state) + 4 * heads * v,
        ),
        "mamba": (ssm, inner, e * (3 * inner + 2 * RANKS * state) + 4 * inner),
    }[name]
    sent, all_to_all, counts = [], dist.all_to_all_single, []

    def counted(received, tensor, received_sizes, sent_sizes, **options):
        sent.append((sum(sent_sizes) - sent_sizes[RANK]) * tensor.shape[1:].numel() * tensor.itemsize)
        return all_to_all(received, tensor, received_sizes, sent_sizes, **options)

    monkeypatch.setattr(dist, "all_to_all_single", counted)
    for layers in (1, 2):  # the difference leaves out what the rest of the model sends
        kinds = {"layer_types": SMALL[name]["layer_types"][:1] * layers} if "layer_types" in SMALL[name] else {}
        built = model(name, **fields, **kinds, num_hidden_layers=layers, dtype=torch.bfloat16, use_cache=False)
        sent.clear()
        step(built, batch(rows=rows, tokens=tokens))
        counts.append(sum(sent))
    dist.all_reduce(total := torch.tensor(float(counts[1] - counts[0]), device=DEVICE))
    halos = 2 * e * channels * (kernel - 1) * (RANKS - 1) * rows
    assert total.item() == 2 * exchanged * (RANKS - 1) * rows * tokens // RANKS + halos
