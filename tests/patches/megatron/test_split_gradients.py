"""Under --cp, a block's gradients are whole however they are read. The oracle is the block's stock forward."""

import pytest
import torch
from torch.testing import assert_close

import autopatch

pytestmark = [pytest.mark.needs("megatron-core"), pytest.mark.patched(ranks=2, options=["--cp=2"], library="megatron")]
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
STOCK = "megatron.core.transformer.transformer_block:TransformerBlock.forward"


@pytest.fixture
def models():
    from megatron_cases import models

    return models


def both(models, read, **description):
    results = []
    for is_split in (True, False):
        models.start()
        model, tokens = models.make_model(**description), models.tokens(2, 13)
        if not is_split:
            model.decoder.forward = autopatch.original(STOCK).__get__(model.decoder)
        results.append(read(model, lambda call, x=tokens: call(x, models.positions(x), None, labels=x).mean()))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("description", [{}, RECOMPUTE], ids=["plain", "recomputed"])
def test_a_tensor_outside_the_model_and_an_earlier_hook(models, description):
    def read(model, loss_of):
        scale, mlp = torch.ones(32, device="cuda", requires_grad=True), model.decoder.layers[1].mlp
        mlp.linear_fc1.register_forward_pre_hook(lambda _module, args: (args[0] * scale,))
        mlp.linear_fc2.weight.register_hook(lambda gradient: gradient.mul(100).tanh())
        loss_of(model).backward()
        return scale.grad, [parameter.grad for parameter in model.parameters()]

    both(models, read, **description)


def test_autograd_grad_through_megatrons_ddp(models):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    def read(model, loss_of):
        wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        return torch.autograd.grad(loss_of(wrapped), list(model.parameters()))

    both(models, read)
