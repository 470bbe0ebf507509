"""Builds a GPT model from a command line, as pretrain_gpt.py does.

The wheel of megatron-core has no ``megatron.training``, so a small parser here has the same flags. If MEGATRON_LM names
a checkout, its own parser and model builder are used.
"""

import argparse
import os
import sys
from dataclasses import fields

import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from autopatch.patches.megatron.mindspeed import parsing

CHECKOUT = os.environ.get("MEGATRON_LM")
VOCABULARY = 32
_TYPES = {
    int: """num-layers hidden-size ffn-hidden-size num-attention-heads num-query-groups kv-channels seq-length
        max-position-embeddings micro-batch-size rotary-base num-experts moe-router-topk moe-ffn-hidden-size
        moe-shared-expert-intermediate-size moe-router-num-groups moe-router-group-topk q-lora-rank kv-lora-rank
        qk-head-dim qk-pos-emb-head-dim v-head-dim mtp-num-layers window-attn-skip-freq tensor-model-parallel-size
        expert-model-parallel-size expert-tensor-parallel-size context-parallel-size linear-attention-freq
        linear-conv-kernel-dim linear-key-head-dim linear-value-head-dim linear-num-key-heads linear-num-value-heads
        recompute-num-layers train-iters eval-interval dsa-indexer-n-heads dsa-indexer-head-dim dsa-indexer-topk""",
    float: """rotary-percent rope-scaling-factor rotary-scaling-factor mscale mscale-all-dim moe-aux-loss-coeff
        moe-router-topk-scaling-factor moe-expert-capacity-factor hidden-dropout attention-dropout init-method-std
        dsa-indexer-loss-coeff""",
    str: """normalization position-embedding-type transformer-impl rope-type moe-router-load-balancing-type
        moe-router-score-function moe-router-dtype moe-token-dispatcher-type experimental-attention-variant
        recompute-granularity recompute-method tokenizer-type tokenizer-model""",
    lambda text: eval(text): "moe-layer-freq window-size",
    bool: """swiglu disable-bias-linear group-query-attention qk-layernorm multi-latent-attention rotary-interleaved
        moe-router-pre-softmax moe-router-enable-expert-bias moe-shared-expert-gate moe-pad-expert-input-to-capacity
        attention-output-gate sequence-parallel untie-embeddings-and-output-weights reset-attention-mask
        reset-position-ids no-create-attention-mask-in-dataloader tokenizer-hf-use-fast allow-ambiguous-pad-tokens
        no-bias-swiglu-fusion""",
}


def _parse_args(extra_args_provider=None, ignore_unknown_args=False):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for kind, names in _TYPES.items():
        for name in names.split():
            parser.add_argument(f"--{name}", **({"action": "store_true"} if kind is bool else {"type": kind}))
    parser.add_argument("--spec", nargs="*")
    parser.add_argument("--cp-comm-type", nargs="+", default=["p2p"])
    parser.add_argument("--hierarchical-context-parallel-sizes", nargs="+", type=int)
    parser.set_defaults(context_parallel_size=1, rotary_percent=1.0, rotary_base=10000)
    parser = extra_args_provider(parser) if extra_args_provider else parser
    return parser.parse_known_args()[0] if ignore_unknown_args else parser.parse_args()


def parse(command_line, extra_args_provider=None):
    sys.argv[1:] = command_line.split()
    if not CHECKOUT:
        return parsing.with_flags(_parse_args)(extra_args_provider)
    if CHECKOUT not in sys.path:
        sys.path.append(CHECKOUT)
    from megatron.training import arguments

    return arguments.parse_args(extra_args_provider)


def build(command_line):
    args = parse(command_line)
    assert args.spec is None
    return (_build_upstream if CHECKOUT else _build)(args).cuda()


def _build_upstream(args):
    from gpt_builders import gpt_builder
    from megatron.training import arguments, global_vars

    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    global_vars.set_args(arguments.validate_args(args))
    args.padded_vocab_size = VOCABULARY
    return gpt_builder(args, True, True)


def _build(args):
    kind = MLATransformerConfig if args.multi_latent_attention else TransformerConfig
    given = {field.name: value for field in fields(kind) if (value := getattr(args, field.name, None)) is not None}
    given |= {"activation_func": F.silu, "gated_linear_unit": True} if args.swiglu else {}
    given["cp_comm_type"] = args.cp_comm_type[0]
    config = kind(**given, num_moe_experts=args.num_experts, add_bias_linear=not args.disable_bias_linear)
    uses_te = args.transformer_impl == "transformer_engine"
    if config.experimental_attention_variant:
        spec = variants.get_transformer_block_with_experimental_attention_variant_spec(config)
    else:
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, uses_te, config.normalization)
    return GPTModel(
        config, spec, VOCABULARY, args.max_position_embeddings, position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent, rotary_base=args.rotary_base,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        mtp_block_spec=config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, uses_te),
    )  # fmt: skip
