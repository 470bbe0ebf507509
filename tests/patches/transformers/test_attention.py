"""Attention and its masks, as models and scripts use them. The oracle is stock transformers on the CPU."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import beside_stock
import fake_cann
from beside_stock import DEVICE, FUSED, KERNELS, batch, gradients, model, noise, reported, same_as_stock
from patched import IS_STOCK

pytestmark = [
    pytest.mark.patched(options=KERNELS, stock=True),
    pytest.mark.usefixtures("target"),
    pytest.mark.slow(target="npu"),
]

ASKED = "its weights were asked for"


def step(built, inputs, *expected):
    with reported("attention", *expected or [FUSED]):
        output = built(**inputs)
    return gradients(built, output.loss), output.logits


def test_every_kind_of_batch():
    same_as_stock(
        [
            step(model(model_type, attention), batch(kind, tokens=150))
            for model_type, attention in [
                ("gpt_oss", None),
                ("deepseek_v3", None),
                ("mistral", None),
                ("llama", "eager"),
            ]
            for kind in ("plain", "left", "right", "packed")
        ]
    )


def test_no_tensor_has_an_entry_for_each_pair_of_tokens():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            is_square = torch.is_tensor(result) and result.shape[-2:] == (2100, 2100)
            if is_square and not (getattr(result, "is_pending", False) or result.is_meta or 0 in result.stride()[-2:]):
                found.append(str(function))
            return result

    if IS_STOCK:
        pytest.skip("stock has them")
    for model_type, attention in [("gpt_oss", None), ("deepseek_v3", None), ("mistral", None), ("llama", "eager")]:
        # With padding, an NPU's operator takes a square mask.
        for kind in ("packed",) if DEVICE == "npu" else ("plain", "left", "packed"):
            built, found = model(model_type, attention, num_hidden_layers=2), []
            inputs = batch(kind, tokens=2100)
            with Watch():
                built(**inputs).loss.backward()
            assert not found, (model_type, kind, found)


def test_causality_from_a_flag_or_from_the_layer():
    query, key, value = noise(3, 2, 4, 9, 16)
    sdpa = beside_stock.attention_function("sdpa")
    causal = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)
    results = []
    for attributes, flag, is_causal in [
        ({"is_causal": True}, None, True),
        ({}, None, True),
        ({"is_causal": False}, True, True),
        ({"is_causal": True}, False, False),
        ({"is_causal": False}, None, False),
    ]:
        with reported("attention", FUSED):
            results.append(sdpa(SimpleNamespace(training=True, **attributes), query, key, value, None, is_causal=flag))
        assert torch.allclose(results[-1][0], causal, atol=1e-5) == is_causal
    same_as_stock(results)


def test_weights_that_are_asked_for():
    built = model("gpt_oss")
    with reported("attention", ASKED):
        by_argument = built(**batch("left"), output_attentions=True).attentions
        built.config.output_attentions = True
        by_config = built(**batch()).attentions
    built.config.output_attentions = False
    same_as_stock(by_argument, by_config, step(built, batch()))


def test_weights_that_a_hook_reads():
    built, seen = model("llama", "eager"), []
    built.model.layers[1].self_attn.register_forward_hook(lambda _layer, _inputs, output: seen.append(output[1]))
    with reported("attention", FUSED, "a hook may read its weights"):
        loss = built(**batch()).loss
    same_as_stock(seen, torch.autograd.grad(loss, seen))


def test_weights_that_a_caller_of_the_layer_reads():
    built, states = model("llama", "eager"), noise(2, 9, 64)
    angles = built.model.rotary_emb(states, torch.arange(9, device=DEVICE)[None])
    with reported("attention", FUSED):
        output, weights = built.model.layers[0].self_attn(states, angles, None)
    same_as_stock(weights.shape, weights.detach(), gradients(built, output.sum() + weights.square().sum()))


def test_masks_that_a_script_makes():
    results, shown = [], (noise(2, 1, 40, 40) > 0).tril()  # some queries see no key
    lowest = torch.finfo(torch.float32).min
    additive = torch.zeros(shown.shape, device=DEVICE).masked_fill(~shown, lowest)
    sparse = additive.masked_fill(torch.arange(40, device=DEVICE) % 2 == 1, -torch.inf)
    with_bias = FUSED if torch.__version__ >= "2.9" else "its mask is a bias, which SDPA takes as it is"
    for attention, mask, outcome in [
        ("sdpa", shown, FUSED),
        ("eager", additive, FUSED),
        ("eager", additive + noise(2, 1, 40, 40), "its mask holds a bias"),
        ("eager", sparse, "its mask holds a bias"),
        # Where torch_npu is installed, stock's sdpa takes each nonzero entry of a bias for a hidden key.
        ("eager" if IS_STOCK else "sdpa", noise(2, 1, 40, 40), with_bias),
    ]:
        results.append(step(model("llama", attention), {**batch(), "attention_mask": mask}, outcome))
    same_as_stock(results)


def test_a_mask_that_a_hook_writes_to():
    def hide_a_key(_layer, _args, kwargs):
        kwargs["attention_mask"][..., 3:, 2] = torch.finfo(torch.float32).min

    built = model("llama", "eager")
    built.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    same_as_stock(step(built, batch("right")))


def test_a_deferred_mask_is_the_stock_mask_and_its_pattern_says_the_same():
    from autopatch.kernels.attention import AttentionOptions

    def within_reach(reach, _batch, _head, query, key):
        return (query - key).abs() <= reach

    results, deferred = [], 0
    for seed in range(150):
        pick = random.Random(seed)
        tokens = pick.choice([2, 7, 200])
        cuts = torch.tensor([[pick.randrange(tokens)] for _ in range(2)], device=DEVICE)
        own = torch.arange(tokens, device=DEVICE)
        parts = [pick.choice([masking_utils.causal_mask_function, lambda _batch, _head, query, _key: query >= 0])]
        parts += pick.sample(
            [
                masking_utils.sliding_window_overlay(pick.choice([1, 2, 30, 500])),
                partial(within_reach, pick.choice([0, 3])),
                masking_utils.packed_sequence_mask_function((own >= cuts).long()),
                masking_utils.chunked_overlay(70, cuts[:, 0] * 0),
                lambda _batch, _head, query, key: (key != 1) | (query == 1),
            ],
            pick.choice([0, 1, 1, 2]),
        )
        queries = {"cache_position": own} if beside_stock.is_before("5.4") else {"q_length": tokens}
        mask = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[pick.choice(["sdpa", "eager"])](
            batch_size=2, **queries, kv_length=tokens, mask_function=masking_utils.and_masks(*parts),
            attention_mask=pick.choice([None, None, own >= cuts, own <= cuts]), device=DEVICE,
            allow_is_causal_skip=pick.random() < 0.2,
        )  # fmt: skip
        shown = None if mask is None else mask if mask.dtype == torch.bool else mask == 0
        if hasattr(mask, "pattern"):
            deferred += 1
            left, right, packing, padding = mask.pattern
            hidden = AttentionOptions(1, left, right, padding).mask(tokens, tokens, mask.device)
            described = torch.ones_like(shown) if hidden is None else ~hidden.expand(shown.shape)
            if packing:
                sequence = torch.repeat_interleave(torch.tensor(packing.lengths)).view(2, 1, tokens).to(DEVICE)
                described = described & (sequence[..., None] == sequence[..., None, :])
            assert torch.equal(described, shown), seed
        results.append(shown)
    assert IS_STOCK or deferred > 70
    same_as_stock(results)


def generated(built, **options):
    inputs = batch("left", tokens=20)
    del inputs["labels"]
    with reported("attention", FUSED):
        output = built.eval().generate(
            **inputs, max_new_tokens=4, do_sample=False, return_dict_in_generate=True, output_logits=True, **options
        )
    return output.sequences, output.logits


def test_generation():
    same_as_stock(
        [
            generated(model(model_type, attention), **options)
            for model_type, attention in [
                ("gpt_oss", None),
                ("deepseek_v3", None),
                ("mistral", None),
                ("llama", "eager"),
            ]
            for options in ({}, {"cache_implementation": "static", "disable_compile": True})
            # There, stock's static cache cannot hold keys and values of different widths.
            if not (options and model_type == "deepseek_v3" and beside_stock.is_before("5.0"))
        ]
    )


def test_half_precision():
    results = []
    for attention in ("sdpa", "eager"):
        built = model("mistral", attention)
        with torch.autocast(DEVICE, torch.bfloat16):
            results.append(step(built, batch("left")))
        built = model("mistral", attention, torch.bfloat16).eval()
        with torch.no_grad():
            prompt = built(batch()["input_ids"], use_cache=True)
            cache = next(value for value in prompt.values() if not torch.is_tensor(value))
            results += [prompt.logits, built(batch()["input_ids"][:, :1], None, None, cache).logits]
    same_as_stock(results, tolerance=0.03)


def test_every_npu_operator_is_reached():
    if not fake_cann.is_running():
        pytest.skip("only the fake CANN counts them")
    fake_cann.operators.clear()
    step(model("gpt_oss"), batch("packed"))
    generated(model("llama", dtype=torch.bfloat16))
    step(model("llama"), batch())
    names = ["fused_infer_attention_score", "rms_norm", "rotary_mul", "swiglu", "grouped_matmul"]
    names += [f"fusion_attention{kind}" for kind in ("", " BNSD", " TND", " sink")]
    wanted = {f"npu_{name}" for name in names}
    assert wanted & set(fake_cann.operators) == wanted


def test_gradient_checkpointing():
    costly = [torch.ops.aten.mm.default, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
    selective = {"context_fn": partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, costly)}
    results = []
    for options in ({"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, **selective}):
        built = model("gpt_oss")
        built.gradient_checkpointing_enable(options)
        results.append(step(built, batch("left")))
    same_as_stock(results)


def test_dropout_on_a_cpu_draws_the_same_numbers():
    if DEVICE != "cpu":
        pytest.skip("a device has random numbers of its own")
    results, stock = [], "it has dropout, which no fused kernel has on a CPU"
    for attention in ("sdpa", "eager"):
        built = model("llama", attention, attention_dropout=0.3)
        results += [step(built, batch("left"), stock), step(built.eval(), batch("left")), torch.rand(3)]
    same_as_stock(results)


def test_dropout_is_applied_in_training_alone():
    built = model("llama", "eager", attention_dropout=0.3)
    assert not torch.equal(built(**batch()).loss, built(**batch()).loss)
    same_as_stock(built.eval()(**batch()).loss)


def test_an_attention_function_of_the_users_own():
    def halved(*args, **kwargs):
        return ALL_ATTENTION_FUNCTIONS["sdpa"](*args, **kwargs)[0] / 2, None

    type(ALL_ATTENTION_FUNCTIONS).register("halved", halved)
    inner = [FUSED] * beside_stock.is_before("5.1")  # there, the registry itself gives the kernel
    same_as_stock(step(model("llama", "halved"), batch(), "it runs halved", *inner))


def test_compiled_layers_and_a_compiled_model():
    inputs, options = {**batch("left"), "use_cache": False}, {"backend": "aot_eager", "fullgraph": True}
    by_layer, whole = (model("llama", "eager", num_hidden_layers=1) for _ in range(2))
    by_layer.model.layers[0].compile(**options)
    whole.compile(**options)
    same_as_stock([step(built, inputs, "torch.compile traced it") for built in (by_layer, whole)])
