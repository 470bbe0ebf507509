"""Builds into a GPTModel what MindSpeed's flags ask for, and Megatron has no flag for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopatch.base import versions
from autopatch.base.types import Function
from autopatch.patches.megatron.context_parallel import shard
from autopatch.patches.megatron.mindspeed import parsing
from autopatch.patches.megatron.mindspeed.parsing import features

_RELEASES = {"megatron-core": "==0.16.*"}  # the layers here extend that release's private methods


def only_gpt(original: Function) -> Function:
    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if parsing.change_the_model():
            from megatron.core.models.gpt import GPTModel

            if versions.unmet(_RELEASES):
                raise parsing.refusal("a release of megatron-core other than 0.16")
            if not isinstance(self, GPTModel):
                raise parsing.refusal(type(self).__name__)
        original(self, *args, **kwargs)

    return __init__


def with_features(original: Function) -> Function:
    signature = inspect.signature(original)

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if not parsing.change_the_model():
            return original(self, *args, **kwargs)  # type: ignore[no-any-return]
        from autopatch.patches.megatron.mindspeed import layers, sparse

        call = signature.bind(self, *args, **kwargs)
        _configure(call.arguments["config"])
        for name in call.arguments.keys() & {"transformer_layer_spec", "mtp_block_spec"}:
            call.arguments[name] = layers.edited(call.arguments[name])
        original(*call.args, **call.kwargs)
        _finish(self)
        if "sparse_attention" in features:
            sparse.prepare(self)
        return None

    return __init__


def _configure(config: Any) -> None:
    if approximation := features.get("gated_gelu"):
        config.activation_func = partial(F.gelu, approximate=approximation)
        config.bias_activation_fusion = False
    if "softmax_with_bias" in features:
        config.moe_router_enable_expert_bias = True
    if "index_sharing" in features:
        config.hetereogenous_dist_checkpoint = True  # only some layers have an indexer
    if "variable_seq_lengths" in features:
        config.variable_seq_lengths = True


def _finish(model: Any) -> None:
    config = model.config
    if (divisors := features.get("rotary_divisors")) and hasattr(model, "rotary_pos_emb"):
        rotary = model.rotary_pos_emb
        rotary.inv_freq = rotary.inv_freq / rotary.inv_freq.new_tensor(divisors)
    if "given_positions" in features and hasattr(model, "rotary_pos_emb"):
        _rotate_by_given_positions(model)
    if hasattr(model, "embedding"):
        if word_scale := features.get("word_embedding_scale"):
            _on_output(model.embedding.word_embeddings, lambda words: words * word_scale)
        if "hidden_size_embedding_scale" in features:
            # Gemma rounds the factor to the model's dtype.
            factor = torch.tensor(config.hidden_size**0.5, dtype=config.params_dtype, device="cpu").item()
            _on_output(model.embedding, lambda embeddings: embeddings * factor)
    if hasattr(model, "output_layer"):
        if logit_scale := features.get("logit_scale"):
            _on_output(model.output_layer, lambda logits: logits * logit_scale)
        if cap := features.get("logit_cap"):
            _on_output(model.output_layer, lambda logits: torch.tanh(logits / cap) * cap)
    for name, module in model.named_modules():
        # These projections have no bias, so their output can be scaled in place of their input.
        if name.endswith(".linear_q_up_proj") and "scale_latent_queries" in features:
            _on_output(module, partial(torch.mul, other=(config.hidden_size / config.q_lora_rank) ** 0.5))
        if name.endswith(".linear_kv_up_proj") and "scale_latent_keys" in features:
            _on_output(module, partial(torch.mul, other=(config.hidden_size / config.kv_lora_rank) ** 0.5))
    if "norm_weights_start_at_one" in features:
        for name, parameter in model.named_parameters():
            # MindSpeed-LLM's gated delta net has a plain norm, which Megatron's 1 + 0 equals.
            if name.endswith(("norm.weight", "layer_norm_weight")) and not name.endswith(".out_norm.weight"):
                nn.init.ones_(parameter)
    if "predict_before_final_norm" in features and hasattr(model, "mtp"):
        _predict_before_final_norm(model)


def _on_output(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Changes a module's output. Megatron's linear layers also return their bias, which is left as it is."""

    def hook(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)


def _rotate_by_given_positions(model: Any) -> None:
    """Makes the rotary angles follow ``position_ids``. Megatron's follow each token's place in the sequence."""
    held: list[Tensor] = []

    def hold(_embedding: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        held[:] = [kwargs["position_ids"]]

    def look_up(rotary: Any, inputs: tuple[int, ...], _angles: Tensor) -> Tensor:
        return rotary.get_emb(inputs[0]).squeeze(1)[held.pop().T]  # type: ignore[no-any-return]

    model.embedding.register_forward_pre_hook(hold, with_kwargs=True)
    model.rotary_pos_emb.register_forward_hook(look_up)


def _predict_before_final_norm(model: Any) -> None:
    if not model.post_process or model.decoder.final_layernorm is None:
        raise parsing.refusal("a pipeline layout that separates multi-token prediction from the last layer")
    held: list[tuple[Tensor, shard.Shard | None]] = []

    def hold(_norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        held[:] = [(inputs[0], shard.current())]

    def hand_over(_layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        states, local = held.pop()
        if local is not None and shard.current() is None:  # --cp has split the decoder, and not the prediction
            states = local.split.gather(states, 0)
        return args, {**kwargs, "hidden_states": states}

    model.decoder.final_layernorm.register_forward_pre_hook(hold)
    model.mtp.layers[0].register_forward_pre_hook(hand_over, with_kwargs=True)
