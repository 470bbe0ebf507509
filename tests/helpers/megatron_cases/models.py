"""Small GPT models, built as a script for CUDA would build them."""

import logging
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.utils import get_batch_on_this_cp_rank

from megatron_cases.layout_table import RELEASE

VOCABULARY = 32
# Keys of a description that are not fields of the config.
CHOICES = (
    "spec", "block_spec", "positions", "tied", "activation", "distributed_optimizer", "overlap", "ragged", "sharding",
    "numbered",
)  # fmt: skip


logging.getLogger(GPTModel.__module__).disabled = True  # newer releases call it deprecated, each time
_started = {}


def parallel_sizes(description):
    return sorted((name, value) for name, value in description.items() if name.endswith("_parallel_size"))


def start(**description):
    if not dist.is_initialized():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
    if _started.get("sizes") != (sizes := parallel_sizes(description)):
        parallel_state.destroy_model_parallel()
        parallel_state._POSITION_EMBEDDING_GLOBAL_RANKS = None  # 0.12 forgets these
        for group in set(dist.distributed_c10d._world.pg_map) - {dist.group.WORLD}:
            dist.destroy_process_group(group)  # each has threads that poll
        parallel_state.initialize_model_parallel(**dict(sizes))
        _started["sizes"] = sizes
    seed(1)


def seed(number):
    torch.manual_seed(number)
    tensor_parallel.model_parallel_cuda_manual_seed(number)


def make_config(**description):
    dtype = torch.bfloat16 if description.get("bf16") else torch.float32
    fields = {
        "num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4, "hidden_dropout": 0.0,
        "moe_grouped_gemm": False,
        "attention_dropout": 0.0, "params_dtype": dtype, "pipeline_dtype": dtype, "init_method_std": 0.2,
        "activation_func": getattr(F, description.get("activation", "gelu")),
        **{name: value for name, value in description.items() if name not in CHOICES},
    }  # fmt: skip
    return (MLATransformerConfig if fields.get("multi_latent_attention") else TransformerConfig)(**fields)


def make_model(config=None, chunk=None, groups=None, **description):
    config = config or make_config(**description)
    uses_te = description.get("spec") == "te"
    parts = {
        "num_experts": config.num_moe_experts, "moe_grouped_gemm": config.moe_grouped_gemm,
        "qk_layernorm": config.qk_layernorm, "multi_latent_attention": config.multi_latent_attention,
    }  # fmt: skip
    stage, own_groups = ({}, {}) if RELEASE < 13 else ({"vp_stage": chunk}, {"pg_collection": groups})
    if RELEASE < 13:
        parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
    if description.get("block_spec"):
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, uses_te, config.normalization, **stage)
    elif uses_te:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**parts)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization=config.normalization, **parts)
    place = {"ignore_virtual": chunk is None, **stage}
    return GPTModel(
        config, spec, VOCABULARY, 512, position_embedding_type=description.get("positions", "rope"),
        pre_process=parallel_state.is_pipeline_first_stage(**place),
        post_process=parallel_state.is_pipeline_last_stage(**place),
        share_embeddings_and_output_weights=description.get("tied", False), **stage, **own_groups,
        mtp_block_spec=config.mtp_num_layers and gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, uses_te),
    ).cuda()  # fmt: skip


@torch.no_grad()
def shake(model):
    """Norms start at 1 and biases at 0, where a mix-up between them would not show."""
    generator = torch.Generator().manual_seed(5)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model


def tokens(batch, length, number=0):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(number)).cuda()


def positions(like, first=0):
    return torch.arange(first, first + like.size(1), device="cuda").expand_as(like)


def own_tokens(batch):
    """This rank's, as Megatron cuts them."""
    newer = {"dynamic_cp": False, "cp_group": parallel_state.get_context_parallel_group()} if RELEASE > 20 else {}
    return get_batch_on_this_cp_rank(batch, **newer)
