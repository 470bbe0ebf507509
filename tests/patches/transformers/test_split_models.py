"""Models split over all ranks give what stock gives on one: losses, gradients, and whatever a script reads."""

import copy
import os
import pickle
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import beside_stock
import towers
from beside_stock import DEVICE, FUSED, KERNELS, batch, gradients, model, noise, reported, same_as_stock
from patched import IS_STOCK
from sweeps import tiny

pytestmark = [
    # Three divide few lengths and few head counts.
    pytest.mark.patched(on="cpu", ranks=3, options=[*KERNELS, "--cp=3"]),
    pytest.mark.patched(ranks=2, options=[*KERNELS, "--cp=2"], stock=True),
    pytest.mark.slow(target="npu"),
]

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SPARSE = [] if beside_stock.is_before("5.21") else ["glm_moe_dsa"]
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.05}


@pytest.fixture(scope="module", autouse=True)
def group(target):
    beside_stock.join_the_ranks()


def step(built, inputs):
    with reported("split", FUSED):
        return gradients(built, built(**inputs).loss)


def test_windows_shorter_and_longer_than_a_shard():
    same_as_stock([step(model("gpt_oss", sliding_window=window, **ROUTED), batch("right")) for window in (3, 30)])


@pytest.mark.parametrize("is_autocast", [False, True])
def test_experts_are_split_in_bfloat16(is_autocast):
    """A router's softmax then casts its input, for which torch_npu has an operator of its own."""
    built = model("qwen3_moe", dtype=torch.float32 if is_autocast else torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=is_autocast), reported("split", FUSED):
        loss = built(**batch()).loss
    same_as_stock(loss.detach(), tolerance=2e-2)


def test_13_tokens():
    same_as_stock([step(model(name), batch(tokens=13)) for name in ("qwen2", "deepseek_v3", *SPARSE)])


def test_random_heads_lengths_and_batches():
    rng, results = random.Random(0), []
    for _ in range(12):
        key_heads = rng.randint(1, 3)
        heads = {"num_key_value_heads": key_heads, "num_attention_heads": key_heads * rng.randint(1, 3)}
        name = rng.choice(["gpt_oss", "qwen3_moe"])
        built = model(
            name, "eager" if name == "gpt_oss" else rng.choice(["eager", "sdpa"]), head_dim=16, **heads, **ROUTED
        )
        kind, rows = rng.choice(["plain", "left", "right", "packed"]), rng.randint(1, 2)
        results.append(step(built, batch(kind, rows, rng.choice([16, 64, rng.randint(9, 90)]))))
    same_as_stock(results)


def test_sequences_too_short_to_split():
    built = model("llama")
    with reported("split", "its sequences were too short"):
        same_as_stock(gradients(built, built(**batch(tokens=3)).loss))


def test_sparse_attention_with_padding_and_with_packing():
    if not SPARSE:
        pytest.skip("needs transformers>=5.21")
    packed = batch("packed", rows=1, tokens=41)
    packed["cu_seq_lens_q"] = torch.tensor([0, 6, 41], dtype=torch.int32, device=DEVICE)
    same_as_stock(
        [step(model("glm_moe_dsa", how), inputs) for how in ("sdpa", "eager") for inputs in (batch("left"), packed)]
    )


def test_a_layer_that_counts_its_tokens():
    """The scale changes at token 50, beyond the probe's; with one row, the experts count as many."""
    results = []
    for rows in (1, 2):
        built = model("llama4_text", floor_scale=50, attn_scale=2.0, num_experts_per_tok=1)
        results.append(step(built, batch(rows=rows, tokens=77)))
        built.gradient_checkpointing_enable()
        results.append(step(built, batch(rows=rows, tokens=120)))
    same_as_stock(results)


def test_a_mask_of_the_scripts_own():
    shown = (noise(2, 4, 40, 40) > 0) | torch.eye(40, dtype=torch.bool, device=DEVICE)
    same_as_stock(step(model("llama"), {**batch(), "attention_mask": shown}))


def test_shards_with_few_labels_or_none():
    results = []
    for labelled in (slice(78, 80), slice(1, 3), slice(40, 41)):
        inputs = batch(tokens=80)
        inputs["labels"] = torch.full_like(inputs["labels"], -100)
        inputs["labels"][:, labelled] = inputs["input_ids"][:, labelled]
        with reported("loss", FUSED):
            results.append(step(model("llama"), inputs))
    same_as_stock(results)


def test_accumulation_over_unequal_label_counts():
    built, batches = model("qwen2"), [batch("right", tokens=tokens) for tokens in (50, 33)]
    batches[0]["labels"][:, :30] = -100
    count = sum((inputs["labels"][:, 1:] != -100).sum() for inputs in batches)
    losses = []
    for inputs in batches:
        losses.append(built(**inputs, num_items_in_batch=count).loss)
        losses[-1].backward()
    same_as_stock(losses, torch.cat([value.grad.flatten() for value in built.parameters()]))


def test_every_output_is_whole():
    output = model("qwen3_moe", **ROUTED)(**batch("right"), output_hidden_states=True)
    same_as_stock(output.logits, output.hidden_states, output.router_logits, output.aux_loss)


def test_one_rank_alone_reads_the_outputs():
    built, inputs, seen = model("llama"), batch(), []
    outputs = built(**inputs, output_hidden_states=True), built(**inputs)
    built.model.layers[1].register_forward_hook(lambda _layer, args, result: seen.extend([args[0], result]))
    built(**inputs)
    if RANK == 0:
        own = F.cross_entropy(outputs[1].logits.flatten(0, 1), inputs["labels"].flatten())
        same_as_stock(own, outputs[0].logits, outputs[0].hidden_states, seen)


