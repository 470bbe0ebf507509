"""Under --cp, a weight's gradient is sent once: by the data-parallel wrapper where there is one, and else by us."""

from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from autopatch.parallel import gradients
from stock import tiny_model, token_ids, unpatched

pytestmark = [
    pytest.mark.needs("transformers>=4.57"),
    pytest.mark.patched(ranks=2, options=["--cp=2"]),
    pytest.mark.xdist_group("split in two"),
]


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))


def sharded(model):
    for part in (*model.model.layers, model):
        fully_shard(part)
    return model


def step(model):
    ids = token_ids(tokens=37)
    model(input_ids=ids, labels=ids).loss.backward()
    return [x.grad if type(x.grad) is torch.Tensor else x.grad.full_tensor() for x in model.parameters()]


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("how", ["alone", "no_sync", "ddp", "fsdp"])
def test_who_averages(how, is_tied, monkeypatch):
    with unpatched():
        expected = step(tiny_model(tie_word_embeddings=is_tied))
    wrap = {"alone": lambda model: model, "fsdp": sharded}.get(how, DistributedDataParallel)
    model, sent, mean = wrap(tiny_model(tie_word_embeddings=is_tied)), [], gradients._mean
    monkeypatch.setattr(gradients, "_mean", lambda x, group: sent.append(x.numel()) or mean(x, group))
    with model.no_sync() if how == "no_sync" else nullcontext():
        torch.testing.assert_close(step(model), expected, rtol=1e-4, atol=1e-6)
    assert sum(sent) == 0 if how in ("ddp", "fsdp") else sum(sent) >= sum(x.numel() for x in expected)
