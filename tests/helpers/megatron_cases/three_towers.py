"""Trains a model with vision, audio and language towers on CUDA, and writes each step's loss and gradient norm.

Weights and batches depend on no parallel layout.
"""

import json
import os
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock

STEPS, BATCH, WIDTH, WORDS = 10, 4, 24, 32
PATCHES, FRAMES, TEXT = 10, 13, 12  # no length divides by 4, nor does their sum


class AudioEncoder(MegatronModule):
    def __init__(self, config, spec):
        super().__init__(config)
        self.convolution = torch.nn.Conv1d(5, WIDTH, 3, padding=1)
        self.encoder = TransformerBlock(config, spec)

    def forward(self, features, lengths):
        padding = torch.arange(features.size(2), device="cuda") >= lengths[:, None]
        states = F.gelu(self.convolution(features)).permute(2, 0, 1).contiguous()
        return self.encoder(states, padding[:, None, None])


class Omni(MegatronModule):
    """All towers share one config, and the two encoders one spec."""

    def __init__(self, config, order):
        super().__init__(config)
        self.model_type, spec = None, get_vit_layer_with_transformer_engine_spec()
        builders = {
            "vision_model": lambda: CLIPViTModel(config, spec, patch_dim=2, img_h=6, img_w=6),
            "audio_tower": lambda: AudioEncoder(config, spec),
            "language_model": lambda: GPTModel(
                config, get_gpt_layer_local_spec(), WORDS, 64, position_embedding_type="rope"
            ),
        }
        for name in list(builders)[::order]:
            setattr(self, name, builders[name]())

    def set_input_tensor(self, _input):
        pass

    def forward(self, images, features, lengths, text):
        words = self.language_model.embedding(text[:, :-1], None)
        states = torch.cat([self.vision_model(images).transpose(0, 1), self.audio_tower(features, lengths), words])
        labels = F.pad(text[:, 1:], (PATCHES + FRAMES, 0))
        return self.language_model(None, None, None, decoder_input=states, labels=labels)[:, -TEXT:]


@torch.no_grad()
def fill(model):
    ranks, rank = parallel_state.get_tensor_model_parallel_world_size(), parallel_state.get_tensor_model_parallel_rank()
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and "convolution" not in name:
            continue
        shape, is_split = list(parameter.shape), getattr(parameter, "tensor_model_parallel", False)
        if is_split:
            shape[parameter.partition_dim] *= ranks
        whole = 0.2 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        parameter.copy_(whole.chunk(ranks, parameter.partition_dim)[rank] if is_split else whole)


def batch(step):
    draw = {"generator": torch.Generator().manual_seed(step)}
    parts = (
        torch.randn(BATCH, 3, 6, 6, **draw),
        torch.randn(BATCH, 5, FRAMES, **draw),
        torch.randint(3, FRAMES + 1, (BATCH,), **draw),
        (torch.randint(WORDS, (BATCH, 1), **draw) + torch.arange(TEXT + 1)) % WORDS,
    )
    ranks, rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
    return [part.chunk(ranks)[rank].cuda() for part in parts]


def build(order=1):
    config = TransformerConfig(
        num_layers=2, hidden_size=WIDTH, num_attention_heads=6, hidden_dropout=0.0, attention_dropout=0.0,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        finalize_model_grads_func=finalize_model_grads,
    )  # fmt: skip
    model = Omni(config, order).cuda()
    fill(model)
    return model


def forward_step(batches, model):
    return model(*next(batches)), lambda losses: (losses.mean(), losses.mean().detach())


def train(model):
    model = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3, adam_eps=1e-5), [model])
    steps = []
    for step in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        [loss] = get_forward_backward_func()(
            forward_step_func=forward_step, data_iterator=iter([batch(step)]), model=model, num_microbatches=1,
            seq_length=PATCHES + FRAMES + TEXT, micro_batch_size=BATCH,
        )  # fmt: skip
        norm = optimizer.step()[1]
        dist.all_reduce(loss, group=parallel_state.get_data_parallel_group())
        steps.append([loss.item() / parallel_state.get_data_parallel_world_size(), float(norm)])
    return steps


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    results = train(build())
    if dist.get_rank() == 0:
        Path("towers.json").write_text(json.dumps(results))
    dist.destroy_process_group()
