"""The split and the exchange on real ranks, against float64 attention on one."""

import random

import pytest
import torch
import torch.distributed as dist

from autopatch.parallel.split import Split, summed
from autopatch.parallel.ulysses import Exchange

pytestmark = pytest.mark.patched(ranks=3)


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def attention(query, key, value):
    key, value = (part.repeat_interleave(query.size(2) // key.size(2), 2) for part in (key, value))
    return torch.einsum("bhqk,kbhd->qbhd", torch.einsum("qbhd,kbhd->bhqk", query, key).softmax(-1), value)


def random_inputs(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tokens, batch, key_heads, width, value_width = (rng.randint(1, most) for most in (14, 3, 4, 5, 5))
    shapes = [(key_heads * rng.randint(1, 4), width), (key_heads, width), (key_heads, value_width)]
    return [torch.randn(tokens, batch, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def split_attention(*wholes):
    split = Split.even(dist.group.WORLD, len(wholes[0]))
    exchange = Exchange(split, wholes[0].size(2), wholes[1].size(2))
    output = attention(*exchange.to_heads(*(split.scatter(whole, 0) for whole in wholes)))
    return split.gather(exchange.to_tokens(output), 0)


def test_any_length_and_any_head_counts():
    for seed in range(150):
        inputs = random_inputs(seed)
        results = [function(*inputs) for function in (split_attention, attention)]
        found, expected = ([output, *torch.autograd.grad(output.sin().sum(), inputs)] for output in results)
        torch.testing.assert_close(found, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")


def test_ranks_with_losses_of_their_own_get_the_mean_gradient():
    inputs = random_inputs(0)
    found = torch.autograd.grad(split_attention(*inputs).sum() * dist.get_rank(), inputs)
    expected = torch.autograd.grad(attention(*inputs).sum() * (dist.get_world_size() - 1) / 2, inputs)
    torch.testing.assert_close(found, expected)


def test_each_tensor_keeps_its_dtype():
    split = Split.even(dist.group.WORLD, 7)
    shards = [torch.ones(len(split.own), 1, 4, 2, dtype=dtype) for dtype in (torch.float32, torch.half, torch.bfloat16)]
    assert [part.dtype for part in Exchange(split, 4, 4).to_heads(*shards)] == [part.dtype for part in shards]


def test_gathering_along_any_dimension():
    whole = torch.arange(2 * 7 * 5).view(2, 7, 5)
    for dim in range(3):
        split = Split.even(dist.group.WORLD, whole.size(dim))
        assert split.gather(split.scatter(whole, dim), dim).equal(whole)


def test_sums():
    part = torch.tensor(float(dist.get_rank()), requires_grad=True)
    total = summed(part, dist.group.WORLD)
    total.backward()
    assert (total.item(), part.grad.item()) == (sum(range(dist.get_world_size())), dist.get_world_size())