def test_losses_of_the_scripts_own():
    built, inputs = model("llama"), batch()
    with reported("split", FUSED):
        alone = gradients(built, built(inputs["input_ids"]).logits.logsumexp(-1).square().mean())
        output = built(**inputs, output_hidden_states=True)
    same_as_stock(
        alone, gradients(built, output.loss + output.logits.square().mean() + output.hidden_states[1].square().mean())
    )


def test_two_calls_of_different_lengths_before_one_backward():
    results = []
    for enable in (
        lambda built: built.gradient_checkpointing_enable({"use_reentrant": False}),
        lambda built: built.gradient_checkpointing_enable({"use_reentrant": True}),
        partial(apply_activation_checkpointing, check_fn=lambda part: type(part).__name__.endswith("DecoderLayer")),
        partial(apply_activation_checkpointing, check_fn=lambda part: type(part).__name__.endswith("Attention")),
    ):
        built = model("gpt_oss", use_cache=False)
        enable(built)
        with reported("split", FUSED):
            results.append(gradients(built, built(**batch(tokens=41)).loss + built(**batch("left", tokens=30)).loss))
    same_as_stock(results)


def test_gradient_of_an_input():
    embeddings = noise(2, 40, 64).requires_grad_()
    same_as_stock(step(model("llama"), {"inputs_embeds": embeddings, "labels": batch()["labels"]}), embeddings.grad)


def test_half_precision():
    built = model("qwen2")
    with torch.autocast(DEVICE, torch.bfloat16), reported("split", FUSED):
        loss = built(**batch("right")).loss
    same_as_stock(gradients(built, loss), step(model("llama", dtype=torch.bfloat16), batch()), tolerance=3e-2)


def test_dropout_is_recomputed_alike_and_leaves_the_ranks_in_step():
    results = []
    for is_recomputed in (False, True):
        built = model("gpt2", resid_pdrop=0.3, attn_pdrop=0.3, use_cache=False)
        if is_recomputed:
            built.gradient_checkpointing_enable()
        torch.manual_seed(1)
        results.append(step(built, batch(tokens=41)))
    torch.testing.assert_close(*results)
    assert step(built, batch(tokens=41))[0] != results[0][0]
    if not IS_STOCK:
        draws = [None] * RANKS
        torch.distributed.all_gather_object(draws, torch.rand(1, device=DEVICE).item())
        assert len(set(draws)) == 1


def test_the_probe_leaves_the_random_numbers_alone():
    built = model("llama")
    torch.manual_seed(1)
    step(built, batch())
    same_as_stock(torch.rand(3))


def test_evaluation():
    built = model("gpt_oss").eval()
    with torch.inference_mode(), reported("split", FUSED):
        same_as_stock(built(**batch("left")).loss, built(batch()["input_ids"], use_cache=False).logits)


def test_generation_on_one_rank():
    if RANK == 0:
        built, prompt = model("llama").eval(), batch()["input_ids"]
        with reported("split", "it was generating"):
            same_as_stock(
                [built.generate(prompt, max_new_tokens=4, do_sample=False, use_cache=use) for use in (True, False)]
            )


def test_decoding_by_hand():
    built, ids = model("llama").eval(), batch()["input_ids"]
    with torch.no_grad():
        name, cache = list(built(ids[:, :-1]).items())[-1]  # releases differ in its name
        same_as_stock(built(ids[:, -1:], **{name: cache}).logits)


def test_attention_weights():
    with reported("split", "its attention weights were asked for"):
        same_as_stock(model("llama", "eager")(**batch(), output_attentions=True).attentions)


def test_a_model_copies_and_pickles_as_before():
    built = model("llama")
    step(built, batch())
    assert b"autopatch" not in pickle.dumps(built)
    same_as_stock(step(copy.deepcopy(built), batch()))


def test_under_torch_compile():
    built = model("llama")
    with reported("split", FUSED):
        same_as_stock(gradients(built, torch.compile(built, backend="eager")(**batch()).loss))


def built_from(kind, config):
    torch.manual_seed(0)
    return kind.from_config(config).to(DEVICE).train()


def test_other_heads():
    classifier = built_from(transformers.AutoModelForSequenceClassification, tiny.config("llama", pad_token_id=0))
    encoder = built_from(transformers.AutoModelForMaskedLM, tiny.config("bert", is_decoder=False))
    same_as_stock(step(classifier, {**batch(), "labels": batch()["labels"][:, 0] % 2}), step(encoder, batch("right")))


def test_cross_attention():
    results = []
    for tokens in (20, 37, 40):  # a shard's length, the probe's, and the encoder's
        inputs = {**batch("right", tokens=tokens), "labels": batch()["labels"]}
        results.append(step(built_from(transformers.AutoModelForSeq2SeqLM, tiny.config("bart")), inputs))
    same_as_stock(results)


def test_towers_run_whole_beside_a_split_language_model():
    results = []
    for build in (towers.qwen2_vl, towers.qwen3_vl, towers.omni_thinker):
        built, inputs = build()
        inputs = {name: value.to(DEVICE) for name, value in inputs.items()}
        results.append(step(built.to(DEVICE), inputs))
        assert all(part.grad is not None for name, part in built.named_parameters() if "patch_embed" in name)
    same_as_stock(results)
