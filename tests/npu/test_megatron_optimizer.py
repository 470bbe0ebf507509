"""Megatron's optimizer on an NPU: fused and foreach calls, the numbers of AdamW in float64, and unchanged state."""

import importlib
from importlib.metadata import version

import pytest
import torch
from torch.testing import assert_close

import fake_cann

KINDS = {"plain": {}, "bf16": {"bf16": True}, "distributed": {"bf16": True, "distributed_optimizer": True}}
RATE, DECAY, BETAS, EPSILON = 0.01, 0.1, (0.9, 0.95), 1e-5

pytestmark = pytest.mark.patched(ranks=1, library="megatron")


@pytest.fixture
def build(npu):
    from megatron_cases.train import Run

    def build(description, **settings):
        settings = {"lr": RATE, "weight_decay": DECAY, "adam_beta2": BETAS[1], "adam_eps": EPSILON, **settings}
        run = Run(description).prepare(log_num_zeros_in_grad=True, **settings)
        return list(run.parts[0].parameters()), run.optimizer

    return build


def give_gradients(parameters):
    gradients = [torch.randn(parameter.shape).relu() for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.main_grad.copy_(gradient)
    return [gradient.double() for gradient in gradients]


def main(parameter):
    return getattr(parameter, "main_param", parameter)


def precise(parameter):
    return main(parameter).detach().cpu().double().view(parameter.shape)


@pytest.mark.parametrize("kind", KINDS)
def test_steps_match_the_formula(build, kind):
    parameters, optimizer = build({"num_layers": 1, **KINDS[kind]})
    main(parameters[2]).shared = True  # so it counts in neither the norm nor the zeros, as for a tied embedding
    expected = [precise(parameter) for parameter in parameters]
    decays = {id(tensor): group["weight_decay"] for group in optimizer.param_groups for tensor in group["params"]}
    moments = [[0.0, 0.0] for _ in parameters]
    for step in (1, 2, 3):
        gradients = give_gradients(parameters)
        counted = torch.cat([gradient.flatten() for index, gradient in enumerate(gradients) if index != 2])
        _, norm, zeros = optimizer.step()
        assert (norm, zeros) == (pytest.approx(counted.norm().item(), rel=1e-5), (counted == 0).sum().item())
        for parameter, weight, gradient, pair in zip(parameters, expected, gradients, moments, strict=True):
            clipped = gradient / (counted.norm() + 1e-6)
            pair[:] = [beta * old + (1 - beta) * clipped**n for n, beta, old in zip((1, 2), BETAS, pair, strict=True)]
            mean, square = (moment / (1 - beta**step) for moment, beta in zip(pair, BETAS, strict=True))
            weight.mul_(1 - RATE * decays[id(main(parameter))]).sub_(RATE * mean / (square.sqrt() + EPSILON))
        assert_close([precise(parameter) for parameter in parameters], expected, atol=1e-6, rtol=1e-5)


def count_step(parameters, optimizer):
    for _ in range(2):
        give_gradients(parameters)
        with fake_cann.counting() as counted:
            optimizer.step()
    return counted


@pytest.mark.parametrize("kind", KINDS)
def test_no_sync_or_call_for_each_parameter(fake_npu, build, kind):
    few, many = (count_step(*build({"num_layers": depth, **KINDS[kind]})) for depth in (1, 2))
    # The norm and the count of zeros, which Megatron returns as numbers. 0.12 also copies three from the host.
    assert few.syncs == many.syncs == (5 if version("megatron-core").startswith("0.12") else 2)
    assert {"_fused_adamw_", "_foreach_norm", "_foreach_mul_"} <= many.operators.keys()
    # In bf16, Megatron itself copies each main parameter back into the model.
    assert (many.operators - few.operators).keys() <= (set() if kind == "plain" else {"copy_"})


@pytest.mark.parametrize("settings", [{"optimizer": "sgd"}, {"decoupled_weight_decay": False}], ids=["sgd", "adam"])
def test_other_optimizers_are_foreach_calls(fake_npu, build, settings):
    if not settings.keys() <= importlib.import_module("megatron.core.optimizer").OptimizerConfig.__annotations__.keys():
        pytest.skip("this release has no such setting")
    few, many = (count_step(*build({"num_layers": depth}, **settings)) for depth in (1, 2))
    assert (few.syncs, few.operators) == (many.syncs, many.operators)


def test_the_saved_state_is_that_of_the_unfused_optimizer(build):
    parameters, optimizer = build({"num_layers": 1})
    for _ in range(2):
        give_gradients(parameters)
        optimizer.step()
    state = optimizer.optimizer.state_dict()
    assert {group["fused"] for group in state["param_groups"]} == {None}
    assert {(entry["step"].device.type, entry["step"].item()) for entry in state["state"].values()} == {("cpu", 2)}


def test_a_nan_gradient_shows_in_the_norm(build):
    parameters, optimizer = build({"num_layers": 1})
    give_gradients(parameters)
    parameters[1].main_grad.view(-1)[0] = torch.nan
    assert torch.tensor(optimizer.step()[1]).isnan()


def test_a_checkpoint_is_staged_in_pageable_memory(npu):
    writers = pytest.importorskip("megatron.core.dist_checkpointing.strategies.filesystem_async")
    tensors = [("on the card", torch.arange(3.0).npu()), ("pinned", torch.arange(3.0).pin_memory())]
    ((_, _, (_, staged)),) = writers.FileSystemWriterAsync.preload_tensors([("file", "key", ([], tensors))], True)
    assert [(tensor.is_pinned(), tensor.tolist()) for _, tensor in staged] == [(False, [0, 1, 2])] * 2
