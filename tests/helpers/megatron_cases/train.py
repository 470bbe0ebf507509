"""Trains every layout of layout_table.py for this number of ranks. One rank makes the reference and its weights."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module

from megatron_cases import models
from megatron_cases.layout_table import LAYOUTS, MODELS, RESUMES, SPLIT_LAYOUTS

STEPS, BATCH, MICRO_BATCH, LENGTH = 3, 8, 2, 16


class Run:
    def __init__(self, description):
        models.start(**description)
        self.description, self.config = description, models.make_config(**description)
        chunks = self.config.virtual_pipeline_model_parallel_size
        self.parts = [models.make_model(self.config, n, **description) for n in (range(chunks) if chunks else [None])]
        self.metadata = {
            "distrib_optim_sharding_type": description.get("sharding", "dp_reshardable"),
            "non_homogeneous_layers": description.get("numbered", False),
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        self.metadata = {name: value for name, value in self.metadata.items() if value is not None}

    def weights(self):
        state = {}
        for n, part in enumerate(self.parts):
            if models.RELEASE < 13 and len(self.parts) > 1:
                parallel_state.set_virtual_pipeline_model_parallel_rank(n)
            state[f"part{n}"] = part.sharded_state_dict(metadata=self.metadata)
        return state

    def take(self, state):
        for n, part in enumerate(self.parts):
            part.load_state_dict(state[f"part{n}"])

    def load_reference(self, name):
        wanted = self.weights()
        if self.description.get("spec") == "te":  # Megatron's two specs differ in these names
            renamed = {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"} if self.config.num_moe_experts else {}
            if self.config.multi_latent_attention:
                renamed["mlp.linear_fc1.layer_norm_"] = "pre_mlp_layernorm."
                for kind in ("q", "kv"):
                    renamed[f"self_attention.linear_{kind}_up_proj.layer_norm_"] = f"self_attention.{kind}_layernorm."
            apply_prefix_mapping(
                wanted, {f"decoder.layers.{old}": f"decoder.layers.{new}" for old, new in renamed.items()}
            )
        if self.description.get("numbered"):
            return self  # the reference stacks its layers
        self.take(dist_checkpointing.load(wanted, f"weights/{name}"))
        return self

    def prepare(self, **changes):
        config, sharded = self.config, self.description.get("distributed_optimizer", False)
        overlap = self.description.get("overlap", False)
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=sharded, overlap_grad_reduce=overlap,
            overlap_param_gather=overlap and sharded,
        )  # fmt: skip
        halves = [Float16Module(config, part) if config.bf16 else part for part in self.parts]
        self.wrapped = [DistributedDataParallel(config, ddp, part) for part in halves]
        # A larger epsilon keeps Adam from blowing up the rounding of gradients that are zero in theory.
        settings = OptimizerConfig(
            **{"lr": 3e-3, "adam_eps": 1e-5, **changes},
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=sharded,
        )
        self.optimizer = get_megatron_optimizer(settings, self.wrapped)
        config.finalize_model_grads_func = finalize_model_grads
        config.no_sync_func = self.wrapped[0].no_sync if overlap else None
        return self

    def step(self, number):
        rows = models.tokens(BATCH, LENGTH + 1, number)
        rows = rows.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
        batches = rows.split(MICRO_BATCH)
        for part in self.wrapped:
            part.zero_grad_buffer()
        self.optimizer.zero_grad()
        iterators = [enumerate(batches) for _ in self.wrapped]
        losses = get_forward_backward_func()(
            forward_step_func=self.forward, data_iterator=iterators, model=self.wrapped, seq_length=LENGTH,
            num_microbatches=len(batches), micro_batch_size=MICRO_BATCH,
        )  # fmt: skip
        norm = self.optimizer.step()[1]
        totals = torch.tensor([sum(losses), len(losses)], dtype=torch.float64, device="cuda")
        dist.all_reduce(totals)
        return [(totals[0] / totals[1]).item(), float(norm)]

    def forward(self, batches, model):
        index, rows = next(batches)
        if self.description.get("ragged"):  # tokens after the last that counts change no loss
            rows = torch.nn.functional.pad(rows, (0, index))
        batch = {"input_ids": rows[:, :-1], "position_ids": models.positions(rows[:, :-1]), "labels": rows[:, 1:]}
        losses = model(**models.own_tokens(batch), attention_mask=None)
        ranks = self.config.context_parallel_size  # the schedule multiplies by it
        return losses, lambda losses: (losses[:, :LENGTH].mean() / ranks, losses[:, :LENGTH].mean().item())

    def everything(self, loading):
        state = self.weights()
        together = {f"{part}.{name}": shard for part, shards in state.items() for name, shard in shards.items()}
        options = {} if models.RELEASE < 13 else {"metadata": self.metadata}
        state["optimizer"] = self.optimizer.sharded_state_dict(together, is_loading=loading, **options)
        streams = (torch.cuda.get_rng_state(), tensor_parallel.get_cuda_rng_tracker().get_states())
        state["random"] = ShardedObject("random", streams, (dist.get_world_size(),), (dist.get_rank(),))
        return state

    def resume(self, folder):
        state = dist_checkpointing.load(self.everything(loading=True), folder)
        self.take(state)
        self.optimizer.load_state_dict(state["optimizer"])
        torch.cuda.set_rng_state(state["random"][0])
        tensor_parallel.get_cuda_rng_tracker().set_states(state["random"][1])
        return self

    def steps(self, first=0, last=STEPS):
        return [self.step(number) for number in range(first, last)]


def save(state, folder):
    os.makedirs(folder, exist_ok=True)
    dist_checkpointing.save(state, folder)


def reference(name):
    run = Run(MODELS[name])
    models.shake(run.parts[0])
    save(run.weights(), f"weights/{name}")
    return run.prepare().steps()


def layout(name):
    _, model, choices = {**LAYOUTS, **SPLIT_LAYOUTS}[name]
    return Run({**MODELS[model], **choices}).load_reference(model).prepare().steps()


def resumed(name):
    model, saving, loading = RESUMES[name]
    run = Run({**MODELS[model], **saving}).load_reference(model).prepare()
    run.steps(0, 2)
    save(run.everything(loading=False), f"resume/{name}")
    went_on = run.steps(2, 5)
    return went_on, Run({**MODELS[model], **(loading or saving)}).prepare().resume(f"resume/{name}").steps(2, 5)


if __name__ == "__main__":
    task, ranks, results = sys.argv[1], int(os.environ["WORLD_SIZE"]), {}
    fitting = [name for name in LAYOUTS if LAYOUTS[name][0] == ranks]
    names = {"reference": MODELS, "resumed": RESUMES, "layout": fitting}
    wanted = sys.argv[2:] or list(names[task])
    if task == "layout":  # new groups are slow to make
        wanted.sort(key=lambda name: models.parallel_sizes({**LAYOUTS, **SPLIT_LAYOUTS}[name][2]))
    for name in wanted:
        print("running", name, file=sys.stderr, flush=True)
        results[name] = globals()[task](name)
        if dist.get_rank() == 0:
            Path(f"{task}{ranks}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
