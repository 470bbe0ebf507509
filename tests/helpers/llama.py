"""Trains a tiny Llama, on whole batches and padded ones in turn."""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def build(**fields):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=64, **sizes, num_key_value_heads=2, initializer_range=0.1, **fields)
    ).cuda()


def batch(number):
    ids = torch.randint(64, (2, 25), generator=torch.Generator().manual_seed(number)).cuda()
    if number % 2:
        return {"input_ids": ids, "labels": ids}
    real = (torch.arange(25) >= torch.tensor([[0], [7]])).cuda()
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}


def train(model, steps=3):
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for number in range(steps):
        loss = model(**batch(number)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    print(*train(build(attention_dropout=0.1), 10))
