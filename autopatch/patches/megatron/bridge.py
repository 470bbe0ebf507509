"""Corrects the Megatron model that mbridge builds from a Hugging Face config, or refuses the config.

mbridge copies the weights faithfully, but it ignores some settings, and the model then computes something else.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from functools import wraps
from typing import Any

from autopatch.base.types import Function
from autopatch.patches import context

RULE = "megatron-mbridge.config"
# The model types whose logits are compared with transformers'. The rules leave all others to mbridge.
TESTED = ("llama", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe")
# GPTModel has no arguments for these parts of Llama 3's scaling.
_LLAMA3_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


def read_config(original: Function) -> Function:
    """Wraps ``Bridge.__init__``."""

    @wraps(original)
    def __init__(self: Any, hf_config: Any, *args: Any, **kwargs: Any) -> None:
        kind, is_new = hf_config.model_type, hasattr(hf_config.get_text_config(), "rope_parameters")
        if kind not in TESTED:
            if is_new:
                raise context.refusal(RULE, f"mbridge reads a {kind} model's config only under transformers 4.")
            context.warn(f"mbridge's {kind} model is untested. Compare its logits with transformers' before training.")
            original(self, hf_config, *args, **kwargs)
            return
        if ignored := list(_ignored_settings(hf_config)):
            raise context.refusal(RULE, f"mbridge would ignore these settings of the model: {', '.join(ignored)}.")
        hf_config = copy.deepcopy(hf_config)
        if is_new:
            hf_config.rope_theta = hf_config.rope_parameters["rope_theta"]
        if getattr(hf_config, "head_dim", 0) is None:  # as Mixtral's is, and mbridge would multiply it
            hf_config.head_dim = hf_config.hidden_size // hf_config.num_attention_heads
        original(self, hf_config, *args, **kwargs)
        # The last pipeline stage has its own copy of a tied weight, which the files hold only as the embedding.
        name = "model.embed_tokens.weight" if hf_config.tie_word_embeddings else "lm_head.weight"
        self._DIRECT_MAPPING = {**self._DIRECT_MAPPING, "output_layer.weight": name}

    return __init__


def _rope(hf_config: Any) -> tuple[str, dict[str, Any]]:
    """Returns the kind of rotary scaling and its parameters."""
    parameters = getattr(hf_config, "rope_scaling", None) or {}
    return parameters.get("rope_type", parameters.get("type", "default")), parameters


def _ignored_settings(hf_config: Any) -> Iterator[str]:
    """Names each setting that changes what transformers computes, and that the Megatron model would not have."""
    expected = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
    expected |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "router_jitter_noise": 0}
    for name, value in expected.items():
        if getattr(hf_config, name, None) not in (value, None):
            yield f"{name}={getattr(hf_config, name)!r}"
    if hf_config.model_type == "mixtral" and 0 < (hf_config.sliding_window or 0) < hf_config.max_position_embeddings:
        yield f"sliding_window={hf_config.sliding_window}"
    kind, parameters = _rope(hf_config)
    if kind not in ("default", "linear") and not (kind == "llama3" and _LLAMA3_ROPE.items() <= parameters.items()):
        yield f"rope_scaling={parameters}"


def route_as_transformers(original: Function) -> Function:
    """Wraps ``LLMBridge._build_base_config``, whose keywords are fields of ``TransformerConfig``."""

    @wraps(original)
    def _build_base_config(self: Any, *args: Any, **fields: Any) -> Any:
        if self.hf_config.model_type in TESTED and fields.get("num_moe_experts"):
            # A softmax over the chosen experts equals a softmax over all that is normalised after the choice.
            fields["moe_router_pre_softmax"] = not getattr(self.hf_config, "norm_topk_prob", True)
        if self.hf_config.model_type == "qwen2_moe":
            if not hasattr(self.TransformerConfigClass, "moe_shared_expert_gate"):
                raise context.refusal("megatron-mbridge.routers", "this megatron-core cannot gate a shared expert.")
            fields["moe_shared_expert_gate"] = True
        return original(self, *args, **fields)

    return _build_base_config


def scale_rope(original: Function) -> Function:
    """Wraps ``_get_gptmodel_args``, which returns keywords for ``GPTModel``."""

    @wraps(original)
    def _get_gptmodel_args(self: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = original(self)
        kind, parameters = _rope(self.hf_config) if self.hf_config.model_type in TESTED else ("default", {})
        if kind == "linear":
            arguments["seq_len_interpolation_factor"] = parameters["factor"]
        elif kind == "llama3":
            arguments.pop("seq_len_interpolation_factor", None)
            arguments |= {"rope_scaling": True, "rope_scaling_factor": parameters["factor"]}
        return arguments

    return _get_gptmodel_args
