"""A tiny model of any causal-LM type, made by shrinking the fields of its default config."""

import copy
import dataclasses
import inspect
from contextlib import suppress

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TYPES

VOCABULARY = 160
_FIELDS = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab "
    "shape_vocab_size pronunciation_vocab_size ngram_vocab_size_base",
    256: "max_position_embeddings n_positions n_ctx max_seq_len original_max_position_embeddings model_max_length",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dff dim_ff "
    "dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp mlp_only_intermediate_size "
    "feed_forward_size",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
    "adapter_input_size adapter_out_dim input_embedding_size output_embedding_size attention_hidden_size "
    "ple_embed_dim hidden_size_global",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank "
    "shared_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size o_lora_rank hc_lowrank "
    "router_hidden_size",
    16: "head_dim d_head dim_head kv_channels swa_head_dim global_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim indexer_head_dim kv_lora_rank qk_nope_head_dim hidden_size_per_layer_input "
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size attention_head_size",
    12: "v_head_dim sliding_window sliding_window_size window_size attention_window_size attention_chunk_size",
    8: "qk_rope_head_dim rotary_dim index_topk",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_heads "
    "linear_num_key_heads linear_num_value_heads index_n_heads indexer_n_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts zero_expert_num num_hidden_layers",
    2: "num_key_value_heads swa_num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k n_layer n_layers "
    "num_layers decoder_layers encoder_layers num_decoder_layers num_encoder_layers num_layers_per_stack depth "
    "n_input_layers n_output_layers n_recurrent_layers num_blocks",
    1: "n_group topk_group first_k_dense_replace",
}
SIZES = {name: size for size, names in _FIELDS.items() for name in names.split()}

