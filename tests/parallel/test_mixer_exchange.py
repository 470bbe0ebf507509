"""The split by heads and the halo on real ranks, against the same float64 formula on one."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from autopatch.parallel.mixers import Layout, by_heads, with_halo
from autopatch.parallel.split import Split

pytestmark = pytest.mark.patched(ranks=3)


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same(found, expected, wholes, weights, seed):
    """A weight's gradient is the mean over the ranks."""
    results = [[x, *torch.autograd.grad(x.sin().sum(), [*wholes, *weights])] for x in (found, expected)]
    for gradient in results[0][1 + len(wholes) :]:
        dist.all_reduce(gradient)
        gradient /= dist.get_world_size()
    torch.testing.assert_close(*results, msg=lambda text: f"seed {seed}: {text}")


def recurrence(value, gate, key, rate):
    """Takes [batch, seq, heads, 2, 3], [batch, heads, seq], [batch, seq, groups, 3] or [batch, seq, 3], and [heads]."""
    key = key[:, :, None] if key.dim() == 3 else key
    key = key.repeat_interleave(value.size(2) // key.size(2), 2)
    return (value * (gate.mT * rate)[..., None, None] * key[:, :, :, None]).cumsum(1)


def test_a_recurrence_of_any_length_with_any_heads_and_groups():
    for seed in range(60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        batch, tokens, groups = rng.randint(1, 3), rng.randint(3, 14), rng.randint(0, 4)
        heads, split = max(groups, 1) * rng.randint(1, 4), Split.even(dist.group.WORLD, tokens)
        wholes = {
            "value": (noise(batch, tokens, heads, 2, 3), Layout(1, 2)),
            "gate": (noise(batch, heads, tokens), Layout(2, 1)),
            "key": (noise(batch, tokens, groups, 3), Layout(1, 2))
            if groups
            else (noise(batch, tokens, 3), Layout(1, None)),
        }
        shards, rate = {name: (split.scatter(x, at.tokens), at) for name, (x, at) in wholes.items()}, noise(heads)
        found = by_heads(recurrence, split, heads, {**shards, "rate": (rate, Layout(None, 0))}, Layout(1, 2))
        inputs = [whole for whole, _ in wholes.values()]
        assert_same(split.gather(found, 1), recurrence(*inputs, rate), inputs, [rate], seed)


def test_groups_of_two_sizes_are_an_error():
    operands = {name: (noise(1, 2, heads), Layout(1, 2)) for name, heads in zip("abc", (6, 3, 2), strict=True)}
    with pytest.raises(ValueError, match="6 heads cannot form both 2 and 3 groups"):
        by_heads(recurrence, Split.even(dist.group.WORLD, 6), 6, operands, Layout(1, 2))


def convolution(signal, weight):
    return F.conv1d(F.pad(signal, (weight.size(2) - 1, 0)), weight, groups=len(weight))


def test_a_halo_narrower_or_wider_than_the_shards():
    for seed in range(60):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        split = Split(dist.group.WORLD, tuple(rng.randint(1, 6) for _ in range(dist.get_world_size())))
        whole, weight = noise(rng.randint(2, 3), 2, split.total), noise(2, 1, rng.randint(1, 9))
        shard = split.scatter(whole.mT, 1).mT if seed % 2 else split.scatter(whole, 2)
        extended = with_halo(split, shard, 2, weight.size(2) - 1)
        assert extended.size(2) == len(split.own) + min(split.own.start, weight.size(2) - 1)
        assert len(split.own) == 1 or (extended.stride(1) == 1) == (shard.stride(1) == 1)
        found = convolution(extended, weight)[..., -len(split.own) :]
        assert_same(split.gather(found, 2), convolution(whole, weight), [whole], [weight], seed)
