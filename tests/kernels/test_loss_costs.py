"""The bytes and the products that the fused loss takes, and what happens when the weight that it borrows changes."""

from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from autopatch import AutopatchError
from autopatch.kernels import loss
from autopatch.kernels.loss import chunks
from products import Products

pytestmark = pytest.mark.patched(options=None)


def operands(tokens=64, hidden=8, vocabulary=50, dtype=torch.float32):
    torch.manual_seed(0)
    hidden_states, weight = torch.randn(tokens, hidden), torch.randn(vocabulary, hidden) / hidden**0.5
    return *(part.to(dtype).requires_grad_() for part in (hidden_states, weight)), torch.randint(vocabulary, (tokens,))


def peak_of(step):
    """The most bytes that the allocator has handed out at once, including those that operators use inside."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        step()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("dtype", "autocast", "reduction", "weights"),
    [
        (torch.float32, False, "mean", 1.25),  # the gradient, and a chunk of logits
        (torch.float32, False, "none", 1.25),
        (torch.bfloat16, False, "mean", 1.75),  # and that chunk in float32
        (torch.float32, True, "mean", 1.875),  # autocast's copy of the weight is 0.5 of it
    ],
)
def test_a_step_holds_one_gradient_and_no_copy_of_the_weight(dtype, autocast, reduction, weights):
    hidden_states, weight, labels = operands(64, 64, 2**16, dtype)

    def step(**how):
        with torch.autocast("cpu", torch.bfloat16) if autocast else nullcontext():
            losses = F.cross_entropy(loss.linear(hidden_states, weight, **how).float(), labels, reduction=reduction)
        (losses.sum() / 3).backward()
        torch.optim.SGD([weight]).step()
        weight.grad = None

    assert 1 <= peak_of(step) / weight.nbytes < weights + 0.07
    if not autocast:
        assert peak_of(lambda: step(borrow=False)) / weight.nbytes > weights + 0.9  # so a copy would show


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("sum", 3), ("none", 4)])
def test_the_number_of_products(reduction, products):
    hidden_states, weight, labels = operands(vocabulary=2**16)
    with Products(len(weight)) as counted:
        logits = loss.linear(hidden_states, weight)
        F.cross_entropy(logits, labels, reduction=reduction, label_smoothing=0.1).sum().backward()
    assert counted.multiplications == products * len(labels) * weight.numel()


@pytest.mark.parametrize("count", [1, 8, 64])
def test_a_bfloat16_gradient_is_as_exact_with_many_chunks(count, monkeypatch):
    hidden_states, weight, labels = operands(512, 16, 64, torch.bfloat16)
    monkeypatch.setattr(chunks, "_rows_per_chunk", lambda task: 512 // count)
    exact = weight.detach().double().requires_grad_()
    F.cross_entropy(F.linear(hidden_states.double(), exact), labels).backward()
    errors = []
    for linear in (loss.linear, F.linear):
        (found,) = torch.autograd.grad(F.cross_entropy(linear(hidden_states, weight).float(), labels), weight)
        errors.append((found - exact.grad).norm())
    assert errors[0] < 2 * errors[1]


def by_optimizer(weight, _losses):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=1).step()


def by_hand(weight, losses):
    losses.backward()
    weight.data -= weight.grad


def after_another_backward(weight, _losses):
    by_hand(weight, loss.linear(torch.ones(3, 8), weight).square().sum())


def rebound(weight, _losses):
    weight.data = torch.zeros_like(weight)


@pytest.mark.parametrize("change", [by_optimizer, by_hand, after_another_backward, rebound])
def test_logits_that_outlive_an_update_keep_their_values(change):
    hidden_states, weight, labels = operands()
    before, expected, logits = (
        weight.detach().clone(),
        F.linear(hidden_states, weight),
        loss.linear(hidden_states, weight),
    )
    change(weight, F.cross_entropy(logits, labels))
    assert logits.is_pending and not torch.equal(weight, before)
    torch.testing.assert_close(logits + 0, expected)


UNANNOUNCED = {
    "in place": lambda weight: weight.detach().mul_(2),
    "one bit": lambda weight: weight.data.view(torch.int32)[7, 3].add_(1),
    "negated": lambda weight: weight.data.neg_(),
    "not a number": lambda weight: weight.data[0].fill_(torch.nan),
    "rows swapped": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "freed": lambda weight: weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("then_step", [False, True])
@pytest.mark.parametrize("name", UNANNOUNCED)
def test_an_unannounced_change_is_an_error(name, then_step):
    hidden_states, weight, labels = operands()
    logits = loss.linear(hidden_states, weight)
    losses = F.cross_entropy(logits, labels, reduction="none")
    UNANNOUNCED[name](weight)
    if then_step:
        torch.optim.SGD([hidden_states]).step()
    for use in (lambda: logits + 0, losses.sum().backward):
        with pytest.raises(AutopatchError, match="weight was modified after the forward pass"):
            use()


def test_loading_the_same_values_is_no_change():
    hidden_states, weight, _ = operands()
    logits = loss.linear(hidden_states, weight.requires_grad_(False))
    weight.copy_(weight.clone())
    torch.testing.assert_close(logits + 0, F.linear(hidden_states, weight))


def test_logits_without_gradients_survive_any_change():
    hidden_states, weight, _ = operands()
    with torch.no_grad():
        expected, logits = F.linear(hidden_states, weight), loss.linear(hidden_states, weight)
    weight.data.zero_()
    torch.testing.assert_close(logits + 0, expected)


def test_a_function_whose_backward_is_not_its_derivative():
    class Skewed(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x * 2), staticmethod(lambda _, gradient: gradient * 3)

    hidden_states, weight, labels = operands()
    losses = [
        F.cross_entropy(Skewed.apply(linear(hidden_states, weight)), labels) for linear in (loss.linear, F.linear)
    ]
    torch.testing.assert_close(*(torch.autograd.grad(one, (hidden_states, weight)) for one in losses))
