"""Each test runs twice: first on stock megatron-core, which saves its results, and then patched.

Where stock lacks a feature, its side of the test reaches the same result by plainer means.
"""

import random

import pytest
import torch

import autopatch
from megatron_cases import STOCK_OPTIONS
from megatron_cases.layout_table import HAS_MORE, MODELS, RELEASE
from patched import IS_CHILD, IS_STOCK
from stock import on_stock

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType

    from megatron_cases import models

pytestmark = pytest.mark.patched(ranks=1, library="megatron", stock=STOCK_OPTIONS)
VARIANTS = [
    pytest.param("kernels", marks=pytest.mark.patched(options=["--strict", "--check"])),
    pytest.param("no kernels", marks=pytest.mark.patched(options=["--strict", "--disable=kernels*"])),
]


# The names of the norms that Transformer Engine keeps inside linear layers.
TE_NAMES = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}


@pytest.fixture(scope="module", autouse=True, params=VARIANTS)
def variant(request):
    """Afterwards, the kernels must have been used and checked, or not at all. --strict stops at a mismatch."""
    yield
    if IS_STOCK:
        return
    trained(build(**MODELS["dense"]))  # whichever tests were selected
    decoded(build(**MODELS["dense"]).eval(), [4, 1])
    report, kernels = autopatch.status(), {"attention", "rms-norm", *["rotate-once"] * (RELEASE >= 16)}
    calls = {entry["id"]: entry["calls"] for entry in report["rules"]}
    used = {name for name in kernels if calls[f"kernels-megatron.{name}"]}
    checks = [entry for entry in report["checks"] if not entry["rule"].startswith("kernels-cpu.")]
    checked = {entry["rule"].partition(".")[2] for entry in checks if entry["calls"]}
    assert used == checked == (kernels if request.param == "kernels" else set())


@pytest.fixture(autouse=True)
def started():
    models.start()


def agree(name, found, tolerance=2e-5):
    expected = on_stock(found, name)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=lambda text: f"{name}: {text}")


def local_name(name):
    for fused, apart in TE_NAMES.items():
        name = name.replace(fused, apart)
    return name


