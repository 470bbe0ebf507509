"""The kernels of Mamba and the gated delta net, beside their recurrences in float64, on seeded random requests."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from autopatch.kernels import recurrent
from formulas import DEVICE, TOLERANCE, compare, leaves

pytestmark = [pytest.mark.patched(options=None), pytest.mark.usefixtures("target")]
DTYPES = [dtype for dtype in TOLERANCE if DEVICE != "npu" or dtype != torch.float64]
SEEDS = [seed if seed < 6 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(24)]


class Request:
    def __init__(self, seed):
        self.pick = pick = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = DTYPES[seed % len(DTYPES)]
        self.batch, self.seq = pick.randint(1, 2), pick.choice([1, 2, 7, 16, 17, 33])
        self.chunk_size = pick.choice([5, 8, 16, 64])
        # Indices may come back: only a change marks a new sequence.
        ids = (torch.rand(self.batch, self.seq) < 0.25).cumsum(1) % 2
        self.ids = ids if seed % 2 else torch.zeros_like(ids)
        self.seq_idx = ids.to(DEVICE) if seed % 2 else None

    def continues(self, t):
        return (self.ids[:, t] == self.ids[:, max(t - 1, 0)]).view(-1, 1, 1, 1)

    def maybe(self, *shape):
        return shape if self.pick.random() < 0.6 else None


def joined(output, state):
    return torch.cat([output.flatten(), state.flatten().to(output.dtype)])


def delta_recurrence(case, query, key, value, log_decay, beta, state):
    outputs = []
    if state is None:
        state = value.new_zeros(len(key), key.size(2), key.size(3), value.size(3))
    for t in range(case.seq):
        state = state * log_decay[:, t, :, None, None].exp() * case.continues(t)
        error = value[:, t] - torch.einsum("bhk,bhkv->bhv", key[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], key[:, t], error)
        outputs.append(0.7 * torch.einsum("bhk,bhkv->bhv", query[:, t], state))
    return joined(torch.stack(outputs, 1), state)


def delta_kernel(case, *parts):
    return joined(*recurrent.gated_delta_rule(*parts[:5], 0.7, parts[5], case.seq_idx, case.chunk_size))


def leaf(tensor):
    return tensor.detach().requires_grad_()


@pytest.mark.parametrize("seed", SEEDS)
def test_gated_delta_rule(seed):
    case = Request(seed)
    heads, key_dim, value_dim = (case.pick.randint(1, 5) for _ in range(3))
    tokens = case.batch, case.seq, heads
    query, key, value, log_decay, beta, state = leaves(
        case.dtype, (*tokens, key_dim), (*tokens, key_dim), (*tokens, value_dim), tokens, tokens,
        case.maybe(case.batch, heads, key_dim, value_dim),
    )  # fmt: skip
    log_decay = -log_decay.abs() * case.pick.choice([0.01, 1, 30])
    inputs = [query, leaf(F.normalize(key, dim=-1)), value, leaf(log_decay), leaf(beta.sigmoid()), state]
    compare(partial(delta_kernel, case), partial(delta_recurrence, case), inputs, seed)


def test_gated_delta_rule_on_one_repeated_key_and_after_a_steep_decay():
    """A power series for the inverse fails the first, and a difference of running sums the second."""
    case = Request(0)
    case.seq, case.chunk_size, case.ids = 64, 64, torch.zeros(1, 64)
    query, value = leaves(torch.float32, (1, 64, 1, 4), (1, 64, 1, 4))
    key, beta = torch.full_like(query, 0.5), torch.ones(1, 64, 1, device=DEVICE)
    log_decay = torch.tensor([-1e5] + [-0.01] * 63, device=DEVICE).view(1, 64, 1)
    for strength in (1, 0.1):
        inputs = [query, leaf(key), value, leaf(log_decay), leaf(beta * strength), None]
        compare(partial(delta_kernel, case), partial(delta_recurrence, case), inputs, strength)


def scan_recurrence(case, x, dt, A, B, C, D, gate, state):
    heads, outputs = len(A), []
    B, C = (part.repeat_interleave(heads // part.size(2), 2) for part in (B, C))
    if state is None:
        state = x.new_zeros(len(x), heads, x.size(3), B.size(3))
    for t in range(case.seq):
        state = state * (dt[:, t] * A).exp()[..., None, None] * case.continues(t)
        state = state + torch.einsum("bh,bhp,bhn->bhpn", dt[:, t], x[:, t], B[:, t])
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, C[:, t]))
    output = torch.stack(outputs, 1) + (0 if D is None else x * D.reshape(heads, -1))
    return joined(output if gate is None else output * gate * gate.sigmoid(), state)


@pytest.mark.parametrize("seed", SEEDS)
def test_selective_scan(seed):
    case = Request(seed)
    groups, per_group, head_dim, state_dim = (case.pick.randint(1, 3) for _ in range(4))
    heads, tokens = groups * per_group, (case.batch, case.seq)
    x, dt, A, *others = leaves(
        case.dtype, (*tokens, heads, head_dim), (*tokens, heads), (heads,), (*tokens, groups, state_dim),
        (*tokens, groups, state_dim), case.pick.choice([None, (heads,), (heads, head_dim)]),
        case.maybe(*tokens, heads, head_dim), case.maybe(case.batch, heads, head_dim, state_dim),
    )  # fmt: skip
    inputs = [x, leaf(dt.abs()), leaf(-A.abs() * case.pick.choice([0.01, 1, 30])), *others]

    def kernel(*parts):
        return joined(*recurrent.selective_scan(*parts, case.seq_idx, case.chunk_size))

    compare(kernel, partial(scan_recurrence, case), inputs, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution_and_norms(seed):
    case = Request(seed)
    width, switch, group_size = case.pick.randint(1, 5), case.pick.random() < 0.5, case.pick.choice([None, 3])
    shape = case.batch, case.seq, 6
    x, taps, bias, weight, gate = leaves(case.dtype, shape, (6, width), case.maybe(6), (6,), case.maybe(*shape))

    def convolution(x, taps, bias):
        runs = zip(x, (ids.unique_consecutive(return_counts=True)[1].tolist() for ids in case.ids), strict=True)
        pieces = [piece for row, lengths in runs for piece in row.split(lengths)]
        pieces = [F.conv1d(F.pad(piece.T, (width - 1, 0)), taps[:, None], bias, groups=6).T for piece in pieces]
        return (F.silu if switch else torch.clone)(torch.cat(pieces).view(shape))

    def norm(x, weight, gate):
        factor, size = 1 if gate is None else F.silu(gate), group_size or 6
        groups = (x if switch else x * factor).unflatten(-1, (-1, size))
        return F.rms_norm(groups, [size], eps=0.1).flatten(-2) * weight * (factor if switch else 1)

    compare(partial(recurrent.causal_conv1d, seq_idx=case.seq_idx, silu=switch), convolution, [x, taps, bias], seed)
    kernel = partial(recurrent.gated_rms_norm, eps=0.1, group_size=group_size, norm_before_gate=switch)
    compare(kernel, norm, [x, weight, gate], seed)
    compare(recurrent.l2_norm, lambda x: F.rms_norm(x, [6], eps=1e-6 / 6) / 6**0.5, [x], seed)


def test_only_the_inputs_are_kept_for_backward():
    inputs = leaves(torch.float32, *[(1, 128, 2, 8)] * 3, *[(1, 128, 2)] * 2)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda x: x):
        recurrent.gated_delta_rule(*inputs, 1.0)
    assert sum(kept) == sum(part.numel() for part in inputs)
