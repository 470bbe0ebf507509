"""The oracle for a test that runs in a patched process: the same code with every patch undone."""

from contextlib import contextmanager

import autopatch


@contextmanager
def unpatched():
    autopatch.deactivate()
    try:
        yield
    finally:
        autopatch.activate()


def assert_as_stock(compute, tolerance=1e-4):
    """``compute`` gives tensors, in any nesting. It is called under the rules, and then without them."""
    from torch.testing import assert_close

    found = compute()
    with unpatched():
        expected = compute()
    assert_close(found, expected, rtol=tolerance, atol=tolerance / 10, check_device=False)


def tiny_model(kind="llama", attention="sdpa", **fields):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 61, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "initializer_range": 0.1,
    }  # fmt: skip
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **{**sizes, **fields})
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def token_ids(rows=2, tokens=24):
    import torch

    return torch.randint(3, 61, (rows, tokens), generator=torch.Generator().manual_seed(1))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]
