"""What --cp refuses, on every rank, and what it leaves whole."""

import os
import queue
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import autopatch
import beside_stock
from autopatch.kernels.attention import padding
from autopatch.patches.transformers.kernels import intervals
from beside_stock import DEVICE, FUSED, KERNELS, batch, model, reported
from sweeps import tiny

pytestmark = [
    # Three divide few lengths and few head counts.
    pytest.mark.patched(on="cpu", ranks=3, options=[*KERNELS, "--cp=3", "--set=cp_wait=3"]),
    pytest.mark.patched(ranks=2, options=[*KERNELS, "--cp=2", "--set=cp_wait=3"]),
    pytest.mark.slow(target="npu"),
]

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@pytest.fixture(scope="module", autouse=True)
def group(target):
    beside_stock.join_the_ranks()


@contextmanager
def refused(*phrases):
    with pytest.raises(autopatch.AutopatchError) as caught:
        yield
    for phrase in phrases:
        assert phrase in str(caught.value)


class Before(nn.Module):
    def __init__(self, function, mlp):
        super().__init__()
        self.function, self.mlp = function, mlp

    def forward(self, hidden):
        return self.mlp(hidden + self.function(hidden))


def llama_with(function, dtype=torch.float32):
    built = tiny.model("llama")
    built.model.layers[1].mlp = Before(function, built.model.layers[1].mlp)
    return built.to(DEVICE, dtype)


def test_tensor_parallel_layers():
    built = model("llama", intermediate_size=32 * RANKS)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(built.model.layers[1].mlp, dist.init_device_mesh("cuda", (RANKS,)), plan)
    with refused("model.layers.1", "split already"):
        built(**batch())


def test_a_layer_of_the_scripts_own_that_is_fine():
    with reported("split", FUSED):
        llama_with(nn.Sequential(nn.LayerNorm(64), nn.Dropout(0.5), nn.Linear(64, 64)))(**batch())


def test_different_batches():
    inputs = batch()
    inputs["labels"][1, 7] += RANK
    with refused("different batches (labels)", f"rank // {RANKS}"):
        model("llama")(**inputs)
    with refused("different batches (input_ids, labels)"):
        model("llama")(**batch(tokens=2 + 20 * RANK))


def test_different_weights():
    built = model("llama")
    built.lm_head.weight.data += RANK
    with refused("different weights"):
        built(**batch())


def test_the_cache_of_a_split_call():
    built, inputs = model("llama"), batch()
    with refused("use_cache=True"):
        name, cache = list(built(**inputs).items())[-1]  # releases differ in its name
        built(inputs["input_ids"][:, :1], **{name: cache})


def test_a_layer_that_keeps_tokens_where_the_dry_run_cannot_be_undone():
    built, kept = model("llama"), queue.SimpleQueue()
    attention = built.model.layers[0].self_attn

    def forward(**kwargs):
        kept.put(kwargs["hidden_states"])
        return type(attention).forward(attention, **kwargs)

    attention.forward = forward
    with refused('model type "llama", layer "model.layers.0"', "keeps tensors of its tokens outside the model"):
        built(**batch())


def test_evaluation_on_one_rank_or_of_different_batches():
    built = model("llama")
    with torch.no_grad(), reported("split", FUSED):
        expected = built(**batch(tokens=40)).loss
    for tokens in (None if RANK else 40, 40 + RANK):
        if tokens:
            with torch.no_grad(), reported("split", "not all ranks came with this batch"):
                losses = [built(**batch(tokens=tokens)).loss for _ in range(2)]
            assert RANK or torch.allclose(torch.stack(losses), expected)
        with reported("split", FUSED):
            built(**batch())
    keys, counts = dist.distributed_c10d._get_default_store().num_keys, []
    for _ in range(2):
        for _ in range(5):
            built(**batch()).loss.backward()
        dist.barrier()
        counts.append(keys())
        dist.barrier()
    assert counts[0] == counts[1]


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        if type(output) is torch.Tensor and not output.is_meta and output.shape != (2048, 2048):  # an NPU's band
            size = output.untyped_storage().nbytes() // output.element_size()
            self.largest = max(self.largest, size)
        return output


def watched_step(built, inputs):
    built(**inputs)  # the probe
    with Watching() as watching:
        built(**inputs).loss.backward()
    return watching


def test_padding_builds_no_full_mask(monkeypatch):
    tokens = 900
    monkeypatch.setattr(padding, "SHORTEST", 0)  # so that this length counts as long
    monkeypatch.setattr(intervals, "_SCANNED_AT_ONCE", 2**16)
    for name, kind in [("llama", "left"), ("llama", "right"), ("gpt_oss", "left")]:
        watching = watched_step(model(name, num_hidden_layers=2), batch(kind, tokens=tokens))
        assert watching.largest < tokens**2, (name, kind, watching.largest)
