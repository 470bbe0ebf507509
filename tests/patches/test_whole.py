"""A ``Whole`` gives a plain tensor's values and gradients, and is gathered only where tokens mix."""

import random
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from autopatch.parallel.split import Split
from autopatch.patches import whole

pytestmark = pytest.mark.patched(ranks=3, options=None, library="torch")
WIDTH = 8


class Counting(Split):
    """Counts the collectives that move a tensor of the whole sequence."""

    moves = 0

    def gathered(self, shard, dim):
        Counting.moves += 1
        return super().gathered(shard, dim)

    def reduced(self, whole, dim):
        Counting.moves += 1
        return super().reduced(whole, dim)


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))


def added_in_place(x, given):
    y = x * 2
    view = y.detach().transpose(0, 1)
    y += given["vector"]
    y.mul_(given["scalar"]).sub_(x)
    return F.silu(y, inplace=True) + view.transpose(0, 1)


def cast_then_written(x, _given):
    y = x + 1
    copy = y.float()
    y *= 3
    return y + copy.double().round()


def written_through_a_view(x, given):
    y = x * 1
    y[..., :3].mul_(given["scalar"])
    return y


def written_under_a_view(x, given):
    y = x * 1
    view = y[..., 1:2]
    y.add_(given["vector"])
    return y * view


def written_after_a_gather(x, _given):
    y = x * 1
    view = y.detach()
    y[:, 1] = 7
    return y + view


def halves(x, _given):
    one, other = x.chunk(2, -1)
    return torch.cat([one * other.sigmoid(), -one], -1)


def heads(x, _given):
    y = x.unflatten(-1, (2, 4)).transpose(1, 2).tanh()
    return y.transpose(1, 2).view(x.shape) + y.contiguous().transpose(1, 2).reshape(x.shape)


STAYS = {
    "residual": lambda x, given: x + x.tanh(),
    "numbers": lambda x, given: (1 - 0.5 * x) / 3 + 2 / (2 + x**2) + 2 ** x.sin(),
    "vector": lambda x, given: given["vector"] * x + given["scalar"],
    "rows": lambda x, given: torch.addcmul(x, given["rows"], x, value=0.3),
    "activations": lambda x, given: F.gelu(x, approximate="tanh") + F.silu(x) + F.softplus(x) + x.clamp(max=0.5),
    "masks": lambda x, given: torch.where((x > 0) & given["mask"], x, -x / 2).masked_fill(~given["mask"], 0.5),
    "cast": lambda x, given: x.clone().float().square().double(),
    "layer norm": lambda x, given: F.layer_norm(x, (WIDTH,), given["vector"], given["matrix"][0]),
    "rms norm": lambda x, given: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3),
    "products": lambda x, given: F.linear(x, given["matrix"], given["vector"]) + x @ given["matrix"],
    "from the left": lambda x, given: (given["matrix"] @ x.mT).mT,
    "softmax": lambda x, given: x.softmax(-1) + x.sum(0, keepdim=True),
    "flat and back": lambda x, given: (x * 1).contiguous().flatten(0, 1).view(x.shape),
    "expanded": lambda x, given: (x[:, :, None].expand(-1, -1, 3, -1) * given["matrix"][:3])[:, :, 1],
    "slices": lambda x, given: x[..., 2:3] * x[:1] + x[:, 0:][..., 5, None] + x[0],
    "like": lambda x, given: x + torch.ones_like(x) + x.new_ones(WIDTH) + F.dropout(x, 0.5, training=False),
    "halves": halves,
    "under a view": written_under_a_view,
    "heads": heads,
    "in place": added_in_place,
    "cast, then written": cast_then_written,
}
GATHERS = {
    "plain operand": lambda x, given: given["plain"] * x + given["plain"][0],  # only its gradient
    "plain in place": lambda x, given: (given["plain"] * 1).add_(x),
    "cumsum": lambda x, given: x.cumsum(1),
    "mean": lambda x, given: x - x.mean(1, keepdim=True) + x.max() + x.sum((-1, -2), keepdim=True),
    "softmax over tokens": lambda x, given: x.softmax(-2),
    "norm over tokens": lambda x, given: F.layer_norm(x, x.shape[1:]),
    "shift": lambda x, given: torch.cat([x[:, 1:], x[:, :1]], 1),
    "first token": lambda x, given: x * x[:, :1],
    "regrouped": lambda x, given: (x.reshape(len(x), WIDTH, -1) * given["vector"][:, None]).reshape(x.shape),
    "gram": lambda x, given: (x @ x.mT).tanh() @ x,
    "outer": lambda x, given: (x[:, :, None] * x[:, None]).mean(2),
    "complex": lambda x, given: torch.polar(x.abs(), x).flip(1).real + (x > 0).flip(1),
    "through a view": written_through_a_view,
    "after a gather": written_after_a_gather,
}


