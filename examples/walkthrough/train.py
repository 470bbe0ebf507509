"""Trains a small Llama on the bytes of one sentence. It is written for a GPU, and knows nothing of autopatch."""

import torch
from apex.optimizers import FusedAdam
from clipping import clamp_
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=176, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config).cuda()
optimizer = FusedAdam(model.parameters(), lr=1e-2, weight_decay=0.01)
tokens = torch.tensor([list(b"The night train to the coast leaves from platform nineteen. " * 4)], device="cuda")

for step in range(1, 4):
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    for parameter in model.parameters():
        clamp_(parameter.grad, 0.1)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.6f}")