def filled(model, rename=local_name):
    """Weights that depend only on their names."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            generator = torch.Generator().manual_seed(random.Random(rename(name)).getrandbits(31))
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            start = 1 if is_gain and not model.config.layernorm_zero_centered_gamma else 0
            parameter.copy_(start + 0.2 * torch.randn(parameter.shape, generator=generator))
    return model


def trained(model, length=24, mask=None, rename=local_name, **keywords):
    models.seed(2)
    tokens = models.tokens(2, length)
    logits = model(tokens, models.positions(tokens), mask, **keywords)
    logits.float().log_softmax(-1)[..., 0].mean().backward()
    return {"logits": logits, **{rename(name): p.grad for name, p in model.named_parameters() if p.requires_grad}}


def build(**description):
    return filled(models.make_model(**{"num_layers": 2, **description}))


def ours(**choices):
    return {} if IS_STOCK else choices


def future(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool, device="cuda").triu(keys - queries + 1)[None, None]


def left_padding(length, *counts):
    return (torch.arange(length, device="cuda") < torch.tensor(counts, device="cuda")[:, None])[:, None, None]


# Specs and norms.


def test_norms_in_every_place_and_spec():
    for normalization in ("LayerNorm", "RMSNorm"):
        for spec in ("local", "te"):
            for zero_centered in (False, True):
                choices = ours(spec=spec, layernorm_zero_centered_gamma=zero_centered, persist_layer_norm=True)
                model = build(normalization=normalization, qk_layernorm=True, block_spec=zero_centered, **choices)
                agree(f"{normalization} {spec} {zero_centered}", trained(model))


def test_norms_in_bf16():
    for normalization in ("LayerNorm", "RMSNorm"):
        model = build(normalization=normalization, bf16=True).bfloat16()
        agree(f"{normalization} bf16", trained(model, length=8), tolerance=0.06)


def test_local_checkpoints_have_the_stock_keys():
    for name in ("dense", "classic", "moe", "mla"):
        model = build(**MODELS[name])
        shards = model.sharded_state_dict()
        described = [(key, shard.key, getattr(shard, "global_shape", None)) for key, shard in shards.items()]
        agree(f"keys {name}", torch.tensor(list(repr([list(model.state_dict()), described]).encode())))


@pytest.mark.needs("megatron-core>=0.16")
def test_the_te_specs_of_other_models():
    from megatron.core.models.bert import bert_layer_specs as bert
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.models.vision import vit_layer_specs as vit
    from megatron.core.models.vision.clip_vit_model import CLIPViTModel
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def with_gradients(model, output):
        output.square().mean().backward()
        return [output, {local_name(name): p.grad for name, p in model.named_parameters() if p.grad is not None}]

    spec = bert.bert_layer_local_spec if IS_STOCK else bert.get_bert_layer_with_transformer_engine_spec()
    model = filled(BertModel(models.make_config(), 0, spec, models.VOCABULARY, 16).cuda())
    real = ~left_padding(16, 5, 0).flip(-1)[:, 0, 0]
    agree("bert", with_gradients(model, model(models.tokens(2, 16), real.long())[0][real]))

    spec = vit.get_vit_layer_with_local_spec() if IS_STOCK else vit.get_vit_layer_with_transformer_engine_spec()
    spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
    norms = {"ln_pre_impl": WrappedTorchNorm} if IS_STOCK else {}
    model = filled(CLIPViTModel(models.make_config(), spec, img_h=28, img_w=28, **norms).cuda())
    models.seed(1)
    agree("vit", with_gradients(model, model(torch.randn(2, 3, 28, 28, device="cuda"))))


@pytest.mark.needs("megatron-core>=0.16")
def test_the_te_spec_of_t5_with_its_datasets_masks():
    from megatron.core.datasets.t5_dataset import T5MaskedWordPieceDataset
    from megatron.core.models.T5 import T5Model, t5_spec

    kind, config = "local" if IS_STOCK else "transformer_engine", models.make_config(num_layers=2)
    specs = [getattr(t5_spec, f"get_t5_{part}_with_{kind}_block_spec")(2) for part in ("encoder", "decoder")]
    model = filled(T5Model(config, config, *specs, models.VOCABULARY, 16).cuda())
    pads = [left_padding(length, *counts).flip(-1)[:, 0, 0] for length, counts in ((16, (5, 0)), (12, (0, 4)))]
    tokens = [models.tokens(*pad.shape).clamp(min=1).masked_fill(pad, 0) for pad in pads]
    masks = T5MaskedWordPieceDataset.config_attention_mask(*tokens, *pads, use_local=IS_STOCK)
    logits = model(*tokens, *masks)[~pads[1]]
    logits.square().mean().backward()
    agree("t5", [logits, {local_name(name): p.grad for name, p in model.named_parameters() if p.grad is not None}])


# Latent attention and experts.


def test_latent_attention_trains():
    for index, sizes in enumerate(
        [{}, {"v_head_dim": 16}, {"q_lora_rank": None, "qk_layernorm": RELEASE < 21}, {"rope_type": "yarn"}]
    ):
        agree(f"mla {index}", trained(build(**{**MODELS["mla"], **sizes}), length=150))


def test_sequential_experts():
    for name in ("moe", "moe with bias"):
        description = {**MODELS[name], "moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.1}
        agree(name, trained(build(**description, **ours(spec="te", moe_permute_fusion=True))))


def test_grouped_experts_under_te_names():
    def sequential_name(name):
        for index in "0123":
            for kind in ("weight", "bias"):
                for linear in ("linear_fc1", "linear_fc2"):
                    name = name.replace(
                        f"experts.{linear}.{kind}{index}", f"experts.local_experts.{index}.{linear}.{kind}"
                    )
        return name if "experts" in name else local_name(name)

    for name in ("moe", "moe with bias"):
        for length in (1, 24):  # with one token a row, some experts get none
            description = {**MODELS[name], "moe_router_topk": 1, "moe_router_pre_softmax": True}
            model = filled(build(**description, **ours(spec="te", moe_grouped_gemm=True)), sequential_name)
            agree(f"grouped {name} {length}", trained(model, length, rename=sequential_name))


# Memory settings.


def test_norm_recompute():
    for name in ("dense", "classic", "moe", "mla"):
        description = {**MODELS[name], "hidden_dropout": 0.1, "attention_dropout": 0.1}
        for spec in ("local", "te")[: 1 if name == "mla" else 2]:
            agree(f"recompute {name} {spec}", trained(build(**description, **ours(spec=spec, recompute_norm=True))))


def test_norm_recompute_after_a_frozen_embedding():
    for spec in ("local", "te"):
        model = build(**ours(spec=spec, recompute_norm=True))
        model.embedding.requires_grad_(False)
        agree(f"frozen {spec}", trained(model))


def test_noop_layers():
    def without_gaps(name):
        return name if IS_STOCK else name.replace("layers.1.", "layers.0.").replace("layers.3.", "layers.1.")

    model = filled(build(**ours(num_layers=5, noop_layers="0,2,4")), without_gaps)
    agree("noop", trained(model, rename=without_gaps))


# Training attention.


def attention(queries, keys, mask, kind="causal", flag=None, layer=3, seed=0, forward=None, **description):
    """The output and gradients of one call."""
    config = models.make_config(**{"num_query_groups": 2, **description})
    models.seed(seed)
    module = DotProductAttention(config, layer, AttnMaskType[kind], "self", softmax_scale=config.softmax_scale)
    inputs = [
        torch.randn(n, 2, heads, 8, device="cuda", requires_grad=True)
        for n, heads in [(queries, 4), (keys, 2), (keys, 2)]
    ]
    weights = torch.randn(queries, 2, 32, device="cuda")
    output = forward(module, *inputs) if forward else module(*inputs, mask, attn_mask_type=flag and AttnMaskType[flag])
    assert output.is_contiguous()
    return [output, *torch.autograd.grad(output, [*inputs, *module.parameters()], weights)]


def test_attention_on_random_configurations():
    for seed in range(60):
        pick = random.Random(seed)
        length = pick.choice([1, 2, 9, 128, 129, 300])
        description = {
            "softmax_scale": pick.choice([None, 0.7]),
            "apply_query_key_layer_scaling": pick.random() < 0.3,
            "softmax_type": pick.choice(["vanilla", "vanilla", "off-by-one", "learnable"]),
            "attention_dropout": pick.choice([0.0, 0.3]) if length <= 128 else 0.0,
            "kind": pick.choice(["causal", "causal", "padding", "no_mask"]),
        }
        padding, scattered = left_padding(length, length // 3, 0), torch.Generator().manual_seed(seed)
        masks = [None, future(length, length), future(length, length) | padding, padding.expand(-1, -1, length, -1)]
        masks.append(torch.rand(2, 4, length, length, generator=scattered).cuda() < 0.5)
        mask = pick.choice(masks if description["kind"] == "causal" else [*masks, padding])
        if not HAS_MORE:
            del description["softmax_type"]
        elif mask is None and pick.random() < 0.7:
            description.update(window_size=pick.choice([(0, 0), (5, 0), (140, 0), (3, 4)]))
            description.update(window_attn_skip_freq=pick.choice([None, 2, 3]))
        if mask is not None and mask.all(-1).any():
            description["attention_dropout"] = 0.0  # a row that sees nothing gets its expected value
        agree(f"attention {seed}", attention(length, length, mask, seed=seed, **description))


def test_causality_from_the_module_or_the_flag():
    for index, (kind, flag) in enumerate([("no_mask", "causal"), ("causal", "no_mask"), ("padding_causal", None)]):
        agree(f"flag {index}", attention(9, 9, future(9, 9) if IS_STOCK else None, kind, flag))


def test_padding_beside_causality():
    padding = left_padding(200, 0, 30).flip(-1)
    for kind in ("causal", "padding_causal"):
        agree(f"padded {kind}", attention(200, 200, padding | future(200, 200) if IS_STOCK else padding, kind))


@pytest.mark.needs("megatron-core>=0.16")
def test_padding_beside_a_window():
    padding, too_old = left_padding(200, 0, 3).flip(-1), future(200, 200).mT.tril(-7)
    mask = padding | future(200, 200) | too_old if IS_STOCK else padding
    agree("padded window", attention(200, 200, mask, **ours(window_size=(6, 0))))


@pytest.mark.needs("megatron-core>=0.16")
def test_a_window_that_is_open_on_one_side():
    agree("open window", attention(40, 40, None, window_size=(40 if IS_STOCK else -1, 2)))


@pytest.mark.needs("megatron-core>=0.16")
def test_an_open_window_and_te_keep_causality():
    for spec, window, meant in [("local", (5, -1), (5, 0)), ("local", (-1, -1), None), ("te", (5, 3), (5, 0))]:
        agree(
            f"causal window {spec} {window}",
            trained(build(window_size=meant if IS_STOCK else window, **ours(spec=spec))),
        )


def test_bias():
    for index, shape in enumerate([(1, 4, 150, 150), (2, 4, 1, 150), (1, 1, 150, 150)]):
        bias = torch.randn(shape, generator=torch.Generator().manual_seed(1)).cuda().requires_grad_()

        def forward(module, *inputs, bias=bias):
            module.register_parameter("bias", torch.nn.Parameter(bias))
            if not IS_STOCK:
                return module(*inputs, None, attention_bias=module.bias)
            module.scale_mask_softmax.register_forward_pre_hook(lambda _, given: (given[0] + module.bias, *given[1:]))
            return module(*inputs, None)

        agree(f"bias {index}", attention(150, 150, None, forward=forward))


def test_packed_sequences():
    lengths = [5, 1, 140, 9]
    for name, padded in [("dense", lengths), ("dense", [8, 4, 140, 12]), ("mla", lengths)][: 2 + HAS_MORE]:
        for spec in ("local", "te")[: 1 if name == "mla" else 2]:
            model = build(**MODELS[name], **ours(spec=spec))
            tokens = models.tokens(1, sum(padded))
            if IS_STOCK:
                rows = [row[:, :n] for row, n in zip(tokens.split(padded, 1), lengths, strict=True)]
                pieces = [model(row, models.positions(row), None) for row in rows]
            else:
                real, whole = (torch.tensor([0, *sizes], device="cuda").cumsum(0).int() for sizes in (lengths, padded))
                packed = PackedSeqParams("thd", real, real, whole, whole, max(padded), max(padded))
                logits = model(tokens, models.positions(tokens), None, packed_seq_params=packed)
                pieces = [row[:, :n] for row, n in zip(logits.split(padded, 1), lengths, strict=True)]
            torch.cat(pieces, 1).square().mean().backward()
            gradients = {local_name(key): parameter.grad for key, parameter in model.named_parameters()}
            agree(f"packed {name} {spec} {padded}", [pieces, gradients])


def test_te_attention_ignores_a_placeholder_mask():
    for index, mask in enumerate([torch.ones(2, 1, 24, 24, dtype=torch.bool), ~future(24, 24), torch.ones(2, 24)]):
        agree(f"placeholder {index}", trained(build(**ours(spec="te")), mask=None if IS_STOCK else mask.cuda()))


def test_attention_under_autocast():
    with torch.autocast("cuda", torch.bfloat16):
        agree("autocast", attention(150, 150, None, window_size=(20, 0) if HAS_MORE else None), tolerance=0.06)


# Inference. Stock has no cache here: it reads the whole sequence at once.


@torch.no_grad()
def decoded(model, chunks, padding=None, rows=2):
    tokens = models.tokens(2, sum(chunks))
    if IS_STOCK:
        mask = None if padding is None else padding | future(sum(chunks), sum(chunks))
        return model(tokens, models.positions(tokens), mask)
    context, pieces = StaticInferenceContext(rows, sum(chunks) + 3), []
    context.materialize_only_last_token_logits = False
    for piece in tokens.split(chunks, 1):
        first = context.sequence_len_offset
        mask = None if padding is None else padding[..., : first + piece.size(1)]
        keywords = {"inference_context": context, "runtime_gather_output": True}
        pieces.append(model(piece, models.positions(piece, first), mask, **keywords))
        context.sequence_len_offset += piece.size(1)
    return torch.cat(pieces, 1)


def test_decoding_with_a_cache():
    descriptions = {
        **{name: MODELS[name] for name in ("dense", "classic", "moe", "mla")},
        "te": {**MODELS["dense"], **ours(spec="te", flash_decode=True, apply_rope_fusion=True)},
        "window": {**MODELS["dense"], "window_size": (4, 0)},
        "interleaved rotary": {**MODELS["dense"], "rotary_interleaved": True},
        "some layers unrotated": {**MODELS["dense"], "no_rope_freq": 2},
    }
    for name, description in descriptions.items():
        if not HAS_MORE and name in ("window", "some layers unrotated"):
            continue
        for chunks in ([12, 1, 1, 1], [1, 1, 5, 3, 1], [7, 150, 2, 1]):
            agree(f"decode {name} {chunks}", decoded(build(**description).eval(), chunks, rows=3))


def test_decoding_a_padded_batch():
    for name in ("dense", "mla"):
        logits = decoded(build(**MODELS[name]).eval(), [4, 6, 1, 1], left_padding(12, 5, 0))
        agree(f"decode padded {name}", [logits[0, 5:], logits[1]])


def test_gradients_in_evaluation_mode():
    agree("evaluation", trained(build(**MODELS["dense"], attention_dropout=0.5).eval()))