# What the sizes above leave inconsistent. A nested dict is for a sub-config.
_HYBRID = ["linear_attention", "full_attention"] * 2
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
# The gate's square root is steep near 0. With the default seed one gate lies so near that stock's float32 gradients are
# 1% off its own in float64. With this seed they agree within 2e-5.
_PLE = {"ple_layer_ids": [2], "heads_per_ngram": 2, "eos_token_id": 7, "seed": 0}
_INKLING = {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "log_scaling_n_floor": 30, "rel_extent": 24}
_DOTS = {"per_layer_config": {}, "qk_rope_head_dim": 8, "head_dim": 24}
_GEMMA3N = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_ASSISTANT = {"backbone_hidden_size": 32, "num_centroids": 8, "centroid_intermediate_top_k": 2}
_BLT_PART = {"num_key_value_heads": 4, "hidden_size_global": 64}
SPECIAL = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{name: {"layer_types": _HYBRID} for name in ("bailing_hybrid", "kimi_linear")},
    "bamba": {"attn_layer_indices": [1, 3], "mamba_n_heads": 8},
    "big_bird": {"block_size": 8, "num_random_blocks": 1},  # sparse from 57 tokens on
    "blt": {"use_cache": False, "patch_in_forward": False, "encoder_config": _BLT_PART, "decoder_config": _BLT_PART},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "cohere2_moe": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {
        "layer_types": ["sliding_attention", "heavily_compressed_attention", *["compressed_sparse_attention"] * 2],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
    },
    "dory": {"num_hidden_layers": 6},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note": {"text_config": _DOTS, "vision_config": {"per_layer_config": {}, "adapter_in_dim": 64}},
    "dots3_note_text": _DOTS,
    "gemma3n": {"text_config": _GEMMA3N},
    "gemma3n_text": _GEMMA3N,
    "gemma4": {"text_config": _GEMMA4},
    "gemma4_text": _GEMMA4,
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "git": {"vision_config": {"image_size": 32}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": _HYBRID, "mamba_n_heads": 8},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 2},
    "inkling_text": {**_INKLING, "mlp_layer_types": ["dense", "sparse"] * 2},
    "inkling2_text": {**_INKLING, "n_layers_per_attn_res_block": 2},
    "inkling2_loop_text": {
        **_INKLING,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "loop_num_passes": 2,
        "rms_norm_eps": 1e-2,  # by default, with left padding, rounding the weights moves stock's gradients by 1e-3
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "index_num_heads": 2,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_pool_size": 16,
        "index_compression": 4,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "mellum": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_moe": {"mlp_only_layers": [0]},
    "qwen4_exp": {"text_config": {**_INDEXER, **_PLE}},
    "qwen4_exp_text": {**_INDEXER, **_PLE},
    "qwen4_moe": {"text_config": _PLE},
    "qwen4_moe_text": _PLE,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"], "local_attn_chunk_length": 8},
    "stablelm": {"qk_layernorm": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 4, "use_cache": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid", "hybrid_sliding"] * 2, "sliding_window": 12},
}
# For a second model of the type, with the kinds of layer that cannot be in one model with the first's.
VARIANTS = {
    "big_bird": {"attention_type": "original_full"},
    "doge": {"is_moe": True},
    "reformer": {"attn_layers": ["lsh"] * 2, "lsh_attn_chunk_length": 8, "num_buckets": 4, "hash_seed": 0},
}
# Where configs are not dataclasses yet, these are added or take the place of the above.
_MAMBA = {"layers_block_type": ["mamba", "hybrid"] * 2, "use_mamba_kernels": False}
OLDER = {
    "dbrx": {"ffn_config": {"ffn_hidden_size": 64}},
    "gemma3n": {"text_config": {**_GEMMA3N, "intermediate_size": 96}},
    "gemma3n_text": {"intermediate_size": 96},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"use_mamba_kernels": False},
    "mllama": {"text_config": {"rope_scaling": {"rope_type": "default"}}},
    "phi4_multimodal": {
        "vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
        "audio_config": {
            "hidden_size": 32,
            "num_blocks": 1,
            "nemo_conv_channels": 32,
            "depthwise_seperable_out_channel": 32,
            "depthwise_separable_out_channel": 32,
            "ext_pw_out_channel": 32,
        },
    },
    "zamba": _MAMBA,
    "zamba2": {**_MAMBA, "use_mem_rope": True},
}
_FOR_OTHER_USES = ("CrossAttention", "FlashAttention2", "FlexAttention")
_NOT_BUILT = {
    "cohere2_moe": ["Cohere2MoeRMSNorm"],  # a layer has this norm or the other
    "gemma4_assistant": ["Gemma4TextExperts", "Gemma4TextRouter"],  # its config refuses them
    "moshi": ["MoshiFlexibleLinear"],  # of the depth decoder
}
_known_small = set()


def _defaults(cls):
    if dataclasses.is_dataclass(cls):
        return {field.name: field.default for field in dataclasses.fields(cls)}
    parameters = inspect.signature(cls.__init__).parameters  # in older releases
    inherited = {"is_decoder": False} if cls.model_type in TYPES else {}
    return {**inherited, **{name: parameter.default for name, parameter in parameters.items()}}


def _shrunk(cls, special):
    try:
        stock = cls()
    except Exception:
        stock = None
    fields = {}
    for name, default in _defaults(cls).items():
        value = default if stock is None else vars(stock).get(name, default)
        if name in cls.sub_configs:
            if hasattr(value, "to_dict") and isinstance(special.get(name, {}), dict):
                fields[name] = _shrunk(type(value), special.get(name, {}))
                if not dataclasses.is_dataclass(cls):  # some take only a dict
                    kept = fields[name].to_dict()
                    fields[name] = {
                        key: kept[key]
                        for key in ["model_type", *_defaults(type(value)), *special.get(name, {})]
                        if key in kept
                    }
        elif name in SIZES and type(value) is int:
            fields[name] = SIZES[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            fields[name] = 0 if name.startswith("pad") else VOCABULARY - 1 - len(fields) % 8
        elif ("dropout" in name or "drop" in name.split("_") or name.endswith("pdrop")) and type(value) is float:
            fields[name] = 0.0
        elif name in ("initializer_range", "init_std"):
            fields[name] = 0.1  # wide, so that the loss depends on what attention does
        elif name == "is_decoder":
            fields[name] = True
    if "kv_lora_rank" in fields:
        fields.update({name: size for name, size in [("num_key_value_heads", 4), ("head_dim", 8)] if name in fields})
    fields.update({name: value for name, value in special.items() if name not in fields or name not in cls.sub_configs})
    return cls(**copy.deepcopy(fields))


def config(model_type, **fields):
    if model_type.startswith("musicgen"):  # the causal model is the decoder alone
        part = type(CONFIG_MAPPING[model_type].sub_configs["decoder"]())
        return _shrunk(part, {"num_codebooks": 1, **fields})
    if model_type.endswith("_assistant"):
        text = {"vocab_size_per_layer_input": 0, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 4}
        kind = CONFIG_MAPPING[model_type.replace("_assistant", "_text")]
        known = _defaults(kind)
        fields["text_config"] = _shrunk(kind, {name: value for name, value in text.items() if name in known})
    kind = CONFIG_MAPPING[model_type]
    older = {} if dataclasses.is_dataclass(kind) else OLDER.get(model_type, {})
    shrunk = _shrunk(kind, {**SPECIAL.get(model_type, {}), **older, **fields})
    if model_type == "gemma3n":  # its own vision tower needs timm, and text does not pass through it
        vision = {"vocab_offset": VOCABULARY - 8, "vocab_size": 4, "rms_norm_eps": 1e-6}
        vars(shrunk)["vision_config"] = _shrunk(CONFIG_MAPPING["siglip_vision_model"], vision)
    return shrunk


def _is_built_from_text_config(model_type):
    """Newer releases pick it by themselves."""
    kind = CONFIG_MAPPING[model_type]
    if dataclasses.is_dataclass(kind) or "text_config" not in kind.sub_configs:
        return False
    return getattr(transformers, TYPES[model_type]).config_class is kind.sub_configs["text_config"]


def model(model_type, attention=None, dtype=torch.float32, **fields):
    """Seeded. Every vector is disturbed: a norm's weight of ones, or a sink of zero, would hide a fault."""
    build = AutoModelForCausalLM.from_config
    if model_type.startswith("musicgen"):
        build = getattr(transformers, TYPES[model_type])._from_config
    elif _is_built_from_text_config(model_type):

        def build(whole, **options):
            return getattr(transformers, TYPES[model_type])._from_config(whole.text_config, **options)

    if model_type not in _known_small:
        size = 0
        with suppress(NotImplementedError), torch.device("meta"):  # a few models read a tensor as they are built
            size = sum(parameter.numel() for parameter in build(config(model_type, **fields)).parameters())
        if size > 50e6:
            raise MemoryError(f"{size:,} parameters")
        _known_small.add(model_type)
    torch.manual_seed(0)
    built = build(config(model_type, **fields), attn_implementation=attention)
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return built.to(dtype).train(model_type != "phimoe")  # whose router would draw the device's random numbers


def lacking_kinds(built):
    """The classes of module that its layers can be built with, and that this configuration has left out."""
    from autopatch.patches.transformers.parts import layers_of

    text = built.get_decoder() if "text_config" in built.config.sub_configs else built
    models = [part for part in text.modules() if isinstance(part, transformers.PreTrainedModel)]
    kinds = {type(part) for one in models for layer in layers_of(one) for part in layer.modules()}
    builders = [inspect.unwrap(kind.__init__) for kind in kinds if kind.__module__.startswith("transformers.models")]
    named = [one.__globals__.get(name) for one in builders for name in one.__code__.co_names]
    modules = {one for one in named if isinstance(one, type) and issubclass(one, torch.nn.Module)}
    lacking = [one.__name__ for one in modules if not any(issubclass(kind, one) for kind in kinds)]
    excused = _NOT_BUILT.get(built.config.model_type, ())
    return sorted(name for name in lacking if name not in excused and not name.endswith(_FOR_OTHER_USES))


def batch(kind="plain", rows=2, tokens=40):
    ids = torch.randint(3, VOCABULARY - 10, (rows, tokens), generator=torch.Generator().manual_seed(1))
    inputs = {"input_ids": ids, "labels": ids.clone()}
    if kind in ("left", "right"):
        real = torch.arange(tokens) >= torch.arange(rows)[:, None] * 7
        real = real if kind == "left" else real.flip(1)
        inputs.update(attention_mask=real.long(), labels=ids.masked_fill(~real, -100))
    elif kind == "packed":
        cuts = [tokens // 2 + row for row in range(rows)]
        positions = [torch.cat([torch.arange(cut), torch.arange(tokens - cut)]) for cut in cuts]
        inputs.update(position_ids=torch.stack(positions), use_cache=False)
    return inputs


def loss_of(built, inputs):
    """The model's own loss. A few types take other inputs, or have no loss."""
    kind, (rows, tokens) = built.config.model_type, inputs["input_ids"].shape
    inputs = {name: value.to(built.device) if torch.is_tensor(value) else value for name, value in inputs.items()}

    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(2)).to(built.device, built.dtype)

    if kind == "git":
        inputs["pixel_values"] = noise(rows, 3, 32, 32)
    elif kind == "gemma3" and not dataclasses.is_dataclass(built.config):
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    elif kind.startswith("musicgen"):
        inputs["labels"] = inputs["labels"][..., None]
    elif kind.endswith("_assistant"):
        text = built.config.text_config
        states = {}
        for name in set(text.layer_types):
            layer = text.per_layer_config[text.layer_types.index(name)]
            states[name] = (noise(rows, layer.num_key_value_heads, tokens, layer.head_dim),) * 2
        embeddings, positions = noise(rows, tokens, 64), torch.arange(tokens, device=built.device)[None]
        output = built(
            inputs_embeds=embeddings,
            position_ids=positions,
            attention_mask=inputs.get("attention_mask"),
            shared_kv_states=states,
        )
        return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), inputs["labels"].flatten())
    return built(**inputs).loss
