"""A plain training loop written for CUDA: alone, under DDP, or under FSDP2."""

import os
import sys

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM


def drop_some(_module, _inputs, output):
    """Drawn on the host, so that every device gets the same numbers."""
    return output * (torch.rand(output.shape) > 0.1).to(output.device)


def small_model(attention_dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=97, initializer_range=0.1, attention_dropout=attention_dropout, **sizes)
    model = LlamaForCausalLM(config)
    model.model.embed_tokens.register_forward_hook(drop_some)
    return model


def train(layout):
    rank = int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.set_device(rank)
    if layout != "alone":
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    # Only alone does the device draw random numbers, which are not the CPU's.
    dropout, source = (0.1, "cuda") if layout == "alone" else (0.0, "cpu")
    model = small_model(dropout).to("cuda")
    if layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    elif layout == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cuda", (dist.get_world_size(),))
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        fully_shard(model)  # the default mesh
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    generator = torch.Generator(device=source).manual_seed(rank)
    for step in range(3):
        tokens = torch.randint(97, (2, 16), device=source, generator=generator).cuda()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        norm = norm.full_tensor() if layout == "fsdp2" else norm
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} {loss.item():.6f} {norm.item():.6f}", flush=True)
    if layout != "alone":
        dist.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1])
