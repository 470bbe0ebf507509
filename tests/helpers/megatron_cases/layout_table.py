"""The models and layouts that train.py runs. Every layout of a model must give the numbers of stock on one rank."""

import math
from importlib.metadata import version

RELEASE = int(version("megatron-core").split(".")[1])
# 0.12 has no softmax offsets, no windows, no biases in its experts and no packed latent attention.
HAS_MORE = RELEASE > 12
OFFSETS = {"softmax_type": "learnable"} if HAS_MORE else {}
SWIGLU = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation": "silu", "add_bias_linear": False}
EXPERTS = {
    "num_moe_experts": 4, "moe_router_load_balancing_type": "none", "moe_token_dispatcher_type": "alltoall",
    "moe_ffn_hidden_size": 24,
}  # fmt: skip
MODELS = {
    "dense": {**SWIGLU, "num_query_groups": 2},
    "classic": {"qk_layernorm": True, **OFFSETS, "positions": "learned_absolute", "tied": True},
    "moe": {**SWIGLU, **EXPERTS, "moe_shared_expert_intermediate_size": 16},
    "moe with bias": {**EXPERTS, "add_bias_linear": HAS_MORE},
    "mla": {
        **SWIGLU, "multi_latent_attention": True, "qk_layernorm": True, "q_lora_rank": 16, "kv_lora_rank": 16,
        "qk_head_dim": 8, "qk_pos_emb_head_dim": 4, "v_head_dim": 6, "rope_type": "rope",
    },
    "bf16": {**SWIGLU, "num_query_groups": 2, "bf16": True},
}  # fmt: skip

TP = {"tensor_model_parallel_size": 2}
SP = {**TP, "sequence_parallel": True}
PP = {"pipeline_model_parallel_size": 2}
INTERLEAVED = {**PP, "virtual_pipeline_model_parallel_size": 2}
EP = {"expert_model_parallel_size": 2}
CP = {"context_parallel_size": 2}
TE = {"spec": "te"}
GROUPED = {"moe_grouped_gemm": True}
SHARDED = {"distributed_optimizer": True}
FULL_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
FUSIONS = {
    "masked_softmax_fusion": True, "apply_rope_fusion": True, "gradient_accumulation_fusion": True,
    "persist_layer_norm": True, "moe_permute_fusion": True, "bias_dropout_fusion": True,
    "bias_activation_fusion": True, "cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te",
    "tp_comm_overlap": True, **({"moe_router_fusion": True} if HAS_MORE else {}),
}  # fmt: skip


def largest_error(found, expected):
    """Over the loss and the gradient norm of every step. It is infinite for a NaN, which ``max`` would pass over."""
    steps = zip(found, expected, strict=True)
    errors = [abs(one / other - 1) for pair in steps for one, other in zip(*pair, strict=True)]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


