"""One Megatron step on CUDA, beside the same model written out in float64."""

import json

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig

WIDTH, HEADS, LENGTH = 16, 2, 8


def formula(weights, tokens, labels):
    def layer(name):
        return weights[f"decoder.{name}.weight"], weights[f"decoder.{name}.bias"]

    table = weights["embedding.word_embeddings.weight"]
    x = table[tokens] + weights["embedding.position_embeddings.weight"]
    h = F.layer_norm(x, [WIDTH], *layer("layers.0.input_layernorm"))
    mixed = F.linear(h, *layer("layers.0.self_attention.linear_qkv")).unflatten(-1, (HEADS, 3, -1))
    h = F.scaled_dot_product_attention(*mixed.transpose(1, 2).unbind(3), is_causal=True)
    x = x + F.linear(h.transpose(1, 2).flatten(2), *layer("layers.0.self_attention.linear_proj"))
    h = F.layer_norm(x, [WIDTH], *layer("layers.0.pre_mlp_layernorm"))
    x = x + F.linear(F.gelu(F.linear(h, *layer("layers.0.mlp.linear_fc1"))), *layer("layers.0.mlp.linear_fc2"))
    logits = F.layer_norm(x, [WIDTH], *layer("final_layernorm")) @ weights["output_layer.weight"].T
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


torch.cuda.set_device(0)
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel()
tensor_parallel.model_parallel_cuda_manual_seed(3)

first = torch.rand(4, device="cuda")
with tensor_parallel.get_cuda_rng_tracker().fork():
    forked = torch.rand(4, device="cuda")
second = torch.rand(4, device="cuda")
streams_are_apart = torch.equal(torch.cat([first, second]), torch.rand(8, generator=torch.Generator().manual_seed(3)))
streams_are_apart &= not torch.equal(forked, first) and not torch.equal(forked, second)

config = TransformerConfig(
    num_layers=1, hidden_size=WIDTH, num_attention_heads=HEADS, hidden_dropout=0.0, attention_dropout=0.0,
    init_method_std=0.3,
)  # fmt: skip
gpt = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=32, max_sequence_length=LENGTH).cuda()
tokens, labels = torch.randint(32, (2, 3, LENGTH), device="cuda")

weights = {name: weight.detach().double().requires_grad_() for name, weight in gpt.named_parameters()}
expected = formula(weights, tokens, labels)
expected_norm = torch.nn.utils.get_total_norm(torch.autograd.grad(expected, list(weights.values())))

model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2, clip_grad=0.5), [model])
loss = model(tokens, torch.arange(LENGTH, device="cuda").expand(3, -1), None, labels=labels).mean()
loss.backward()
model.finish_grad_sync()
_, norm, _ = optimizer.step()
print(json.dumps([[loss.item(), float(norm)], [expected.item(), expected_norm.item()], streams_are_apart]))
torch.distributed.destroy_process_group()
