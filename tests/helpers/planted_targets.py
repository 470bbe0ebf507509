"""Where each fault of planted.py goes."""

LLAMA = "transformers.models.llama.modeling_llama"
SDPA = 'transformers.modeling_utils:AttentionInterface._global_mapping["sdpa"]'
LOSS = "transformers.loss.loss_utils:fixed_cross_entropy"
RULES = {
    "no_causality": SDPA,
    "wrong_scale": SDPA,
    "no_padding": SDPA,
    "heads_in_another_order": SDPA,
    "no_gradient_for_keys": SDPA,
    "wrong_epsilon": f"{LLAMA}:LlamaRMSNorm.forward",
    "norm_in_bfloat16": f"{LLAMA}:LlamaRMSNorm.forward",
    "no_gradient_for_the_weight": f"{LLAMA}:LlamaRMSNorm.forward",
    "rotates_backwards": f"{LLAMA}:apply_rotary_pos_emb",
    "last_token_not_rotated": f"{LLAMA}:apply_rotary_pos_emb",
    "gate_and_up_swapped": f"{LLAMA}:LlamaMLP.forward",
    "wrong_derivative": f"{LLAMA}:LlamaMLP.forward",
    "mean_over_padding_too": LOSS,
    "twice_the_gradient": LOSS,
}