# name: (ranks, model, layout). What the layout leaves of the ranks is data parallelism.
LAYOUTS = {
    **{f"{model} data": (2, model, {}) for model in MODELS},
    **{f"{model} sequence": (2, model, SP) for model in MODELS if model != "moe with bias"},
    **{f"{model} te sequence": (2, model, {**TE, **SP}) for model in MODELS if model != "moe with bias"},
    "dense tensor": (2, "dense", TP),
    "dense pipeline": (2, "dense", PP),
    "dense interleaved": (2, "dense", INTERLEAVED),
    "dense interleaved overlapped": (2, "dense", {**INTERLEAVED, "overlap_p2p_comm": True, "batch_p2p_comm": False}),
    "dense interleaved varying lengths": (2, "dense", {
        **INTERLEAVED, "variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall", "ragged": True,
    }),
    "dense sharded optimizer": (2, "dense", SHARDED),
    "dense overlapped": (2, "dense", {**SHARDED, "overlap": True, "recompute_norm": True}),
    "dense full recompute": (2, "dense", {**FULL_RECOMPUTE, **SP, "distribute_saved_activations": False}),
    "dense selective recompute": (2, "dense", {**SP, **selective("core_attn", "layernorm", "mlp")}),
    "dense te norm recompute": (2, "dense", {**TE, **SP, "recompute_norm": True}),
    "dense block spec": (2, "dense", {**PP, "block_spec": True}),
    "dense te block spec": (2, "dense", {**TE, **INTERLEAVED, "block_spec": True}),
    "dense no-op layers": (2, "dense", {**PP, "num_layers": 6, "noop_layers": "0,5"}),
    "dense no-op stage": (2, "dense", {
        **INTERLEAVED, "num_layers": 8, "noop_layers": [1, 2, 3, 7], "deallocate_pipeline_outputs": True,
    }),
    "dense no-op recompute": (2, "dense", {**PP, **FULL_RECOMPUTE, "num_layers": 6, "noop_layers": "2,3"}),
    "dense fusions": (2, "dense", {**SP, **FUSIONS}),
    "dense deferred gradient": (2, "dense", {
        **PP, "gradient_accumulation_fusion": True, "defer_embedding_wgrad_compute": True,
    }),
    "dense more ranks than groups": (4, "dense", {"tensor_model_parallel_size": 4}),
    "dense tensor pipeline": (4, "dense", {**SP, **INTERLEAVED}),
    "dense four stages": (4, "dense", {"pipeline_model_parallel_size": 4}),
    "dense no-op rank": (4, "dense", {"pipeline_model_parallel_size": 4, "num_layers": 8, "noop_layers": "0,2,3,6"}),
    "dense pipeline data": (4, "dense", {**PP, **SHARDED, **TE, "overlap": True}),
    "classic tensor": (2, "classic", TP),
    "classic pipeline": (2, "classic", PP),
    "bf16 fusions": (2, "bf16", {**SHARDED, **FUSIONS}),
    "bf16 pipeline": (2, "bf16", PP),
    "moe expert": (2, "moe", EP),
    "moe expert all-gather": (2, "moe", {**EP, "moe_token_dispatcher_type": "allgather"}),
    "moe shared overlap": (2, "moe", {**EP, "moe_shared_expert_overlap": True}),
    "moe fusions": (2, "moe", {**EP, **FUSIONS, **SHARDED}),
    "moe recompute": (2, "moe", {**EP, **selective("layernorm", "moe")}),
    "moe grouped": (2, "moe", {**EP, **GROUPED}),
    "moe grouped sequence": (2, "moe", {**SP, **GROUPED, **selective("moe_act")}),
    "moe te grouped": (2, "moe", {**EP, **TE, **GROUPED, "overlap": True}),
    "moe te grouped sequence": (2, "moe", {**SP, **TE, **GROUPED, **selective("moe_act")}),
    "moe expert tensor": (4, "moe", {**EP, **SP, **TE, **GROUPED}),
    "moe with bias whole experts": (2, "moe with bias", {**SP, **SHARDED, "expert_tensor_parallel_size": 1}),
    "moe whole experts": (2, "moe", {**SP, "expert_tensor_parallel_size": 1}),
    "moe expert pipeline": (4, "moe", {**EP, **PP, **SHARDED}),
    "moe with bias folded": (2, "moe with bias", {**SP, **EP, "expert_tensor_parallel_size": 1}),
    "moe with bias te grouped": (2, "moe with bias", {**SP, **EP, **TE, **GROUPED, "expert_tensor_parallel_size": 1}),
    "mla tensor": (2, "mla", TP),
    "mla te tensor": (2, "mla", {**TE, **TP}),
    "mla recompute": (2, "mla", {**TP, **selective("mla_up_proj", "layernorm", "core_attn")}),
    "mla pipeline": (2, "mla", {**PP, "apply_rope_fusion": True}),
    **{f"{model} context": (2, model, CP) for model in ("dense", "classic", "moe", "mla", "bf16")},
    "dense te context recompute": (2, "dense", {**CP, **TE, **FULL_RECOMPUTE, **SHARDED}),
    "mla te context recompute": (2, "mla", {**CP, **TE, **selective("mla_up_proj", "core_attn")}),
    "mla context sequence": (4, "mla", {**CP, **SP}),
    "dense context pipeline": (4, "dense", {**CP, **PP}),
    "moe context data": (4, "moe", {**CP, **EP, **SHARDED}),
}  # fmt: skip

# The same under --cp 2, which takes half of what is left for data parallelism.
SPLIT_LAYOUTS = {
    **{f"{model} split": (2, model, {}) for model in ("dense", "classic", "moe", "mla", "bf16")},
    "dense te split recompute": (2, "dense", {**TE, **FULL_RECOMPUTE, **SHARDED, "overlap": True}),
    "moe split experts": (2, "moe", {**EP, **SHARDED}),
    "dense split by the script": (2, "dense", CP),
    "mla split sequence": (4, "mla", {**SP, **TE, **selective("mla_up_proj", "core_attn")}),
    "moe split sequence": (4, "moe", {**SP, **TE, **GROUPED, **selective("moe")}),
    # Recompute comes after later micro-batches, which have other lengths.
    "dense split pipeline": (4, "dense", {
        **PP, **FULL_RECOMPUTE, "variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall", "ragged": True,
        "deallocate_pipeline_outputs": True,
    }),
}  # fmt: skip

# name: (model, layout that saves, layout that resumes), on two ranks. The same layout must resume bit for bit.
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
RESHARDABLE = {**SHARDED, "sharding": "fully_reshardable"}
RESUMES = {
    "tensor": ("dense", {**TP, **DROPOUT}, None),
    "bf16 pipeline": ("bf16", {**PP, **DROPOUT}, None),
    "sharded optimizer": ("classic", {**SHARDED, **DROPOUT}, None),
    "bf16 reshardable optimizer": ("bf16", {**RESHARDABLE, **TE, **DROPOUT}, None),
    "gathered optimizer": ("dense", {**SHARDED, "sharding": "dp_zero_gather_scatter"}, None),
    "no format named": ("dense", {**SHARDED, "sharding": None}, None),
    "grouped experts": ("moe", {**EP, **TE, **GROUPED, **SHARDED, **DROPOUT}, None),
    "no-op layers": ("dense", {**PP, "num_layers": 6, "noop_layers": "1,4", **DROPOUT}, None),
    "data to tensor": ("dense", RESHARDABLE, {**RESHARDABLE, **SP}),
    "te to local": ("classic", {**TE, **TP}, PP),
    "no-op layers to none": (
        "dense",
        {**PP, "num_layers": 6, "noop_layers": "0,3", "numbered": True},
        {"numbered": True},
    ),
}
