"""The oracles for a test that runs in a patched process.

``unpatched`` undoes every patch in this process. Under ``patched(stock=...)``, the whole test runs first in a process
of stock libraries, and ``on_stock`` and ``fails_on_stock`` tell the two runs apart.
"""

import functools
import hashlib
import re
import traceback
from contextlib import contextmanager

import pytest

import autopatch
from patched import IS_STOCK, stock_file


def on_stock(value, name=""):
    """Gives what this test passed here, under this name, when it ran on stock."""
    import torch

    path = f"{stock_file()}-{hashlib.sha256(name.encode()).hexdigest()[:16]}.pt"
    if IS_STOCK:
        with open(path, "xb") as file:  # a name must not come twice in a test
            torch.save(value, file)
        return value
    return torch.load(path, weights_only=False)


def fails_on_stock(pattern):
    """On stock, the test must raise, with this pattern in the traceback."""

    def decorate(test):
        @functools.wraps(test)
        def expecting_the_fault(*args, **kwargs):
            with pytest.raises(Exception) as caught:
                test(*args, **kwargs)
            assert re.search(pattern, "".join(traceback.format_exception(caught.value)))

        return expecting_the_fault if IS_STOCK else test

    return decorate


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
