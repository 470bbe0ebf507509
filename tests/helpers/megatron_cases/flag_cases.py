"""Command lines with MindSpeed's flags, each with the formula of the model that it asks for."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from megatron_cases import flag_formula as f
from megatron_cases.flag_formula import Formula

LENGTH = 12
COMMON = f"""--num-layers 2 --hidden-size 32 --ffn-hidden-size 48 --num-attention-heads 4 --seq-length {LENGTH}
    --max-position-embeddings 256 --micro-batch-size 2 --hidden-dropout 0 --attention-dropout 0 --init-method-std 0.2
    --normalization RMSNorm --disable-bias-linear --position-embedding-type rope --untie-embeddings-and-output-weights
    --train-iters 1 --use-fused-rmsnorm"""
ORIGINAL = "--rope-scaling-original-max-position-embeddings"
GROUPED = "--group-query-attention --num-query-groups 2"
EXPERTS = "--swiglu --num-experts 4 --moe-ffn-hidden-size 16 --moe-token-dispatcher-type alltoall_seq"
BALANCING = "--moe-router-load-balancing-type"
LATENT = """--swiglu --multi-head-latent-attention --kv-lora-rank 12 --qk-nope-head-dim 6 --qk-rope-head-dim 8
    --v-head-dim 10 --kv-channels 8"""
V3_ROUTER = """--num-experts 8 --moe-router-score-function sigmoid --moe-router-enable-expert-bias --n-group 2
    --topk-group 1 --routed-scaling-factor 2.5 --moe-aux-loss-coeff 0.3 --norm-topk-prob"""
V2_ROUTER = f"""{EXPERTS} --num-experts 8 --micro-batch-size 1 {BALANCING} group_limited_greedy --moe-router-topk 3
    --moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk-scaling-factor 4 --moe-aux-loss-coeff 0.3
    --moe-device-level-aux-loss-coeff 0.5 --moe-comm-aux-loss-coeff 0.2 --seq-aux"""
INDEXER = f"""--spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec {LATENT} --q-lora-rank 14 --qk-layernorm
    {EXPERTS} --enable-dsa-indexer --index-n-heads 16 --index-head-dim 12 --index-topk 4 --indexer-loss-coeff 0.7"""
LONGROPE = "--swiglu --rope-scaling-type longrope --long-factor 1.5,2,4,9 --short-factor 1.1,1.2,1.3,1.4"


def spec(name):
    return f"--spec mindspeed_llm.tasks.models.spec.{name}_spec layer_spec"


CASES = {
    "llama3": (
        """--swiglu --rope-scaling-type llama3 --rope-scaling-factor 5 --low-freq-factor 1 --high-freq-factor 4
        --original-max-position-embeddings 128""",
        Formula(rotary=f.llama3(8, 5, 1, 4, 128)),
    ),
    "yarn": (
        f"""--swiglu --rope-scaling-type yarn --rope-scaling-factor 40 {ORIGINAL} 64
        --rope-scaling-mscale 2 --beta-fast 8""",
        Formula(rotary=f.yarn(8, 4, 64, fast=8), amplitude=f.magnitude(4, 2)),
    ),
    "longrope": (
        f"{LONGROPE} {ORIGINAL} 8",
        Formula(rotary=f.frequencies(8) / torch.tensor([1.5, 2, 4, 9]), amplitude=(1 + math.log(32, 8)) ** 0.5),
    ),
    "longrope-short": (
        f"{LONGROPE} {ORIGINAL} 16 --long-mscale 1.5 --short-mscale 1.2",
        Formula(rotary=f.frequencies(8) / torch.tensor([1.1, 1.2, 1.3, 1.4]), amplitude=1.2),
    ),
    "glm": ("--swiglu --use-glm-rope --rotary-percent 0.5", Formula(rotary=f.frequencies(4), neighbours=True)),
    "mistral": (f"--swiglu --sliding-window 3 {GROUPED}", Formula(windows=(3, 3), groups=2)),
    "restarting-positions": (
        "--swiglu --reset-attention-mask --reset-position-ids --fix-sub-seq-length 12", Formula(),
    ),
    "gemma": (
        "--geglu --add-rmsnorm-offset --input-embeds-norm",
        Formula(activation=F.gelu, norm_offset=1, embedding_scale=32**0.5),
    ),
    "gemma2": (
        f"""{spec("gemma2")} --gelu-tanh --post-norm --query-pre-attn-scalar 20 --output-logit-softcapping 2
        --interleave-sliding-window 4 --tokenizer-padding-side left --add-rmsnorm-offset""",
        Formula(
            activation=partial(F.gelu, approximate="tanh"), post_norm=True, scale=20**-0.5, windows=(3, None),
            logits=lambda logits: 2 * torch.tanh(logits / 2), norm_offset=1,
        ),
    ),
    "grok": (
        f"""{spec("grok")} {EXPERTS} --post-norm --embedding-multiplier-scale 3 --output-multiplier-scale 0.5
        {BALANCING} softmax_topk""",
        Formula(
            post_norm=True, embedding_scale=3, logits=lambda logits: logits / 2,
            router=f.softmax_router(normalize=False),
        ),
    ),
    "minimax": (
        f"{spec('minimax')} --swiglu --qk-layernorm {GROUPED} --partial-rotary-factor 0.5",
        Formula(qk_norm="across", groups=2, rotary=f.frequencies(4)),
    ),
    "qwen2-moe": (
        f"""{spec("qwen2_moe")} {EXPERTS} --n-shared-experts 3 --shared-expert-gate {BALANCING} pai_megatron_aux_loss
        --moe-aux-loss-coeff 0.3 --norm-topk-prob""",
        Formula(router=f.softmax_router(normalize=False, loss=0.3), shared_width=48, shared_gate=True),
    ),
    "qwen3-moe": (
        f"""{spec("qwen3")} {EXPERTS} --qk-layernorm --norm-topk-prob --moe-router-pre-softmax --moe-aux-loss-coeff 0.3
        --moe-layer-freq -1 --first-k-dense-replace -1 --moe-router-topk-scaling-factor 2""",
        Formula(qk_norm="head", router=f.softmax_router(loss=0.3)),
    ),
    "qwen3-next": (
        f"""{spec("qwen3_next")} --swiglu --qk-layernorm --add-rmsnorm-offset --full-attention-interval 2 {GROUPED}
        --mamba-d-conv 3 --linear-key-head-dim 8 --linear-value-head-dim 8 --linear-num-key-heads 2
        --linear-num-value-heads 2 --no-enable-linear-qkv""",
        Formula(qk_norm="head", norm_offset=1, gated_attention=True, delta_layers=(0,), groups=2),
    ),
    "softmax-topk": (
        f"""{EXPERTS} {BALANCING} softmax_topk --norm-topk-prob --routed-scaling-factor 2 --moe-aux-loss-coeff 0.3
        --num-layers 3 --first-k-dense-replace 1 --moe-layer-freq 2 --n-group 2 --topk-group 1""",
        Formula(router=f.softmax_router(scale=2), windows=(None,) * 3, dense_layers=(0, 1)),
    ),
    "fixed-routes": (f"{EXPERTS} --fix-router --norm-topk-prob", Formula(router=f.fixed_router)),
    "capacity": (
        f"{EXPERTS} --moe-expert-capacity-factor 0.75 --moe-pad-expert-input-to-capacity --moe-aux-loss-coeff 0.3",
        Formula(router=f.capacity_router(0.75, 0.3)),
    ),
    "gshard": (
        "--swiglu --num-experts 4 --moe-model-type deepspeed_moe --moe-train-capacity-factor 0.75",
        Formula(router=f.gshard_router(0.75)),
    ),
    "deepseek-v2": (V2_ROUTER, Formula(router=f.deepseek_v2_router(3, 4, 2, 4, (0.3, 0.5, 0.2)), experts=8)),
    "deepseek-v2-normalized": (
        f"{V2_ROUTER} --norm-topk-prob",
        Formula(router=f.deepseek_v2_router(3, 4, 2, None, (0.3, 0.5, 0.2)), experts=8),
    ),
    "deepseek-v3": (
        f"""{spec("deepseek")} {LATENT} --q-lora-rank 14 --qk-layernorm {EXPERTS} {V3_ROUTER} {BALANCING} none --seq-aux
        --first-k-dense-replace 1 --n-shared-experts 2 --rope-scaling-type yarn --rope-scaling-factor 40 {ORIGINAL} 64
        --rope-scaling-mscale 1.5 --rope-scaling-mscale-all-dim 0.7 --rope-scaling-beta-fast 8""",
        Formula(
            latent=(1, 1), neighbours=True, rotary=f.yarn(8, 40, 64, fast=8), scale=f.magnitude(40, 0.7) ** 2 / 14**0.5,
            amplitude=f.magnitude(40, 1.5) / f.magnitude(40, 0.7), dense_layers=(0,), shared_width=32, experts=8,
            router=f.deepseek_v3_router(2, 1, 2.5, 0.3, per_sequence=True),
        ),
    ),
    "deepseek-v3.2": (
        f"{INDEXER} --rope-scaling-type yarn --rope-scaling-factor 40 {ORIGINAL} 64 --rope-scaling-mscale-all-dim 1",
        Formula(
            latent=(1, 1), neighbours=True, rotary=f.yarn(8, 40, 64), scale=f.magnitude(40, 1) ** 2 / 14**0.5,
            router=f.softmax_router(), indexers=(0, 1),
        ),
    ),
    "glm-5.2": (
        f"""{INDEXER} --num-layers 5 --index-topk-freq 2 --index-skip-topk-offset 2 --apply-rope-no-in-complex
        --enable-mla-absorb --use-sparse-flash-attn""",
        Formula(
            latent=(1, 1), neighbours=True, router=f.softmax_router(), windows=(None,) * 5, indexers=(0, 1, 3),
            index_reads_norm=True, index_neighbours=True,
        ),
    ),
    "steered-balance": (
        f"{EXPERTS} {V3_ROUTER}",
        Formula(router=f.deepseek_v3_router(2, 1, 1, 0.3, per_sequence=False), experts=8),
    ),
    "further-token": ("--swiglu --mtp-num-layers 1 --no-shared-storage", Formula(predicts_further=True)),
    "plm": (f"{spec('plm')} {LATENT} --rope-scaling-type plm", Formula(latent=(1, 1), neighbours=True)),
    "longcat": (
        f"""{spec("longcat")} {LATENT} --q-lora-rank 14 --qk-layernorm --enable-mla-scale-q-lora {EXPERTS}
        --enable-mla-scale-kv-lora --num-zero-experts 3 {BALANCING} softmax_topk --moe-router-enable-expert-bias
        --moe-router-topk-scaling-factor 3""",
        Formula(
            latent=((32 / 14) ** 0.5, (32 / 12) ** 0.5), neighbours=True, shortcut=True,
            router=f.softmax_router(normalize=False, scale=3, biased=True),
        ),
    ),
}  # fmt: skip
