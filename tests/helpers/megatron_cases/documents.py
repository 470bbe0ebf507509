"""Training runs on samples that hold several documents, with GPT, the gated delta net or Mamba."""

import inspect
import sys
import types
from contextlib import contextmanager

import torch
from megatron.core import parallel_state
from megatron.core.datasets import gpt_dataset
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.mamba import MambaModel
from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch.utils.data import default_collate

from megatron_cases import models, train
from megatron_cases.layout_table import SWIGLU

DELTA_NET = {
    **SWIGLU, "num_layers": 2, "experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 2,
    "linear_key_head_dim": 8, "linear_value_head_dim": 6, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "linear_conv_kernel_dim": 4, "layernorm_epsilon": 1e-2,
}  # fmt: skip
MAMBA = {**SWIGLU, "num_layers": 2, "mamba_state_dim": 6, "mamba_head_dim": 8, "mamba_num_groups": 2}


def make_model(description, groups=None):
    """A recurrent layer, and then one of attention."""
    config = models.make_config(**description)
    options = {"position_embedding_type": "rope", "pg_collection": groups}
    if "mamba_state_dim" in description:
        return MambaModel(
            config, mamba_stack_spec, models.VOCABULARY, 512, hybrid_override_pattern="M*", **options
        ).cuda()
    spec = variants.get_transformer_block_with_experimental_attention_variant_spec(config)
    return GPTModel(config, spec, models.VOCABULARY, 512, **options).cuda()


def with_ends(tokens):
    """Makes a quarter of the tokens the one that ends a document, 0."""
    return tokens * (tokens % 4 != 0)


def mask_of(tokens, is_stock=False):
    """The batch's mask as a data loader gives it: from the patched dataset, or the square of the stock one."""
    make = gpt_dataset._get_ltor_masks_and_position_ids
    make = inspect.unwrap(make) if is_stock else make
    return default_collate([make(row, 0, False, True, False, True)[0] for row in tokens.cpu()]).cuda()


@contextmanager
def program_arguments(**arguments):
    """megatron.training is not in the wheel; this is the one name of it that is read."""
    holder = sys.modules["megatron.training.global_vars"] = types.ModuleType("global_vars")
    defaults = {"pipeline_model_parallel_size": 1, "virtual_pipeline_model_parallel_size": None}
    holder._GLOBAL_ARGS = types.SimpleNamespace(**{"reset_attention_mask": True, **defaults, **arguments})
    try:
        yield
    finally:
        del sys.modules["megatron.training.global_vars"]


class Run(train.Run):
    """Loads data only on the first and the last pipeline stage, as Megatron's programs do."""

    def __init__(self, description, is_stock=False):
        is_recurrent = "mamba_state_dim" in description or "linear_attention_freq" in description
        # The base class builds a plain GPT, which a recurrent model then replaces.
        super().__init__(
            {name: value for name, value in description.items() if name != "experimental_attention_variant"}
        )
        if is_recurrent:
            self.parts = [make_model(description)]
            self.config = self.parts[0].config
        self.is_stock, self.masks = is_stock, []

    def step(self, number):
        rows = with_ends(models.tokens(train.BATCH, train.LENGTH + 1, number))
        rows = rows.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
        batches = [
            {"input_ids": part[:, :-1], "labels": part[:, 1:], "attention_mask": mask_of(part[:, :-1], self.is_stock)}
            for part in rows.split(train.MICRO_BATCH)
        ]
        self.masks += [batch["attention_mask"] for batch in batches]
        for part in self.wrapped:
            part.zero_grad_buffer()
        self.optimizer.zero_grad()
        sizes = {name: value for name, value in self.description.items() if "pipeline" in name}
        with program_arguments(**sizes):
            losses = get_forward_backward_func()(
                forward_step_func=self.forward, model=self.wrapped, seq_length=train.LENGTH,
                data_iterator=[iter(batches) if part.pre_process or part.post_process else None for part in self.parts],
                num_microbatches=len(batches), micro_batch_size=train.MICRO_BATCH,
            )  # fmt: skip
        norm = self.optimizer.step()[1]
        totals = torch.tensor([sum(losses), len(losses)], dtype=torch.float32, device="cuda")
        torch.distributed.all_reduce(totals)
        return [(totals[0] / totals[1]).item(), float(norm)]

    def forward(self, batches, model):
        batch = models.own_tokens(dict(next(batches))) if batches else {"input_ids": None, "attention_mask": None}
        ranks = self.config.context_parallel_size  # the schedule multiplies by it
        return model(**batch, position_ids=None), lambda losses: (losses.mean() / ranks, losses.mean().item())


def unsplit(name, description, **options):
    """Saves a model's weights under a name, and returns its steps with only data parallelism."""
    run = Run(description, **options)
    models.shake(run.parts[0])
    train.save(run.weights(), f"weights/{name}")
    return run.prepare().steps()
