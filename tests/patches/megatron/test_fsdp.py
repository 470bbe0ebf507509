"""Megatron's two FSDP wrappers train as its DDP does."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

pytestmark = [pytest.mark.needs("megatron-core>=0.16,<0.17"), pytest.mark.patched(ranks=2, library="megatron")]


def wrapped(kind, **description):
    from megatron.core import distributed
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from megatron_cases import models

    models.start()
    model = models.make_model(spec="te", num_layers=2, **description)
    is_own = kind == "megatron"
    options = distributed.DistributedDataParallelConfig(
        use_megatron_fsdp=is_own, use_distributed_optimizer=is_own, data_parallel_sharding_strategy="optim_grads_params"
    )
    wrappers = {
        "ddp": distributed.DistributedDataParallel,
        "torch": distributed.TorchFullyShardedDataParallel,
        "megatron": FullyShardedDataParallel,
    }
    model = wrappers[kind](model.config, options, model)
    return model, get_megatron_optimizer(OptimizerConfig(lr=1e-2, use_distributed_optimizer=is_own), [model])


def train(model, optimizer, steps=3):
    from megatron.core.distributed import finalize_model_grads

    from megatron_cases import models

    figures, per_token = [], model.config.calculate_per_token_loss
    for step in range(steps):
        tokens = models.tokens(2, 8 + 4 * dist.get_rank(), 2 * step + dist.get_rank())
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = model(tokens, models.positions(tokens), None, labels=tokens)
        (losses.sum() if per_token else losses.mean()).backward()
        finalize_model_grads([model], torch.tensor(tokens.numel(), device="cuda") if per_token else None)
        figures.append((losses.mean().item(), float(optimizer.step()[1])))
    return torch.tensor(figures)


@pytest.mark.parametrize("per_token", [False, True], ids=["mean", "per token"])
@pytest.mark.parametrize("kind", ["torch", "megatron"])
def test_losses_and_gradient_norms_are_those_of_ddp(kind, per_token):
    found, expected = (train(*wrapped(name, calculate_per_token_loss=per_token)) for name in (kind, "ddp"))
    assert_close(found, expected, rtol=1e-4, atol=0)


def test_fsdp2_finds_each_parameters_state_for_a_checkpoint():
    model, optimizer = wrapped("torch")
    train(model, optimizer, 1)
    state = optimizer.sharded_state_dict(model.sharded_state_dict())["state"]
    assert state.pop("common_step") == 1 and len(state) == len(list(model.parameters()))


def test_megatron_fsdp_has_the_same_state_on_every_rank():
    model, optimizer = wrapped("megatron")
    train(model, optimizer, 2)
    metadata = {"distrib_optim_sharding_type": "fsdp_dtensor"}
    state = optimizer.sharded_state_dict(model.state_dict(), metadata=metadata)["state"]
    mine, everyone = [(name, float(own["step"])) for name, own in state.items()], [None, None]
    dist.all_gather_object(everyone, mine)
    assert everyone == [mine, mine] and [step for _, step in mine] == [2] * len(list(model.parameters()))


@pytest.mark.patched(ranks=1)
def test_megatron_fsdp_does_not_double_the_gradients_of_a_lone_rank():
    assert_close(train(*wrapped("megatron")), train(*wrapped("ddp")), rtol=1e-4, atol=0)
