"""Megatron's own ways to go wrong with no error: offloading on a CPU, and a loss of gathered logits."""

import pytest
import torch
from torch.testing import assert_close

pytestmark = [pytest.mark.needs("megatron-core"), pytest.mark.patched(ranks=2, library="megatron")]


@pytest.fixture
def models():
    from megatron_cases import models

    return models


def test_gathered_logits_give_the_loss_of_split_ones(models):
    models.start(tensor_model_parallel_size=2)
    model, tokens, results = models.make_model(tensor_model_parallel_size=2), models.tokens(2, 12), []
    for gathers in (False, True):
        model.output_layer.gather_output = gathers
        loss = model(tokens, models.positions(tokens), None, labels=tokens)
        results.append((loss, torch.autograd.grad(loss.mean(), list(model.parameters()))))
    assert_close(*results)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("fraction", [0.5, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_offloaded_optimizer_trains_as_a_plain_one(fraction, overlaps, dtype):
    from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer

    def train(build, dtype):
        weights = [torch.nn.Parameter(torch.full((3,), value, dtype=dtype, device="cuda")) for value in (1.0, 2.0)]
        optimizer = build(weights, lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            sum(weight.square().sum() for weight in weights).backward()
            optimizer.step()
        return weights

    def offloaded(weights, **options):
        classes = {"cpu_optimizer_cls": torch.optim.AdamW, "gpu_optimizer_cls": torch.optim.AdamW}
        options.update(overlap_cpu_optimizer_d2h_h2d=overlaps, param_update_in_fp32=dtype is not torch.float32)
        return HybridDeviceOptimizer(weights, fraction, **classes, **options)

    assert_close(train(offloaded, dtype), [weight.to(dtype) for weight in train(torch.optim.AdamW, torch.float32)])
