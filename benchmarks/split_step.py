"""One rank of context_parallel.py: builds a model as a CUDA script does, and measures a training step."""

import ctypes
import json
import os
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

WARM_UP_TOKENS = 64


def transformers_step(source, config, layers, _tokens):
    """Returns the parameters, the vocabulary size, and a function that trains on token ids and returns the loss."""
    from transformers import AutoConfig, AutoModelForCausalLM

    changes = {"num_hidden_layers": layers} if layers else {}
    if config is None:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **changes)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(source, **config | changes))
    wrapped = torch.nn.parallel.DistributedDataParallel(model.cuda().train())

    def step(ids):
        wrapped.zero_grad(set_to_none=False)
        loss = wrapped(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.item()

    return list(model.parameters()), model.config.vocab_size, step


def megatron_step(_source, shape, layers, tokens):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=layers or shape["num_hidden_layers"], hidden_size=shape["hidden_size"],
        num_attention_heads=shape["num_attention_heads"], hidden_dropout=0.0, attention_dropout=0.0,
    )  # fmt: skip
    spec = get_gpt_layer_local_spec()
    model = GPTModel(config, spec, shape["vocab_size"], tokens, share_embeddings_and_output_weights=True).cuda()
    wrapped = DistributedDataParallel(config, DistributedDataParallelConfig(), model)

    def step(ids):
        wrapped.zero_grad_buffer()
        loss = wrapped(ids, torch.arange(ids.size(1), device="cuda")[None], None, labels=ids.roll(-1)).mean()
        loss.backward()
        finalize_model_grads([wrapped])
        return loss.item()

    return list(model.parameters()), shape["vocab_size"], step


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def start_of_growth(device):
    """Returns the memory in use, and forgets the peak so far."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    ctypes.CDLL(None).malloc_trim(0)  # or the holes that the warm-up left would hide some of the growth
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def main(source, config, layers, device, tokens):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    build = megatron_step if source == "megatron" else transformers_step
    parameters, vocabulary, step = build(source, config, layers, tokens)
    ids = torch.randint(3, vocabulary, (1, tokens), generator=torch.Generator().manual_seed(0)).cuda()
    for _ in range(2):  # DDP builds its buckets again in the second step
        step(ids[:, :WARM_UP_TOKENS])
    before, clock = start_of_growth(device), time.process_time if device == "cpu" else time.perf_counter
    dist.barrier()
    start = clock()
    loss = step(ids)
    torch.cuda.synchronize()
    seconds, peak = clock() - start, resident("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()

    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, {"seconds": seconds, "peak": peak, "growth": peak - before})
    gradients = (getattr(value, "main_grad", value.grad) for value in parameters)
    pieces = (piece for gradient in gradients for piece in gradient.flatten().split(2**16))  # a long sum loses digits
    norm = sum(piece.square().sum().item() for piece in pieces) ** 0.5
    if dist.get_rank() == 0:
        print(json.dumps({name: max(rank[name] for rank in ranks) for name in ranks[0]} | {"loss": loss, "norm": norm}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
