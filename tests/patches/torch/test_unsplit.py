"""--cp on a plain PyTorch model says at the first optimizer step that it cannot split it."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopatch
from plain_models import flat_loss, gpt, token_ids

pytestmark = [
    pytest.mark.patched(ranks=2, options=["--cp=2"], alone=True),
    pytest.mark.usefixtures("target"),
    pytest.mark.slow(target="npu"),
]


def after_backward(seed, wrap=lambda model: model):
    dist.init_process_group("nccl", timeout=timedelta(seconds=120))
    torch.cuda.set_device(dist.get_rank())
    model = wrap(nn.parallel.DistributedDataParallel(gpt()))
    with torch.no_grad():  # an evaluation may come first, on any data
        model(token_ids(dist.get_rank()))
    flat_loss(model(ids=token_ids(seed)), token_ids(seed)).backward()
    return model, torch.optim.SGD(model.parameters(), lr=1)


def warnings():
    return [warning for warning in autopatch.status()["warnings"] if "cannot split" in warning]


def test_one_batch_for_the_group_is_a_warning():
    _, optimizer = after_backward(seed=0)
    assert not warnings()
    optimizer.step()
    (warning,) = warnings()
    assert "--cp 2 cannot split GPT" in warning and "Run without --cp" in warning
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_batch_for_each_rank_is_an_error_before_any_weight_changes(compiled):
    model, optimizer = after_backward(
        int(os.environ["RANK"]), lambda x: torch.compile(x, backend="eager") if compiled else x
    )
    before = [parameter.clone() for parameter in model.parameters()]
    with pytest.raises(autopatch.AutopatchError, match=r"(?s)cannot split GPT.*different batches.*Run without --cp"):
        optimizer.step()
    assert all(map(torch.equal, before, model.parameters()))