def run(names, rows, tokens, split=None):
    """Returns the result of these steps and all gradients, and how often the steps moved a whole sequence."""
    torch.manual_seed(0)
    shapes = {"x": (rows, tokens, WIDTH), "plain": (rows, tokens, WIDTH), "rows": (rows, 1, WIDTH), "scalar": ()}
    shapes.update(vector=(WIDTH,), matrix=(WIDTH, WIDTH))
    leaves = {name: torch.randn(shape, dtype=torch.float64, requires_grad=True) for name, shape in shapes.items()}
    given, Counting.moves = {**leaves, "mask": torch.rand(rows, tokens, 1) < 0.7}, 0
    x = whole.joined(split.scatter(leaves["x"], 1), split, 1) if split else leaves["x"]
    with whole.keeping_shards():
        for name in names:
            x = {**STAYS, **GATHERS}[name](x, given)
    x = split.gather(whole.shard_of(x, split, 1), 1) if split else x
    gradients = torch.autograd.grad(x, list(leaves.values()), torch.randn(x.shape).double(), allow_unused=True)
    return (x, gradients), Counting.moves - 3  # the first and the last line make three


def compare(names, rows, tokens):
    found, moves = run(names, rows, tokens, Counting.even(dist.group.WORLD, tokens))
    assert_close(
        found, run(names, rows, tokens)[0], rtol=1e-5, atol=1e-5, msg=lambda text: f"{names}, {tokens}: {text}"
    )
    return moves


@pytest.mark.parametrize("name", [*STAYS, *GATHERS])
def test_each_step(name):
    for rows, tokens in ((2, 7), (1, WIDTH), (3, 6)):
        assert (compare([name], rows, tokens) == 0) == (name in STAYS)


def test_random_programs():
    pick = random.Random(0)
    for _ in range(40):
        names, tokens = pick.choices([*STAYS, *STAYS, *GATHERS], k=3), pick.randint(3, 12)
        moves = compare(names, pick.randint(1, 3), tokens)
        assert moves == 0 or tokens < 6 or GATHERS.keys() & set(names), names


def ones(tokens=300):
    split = Split.even(dist.group.WORLD, tokens)
    leaf = torch.ones(1, tokens, WIDTH, requires_grad=True)
    return leaf, whole.joined(split.scatter(leaf, 1), split, 1)


@pytest.mark.parametrize("inplace", [False, True])
def test_each_shard_draws_its_own_dropout(inplace):
    torch.manual_seed(0)
    leaf, x = ones()
    with whole.keeping_shards():
        y = F.dropout(x, 0.5, inplace=inplace)
    assert whole.is_sharded(y)
    y.sum().backward()
    assert_close(leaf.grad, whole.gathered(y))
    assert len({part.sum(-1).numpy().tobytes() for part in leaf.grad.chunk(3, 1)}) == 3
    draws = [None] * dist.get_world_size()
    dist.all_gather_object(draws, torch.rand(1).item())
    assert len(set(draws)) == 1


def test_other_noise_is_that_of_a_plain_tensor():
    results = []
    for x in ones():
        torch.manual_seed(0)
        with whole.keeping_shards():
            results.append(x + torch.zeros_like(x).uniform_(-1, 1) + torch.randn_like(x))
    assert whole.is_sharded(results[1])
    assert_close(results[0], whole.gathered(results[1]))


def test_a_write_to_what_backward_needs_is_an_error():
    with whole.keeping_shards():
        y = ones()[1].tanh()
        y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_elsewhere_the_results_are_plain():
    assert type(ones()[1] * 2) is torch.Tensor
