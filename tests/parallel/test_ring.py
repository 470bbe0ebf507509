"""Ring attention on real ranks, alone and around Ulysses, against float64 attention on one."""

import itertools
import os
import random
import weakref
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from autopatch.kernels.attention import AttentionOptions, Packing, padding, partial
from autopatch.kernels.memory import graph
from autopatch.parallel import ring, spans
from autopatch.parallel.split import Split, even_ranges
from autopatch.parallel.ulysses import Exchange, consecutive

pytestmark = pytest.mark.patched(ranks=4)
RANK = int(os.environ.get("RANK", 0))
CAUSAL = AttentionOptions(0.4, right=0)
SHAPES = [(2, 2), (3, 3), pytest.param(4, 4, marks=pytest.mark.slow), (4, 2)]  # ranks, and the size of the ring


@pytest.fixture(scope="module")
def groups():
    """Returns the groups of the last 2, 3 and 4 ranks that this rank is in. Their ranks are not the job's."""
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", timeout=timeout)
    made = {ranks: dist.new_group(list(range(4 - ranks, 4)), timeout=timeout) for ranks in (2, 3, 4)}
    yield {ranks: group for ranks, group in made.items() if 4 - ranks <= RANK}
    dist.barrier()
    dist.destroy_process_group()


def formula(query, key, value, options, packing=None):
    """Attention on whole [seq, batch, heads, head_dim] tensors."""
    total, batch, heads, _ = query.shape
    key, value = (part.repeat_interleave(heads // key.size(2), 2) for part in (key, value))
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) * options.scale
    back = torch.arange(total)[:, None] - torch.arange(total)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.alibi_slopes is not None:
        scores = scores - options.alibi_slopes[:, :, None, None] * back.abs()
    if options.bias is not None:
        scores = scores + options.bias
    left, right = (total if side is None else side for side in (options.left, options.right))
    hidden = (back > left) | (-back > right)
    if options.attn_mask is not None:
        hidden = hidden | options.attn_mask
    if packing is not None:
        numbers = torch.zeros(batch * total)
        for number, (start, length) in enumerate(zip(*packing, strict=True), 1):
            numbers[start : start + length] = number
        numbers = numbers.view(batch, 1, total, 1)
        hidden = hidden | (numbers != numbers.mT) | (numbers == 0)
    weights = scores.exp().masked_fill(hidden, 0)
    sums = weights.sum(-1, keepdim=True) + (0 if options.sinks is None else options.sinks.exp()[:, None, None])
    return torch.einsum("bhqk,kbhd->qbhd", weights / sums.masked_fill(sums == 0, 1), value)


def shards(total, ranks):
    return [[span] for span in even_ranges(total, ranks)]


def zigzag(total, ranks):
    chunks = even_ranges(total, 2 * ranks)
    return [[chunks[rank], chunks[-1 - rank]] for rank in range(ranks)]


def scattered(rng, total, ranks):
    pieces = even_ranges(total, 3 * ranks)
    rng.shuffle(pieces)
    return [pieces[rank::ranks] for rank in range(ranks)]


def inputs(total, batch=1, heads=2, key_heads=1, width=4, value_width=4, dtype=torch.float64):
    shapes = [(heads, width), (key_heads, width), (key_heads, value_width)]
    return [torch.randn(total, batch, *shape).to(dtype).requires_grad_() for shape in shapes]


def random_packing(rng, batch, total):
    starts, lengths = [], []
    for row in range(batch):
        edges = sorted([0, total, *rng.choices(range(total), k=rng.randint(0, 4))])
        for start, stop in itertools.pairwise(edges):
            starts.append(row * total + start)
            lengths.append(stop - start if rng.random() < 0.8 else rng.randint(0, stop - start))
    return Packing(starts, lengths)


def random_case(rng):
    total, batch, key_heads = rng.choice([rng.randint(1, 8), rng.randint(9, 60)]), rng.randint(1, 3), rng.randint(1, 3)
    heads = key_heads * rng.randint(1, 4)
    tensors = inputs(total, batch, heads, key_heads, rng.randint(1, 5), rng.randint(1, 5))

    def sometimes(make, chance=0.2):
        return make() if rng.random() < chance else None

    def scores():
        return torch.randn(rng.choice([1, batch]), rng.choice([1, heads]), rng.choice([1, total]), total).double()

    def pads():
        ends = torch.tensor([sorted(rng.sample(range(total + 1), 2)) for _ in range(batch)])
        return ((torch.arange(total) < ends[:, :1]) | (torch.arange(total) >= ends[:, 1:]))[:, None, None]

    future = torch.ones(1, 1, total, total, dtype=torch.bool).triu(1)
    options = AttentionOptions(
        rng.uniform(0.2, 1),
        left=sometimes(lambda: rng.randint(0, total), 0.4),
        right=rng.choice([0, 0, None, rng.randint(0, total)]),
        attn_mask=sometimes(rng.choice([pads, pads, lambda: scores() > 0, lambda: future | (scores() > 1)]), 0.5),
        bias=sometimes(lambda: scores().requires_grad_(rng.random() < 0.7)),
        sinks=sometimes(lambda: torch.randn(heads).double().requires_grad_(), 0.3),
        softcap=sometimes(lambda: rng.uniform(0.5, 3)) or 0.0,
        alibi_slopes=sometimes(lambda: torch.rand(rng.choice([1, batch]), heads).double(), 0.1),
    )
    return tensors, options, sometimes(lambda: random_packing(rng, batch, total), 0.3)


def compare(group, positions, attend, tensors, options, packing=None, **tolerances):
    """Checks this rank's output, and the sum over the ranks of each gradient, against the formula."""
    own = [span for span in positions[group.rank()] if span]
    extra = [item for item in (options.sinks, options.bias) if item is not None and item.requires_grad]
    leaves, weights = [*tensors, *extra], torch.randn(*tensors[0].shape[:3], tensors[2].size(3)).double()
    expected = formula(*(part.double() for part in tensors), options, packing)
    gradients = torch.autograd.grad((expected * weights).sum(), leaves)
    output = attend(*(spans.selected(part, own) for part in tensors))
    (output * spans.selected(weights, own)).sum().backward()
    found = torch.cat([leaf.grad.flatten() for leaf in leaves]).double()
    dist.all_reduce(found, group=group)
    torch.testing.assert_close(
        [output.double(), found],
        [spans.selected(expected, own), torch.cat([gradient.flatten() for gradient in gradients]).double()],
        **tolerances,
    )


def by_ring(group, positions, size, options, packing=None, **more):
    return lambda *parts: ring.attend(
        *parts, options, group=group, positions=positions, size=size, packing=packing, **more
    )


def batch_first(attend):
    return lambda *parts: attend(*(part.transpose(0, 1).contiguous().transpose(0, 1) for part in parts))


@pytest.mark.parametrize(("ranks", "size"), SHAPES)
@pytest.mark.parametrize(
    "seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_lengths_heads_masks_and_layouts(groups, monkeypatch, ranks, size, seeds):
    monkeypatch.setattr(padding, "SHORTEST", 20)  # so that some lengths count as long
    for seed in seeds if ranks in groups else ():
        rng = random.Random(f"{ranks} {size} {seed}")
        torch.manual_seed(seed)
        tensors, options, packing = random_case(rng)
        total = len(tensors[0])
        positions = rng.choice([shards(total, ranks), zigzag(total, ranks), scattered(rng, total, ranks)])
        attend = by_ring(groups[ranks], positions, size, options, packing, may_keep_result=rng.random() < 0.7)
        try:
            compare(groups[ranks], positions, rng.choice([attend, batch_first(attend)]), tensors, options, packing)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from None


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(groups, size, is_reentrant):
    torch.manual_seed(0)
    options, positions = replace(CAUSAL, sinks=torch.randn(2).double().requires_grad_()), shards(23, 4)
    attend = by_ring(groups[4], positions, size, options)
    compare(groups[4], positions, lambda *x: checkpoint(attend, *x, use_reentrant=is_reentrant), inputs(23), options)


def test_selective_checkpointing_that_keeps_the_kernels_results(groups):
    def policy(_context, operator, *_args, **_kwargs):
        return CheckpointPolicy.MUST_SAVE if "attention" in str(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    torch.manual_seed(0)
    attend = by_ring(groups[4], positions := shards(23, 4), 2, CAUSAL)
    selective = lambda *x: checkpoint(attend, *x, use_reentrant=False, context_fn=contexts)  # noqa: E731
    compare(groups[4], positions, selective, inputs(23), CAUSAL)


def test_half_precision(groups):
    """Each rank's part of a key's gradient is rounded by itself. Parts reach 8, where a rounding is up to 3e-2."""
    torch.manual_seed(0)
    positions, tensors = shards(200, 4), inputs(200, width=16, value_width=16, dtype=torch.bfloat16)
    atol = 3e-2 if torch.__version__ >= "2.9" else 5e-2  # older releases take another kernel
    compare(groups[4], positions, by_ring(groups[4], positions, 4, CAUSAL), tensors, CAUSAL, atol=atol, rtol=2e-2)


def test_dropout_is_the_same_in_backward(groups):
    """With one-hot values the output is the weights, so the values' gradient shows the mask that backward drew."""
    total, own = 32, even_ranges(32, 4)[RANK]
    torch.manual_seed(0)
    query, key, _ = (spans.selected(part, [own]) for part in inputs(total, heads=1))
    value = torch.eye(total).double()[:, None, None].requires_grad_()
    torch.manual_seed(RANK)
    attend = by_ring(groups[4], shards(total, 4), 4, AttentionOptions(0.4, dropout=0.25))
    weights = attend(query, key, spans.selected(value, [own]))
    grad_output = torch.randn_like(weights)
    weights.backward(grad_output)
    both = torch.stack([value.grad[:, 0, 0], weights.detach()[:, 0, 0].T @ grad_output[:, 0, 0]])
    dropped = (weights == 0).double().mean()
    dist.all_reduce(both), dist.all_reduce(dropped)
    torch.testing.assert_close(*both)
    assert 0.2 < dropped / 4 < 0.3


class Traffic(TorchDispatchMode):
    """Counts the bytes that leave this rank, and finds the largest tensor."""

    def __init__(self):
        super().__init__()
        self.all_to_all = self.passed = self.largest = 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator.overloadpacket is torch.ops.c10d.alltoall_base_:
            self.all_to_all += (sum(args[4]) - args[4][RANK]) * args[1].element_size()
        elif operator.overloadpacket is torch.ops.c10d.send:
            self.passed += args[0][0].nbytes
        output = operator(*args, **kwargs or {})
        if type(output) is torch.Tensor:
            self.largest = max(self.largest, output.untyped_storage().nbytes() // output.element_size())
        return output

    def of_all_ranks(self):
        counts = torch.tensor([self.all_to_all, self.passed])
        dist.all_reduce(counts)
        return counts.tolist()


def by_ulysses(positions):
    def attend(query, key, value):
        split = Split(dist.group.WORLD, tuple(map(spans.count, positions)))
        exchange = Exchange(split, query.size(2), key.size(2), positions=positions)
        parts = [part.movedim(0, 2) for part in exchange.to_heads(query, key, value)]
        output = F.scaled_dot_product_attention(*parts, is_causal=True, scale=CAUSAL.scale, enable_gqa=True)
        return exchange.to_tokens(output.movedim(2, 0), is_saved=True)

    return attend


def test_ulysses_from_any_layout(groups):
    for seed in range(10):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        total, key_heads = rng.randint(1, 30), rng.randint(1, 4)
        positions = rng.choice([zigzag(total, 4), scattered(rng, total, 4)])
        tensors = inputs(total, rng.randint(1, 2), key_heads * rng.randint(1, 4), key_heads)
        compare(
            groups[4],
            positions,
            rng.choice([by_ulysses(positions), batch_first(by_ulysses(positions))]),
            tensors,
            CAUSAL,
        )


def traffic(attend, total, **sizes):
    parts = inputs(total // 4, **sizes)
    with Traffic() as watching:
        attend(*parts).sum().backward()
    return watching


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("layout", [shards, zigzag])
@pytest.mark.parametrize(
    "how", ["plain", *(pytest.param(x, marks=pytest.mark.slow) for x in ("checkpointed", "not causal"))]
)
def test_bytes_sent_follow_the_documented_formulas(groups, size, layout, how):
    total, e, k, v, ranks, width = 48, 8, 6, 4, 4, 4 // size
    positions, options = layout(total, ranks), replace(CAUSAL, right=None if how == "not causal" else 0)
    attend = by_ring(groups[4], positions, size, options) if size > 1 else by_ulysses(positions)
    step = (
        (lambda *x: checkpoint(lambda *y: attend(*y).sin(), *x, use_reentrant=False))
        if how == "checkpointed"
        else attend
    )
    for heads, key_heads in [(8, 4), (8, 1), (4, 2)]:
        found = traffic(step, total, heads=heads, key_heads=key_heads, width=k, value_width=v).of_all_ranks()
        keys = max(key_heads, width) * (k + v)
        moved = 1 - 1 / (ranks if layout is shards and how != "not causal" else width)
        passes = 3 if how == "checkpointed" else 2
        outputs = 3 if how == "checkpointed" or graph.IS_READABLE else 2
        all_to_all = e * moved * (passes * (heads * k + keys) + outputs * heads * v)
        passed = e * (passes + 1) * (size - 1) * keys * (1 if how == "not causal" else 3 / 4)
        assert found == [round(all_to_all * total), round(passed * total)], (heads, key_heads)


def test_only_what_a_window_or_packing_shows_is_sent(groups):
    total, positions, token = 400, shards(400, 4), 8 * 8 * 3  # bytes for a token's key and value in a step
    window = by_ring(groups[4], positions, 4, replace(CAUSAL, left=7))
    assert traffic(window, total).of_all_ranks() == [0, 3 * 7 * token]
    packed = by_ring(groups[4], positions, 4, CAUSAL, Packing.from_edges(range(0, 401, 20)))
    assert traffic(packed, total).of_all_ranks() == [0, 0]


@pytest.mark.needs("torch>=2.9")  # before, the scores of 128 queries at a time are larger than the bound
def test_padding_and_packing_need_no_square_tensor(groups):
    total, positions = 2400, shards(2400, 4)
    padded = replace(CAUSAL, attn_mask=(torch.arange(total) < 100)[None, None, None], shared={})
    for options, packing in [(padded, None), (CAUSAL, Packing.from_edges([0, 1700, total]))]:
        assert traffic(by_ring(groups[4], positions, 4, options, packing), total).largest < 20 * total


def scores_computed(monkeypatch, group, total, size, options, packing=None):
    """Returns for each rank how many scores its kernel calls had in their windows."""
    counts, forward = torch.zeros(group.size()), partial.forward

    def counting(query, key, value, options):
        hidden = options.mask(query.size(2), key.size(2), query.device)
        assert hidden is None or not (hidden.all(2).any() or hidden.all(3).any()), "a row or column is all hidden"
        counts[group.rank()] += query.size(1) * (query.size(2) * key.size(2) - (0 if hidden is None else hidden.sum()))
        return forward(query, key, value, options)

    positions = shards(total, group.size())
    with monkeypatch.context() as patching, torch.no_grad():
        patching.setattr(partial, "forward", counting)
        by_ring(group, positions, size, options, packing)(*inputs(len(positions[group.rank()][0])))
    dist.all_reduce(counts, group=group)
    return counts / 2  # for one head


@pytest.mark.parametrize(("ranks", "size"), SHAPES)
def test_causal_work_is_balanced(groups, monkeypatch, ranks, size):
    if ranks not in groups:
        return
    for total in [*range(1, 10), 96, 101]:
        counts = scores_computed(monkeypatch, groups[ranks], total, size, CAUSAL)
        assert counts.sum() == total * (total + 1) / 2
        # No place has more than the mean and one query's work.
        assert (counts.max() - counts.mean()) * (ranks // size) <= (total if total % (2 * size) else 0), (total, counts)
    counts = scores_computed(monkeypatch, groups[ranks], 600, size, CAUSAL, Packing.from_edges([0, 360, 365, 480, 600]))
    assert counts.max() < 1.04 * counts.mean()


def test_each_message_is_in_flight_during_a_computation(groups, monkeypatch):
    events, post = [], dist.batch_isend_irecv

    class Work:
        def __init__(self, works):
            self.works = works
            events.append(("post", self))

        def wait(self):
            events.append(("wait", self))
            for work in self.works:
                work.wait()

    monkeypatch.setattr(dist, "batch_isend_irecv", lambda operations: [Work(post(operations))])
    for name in ("forward", "backward"):
        kernel = getattr(partial, name)
        monkeypatch.setattr(partial, name, lambda *x, kernel=kernel, **y: events.append("kernel") or kernel(*x, **y))
    for options in (CAUSAL, replace(CAUSAL, right=None)):
        events.clear()
        by_ring(groups[4], shards(64, 4), 4, options)(*inputs(16)).sum().backward()
        works = [event[1] for event in events if event[0] == "post"]
        assert len(works) == 3 * 3
        for work in works:
            assert "kernel" in events[events.index(("post", work)) : events.index(("wait", work))]


class Living(TorchDispatchMode):
    """Finds the bytes that operators have allocated and that are still alive."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        for tensor in output if isinstance(output, tuple) else [output]:
            if isinstance(tensor, torch.Tensor):
                self.storages.add(tensor.untyped_storage())
        return output

    def bytes(self):
        dist.barrier()  # gloo's threads let go of a message a moment after it has arrived
        return sum(storage.nbytes() for storage in self.storages)


@pytest.mark.needs("torch>=2.8")
@pytest.mark.parametrize("size", [1, 2, 4])
def test_backward_needs_only_a_share_of_what_one_rank_saves(groups, size):
    positions, leaves = shards(64, 4), inputs(16, 2, 8, 4)
    attend = by_ring(groups[4], positions, size, CAUSAL) if size > 1 else by_ulysses(positions)
    given = sum(leaf.nbytes for leaf in leaves)
    with Living() as living:
        loss = attend(*(leaf * 2 for leaf in leaves)).square().sum()  # as the projection does, it saves the output
        # The query, key and value, the output, and one number for each query and head.
        assert living.bytes() <= given + leaves[0].nbytes * (1 + 1 / 4) + 16
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(loss, leaves), first)
        del first
        assert living.bytes() <= 16


@pytest.mark.needs("torch>=2.8")
def test_offloading_finds_all_that_a_ring_saves(groups):
    start = graph.position()
    output = by_ring(groups[4], shards(64, 4), 4, CAUSAL)(*inputs(16, heads=3, width=5))
    found = [tuple(slot.tensor.shape[2:]) for slots in graph.since(start, [output]).values() for slot in slots.values()]
    assert sorted(found) == [(1, 4), (1, 5), (3,), (3, 4), (3, 5)]


def test_the_result_may_be_changed_in_place_if_the_caller_says_so(groups):
    for options in (CAUSAL, replace(CAUSAL, right=None)):
        torch.manual_seed(0)
        attend = by_ring(groups[4], shards(16, 4), 4, options, may_keep_result=False)
        compare(groups[4], shards(16, 4), lambda *x, attend=attend: attend(*x).mul_(1), inputs(16), options)


def test_bad_arguments(groups):
    positions = consecutive(Split.even(groups[4], 16))
    for message, size, options, packing, tensors in [
        ("cannot form a ring of 3", 3, CAUSAL, None, inputs(4)),
        ("5 queries", 2, CAUSAL, None, inputs(5)),
        ("does not broadcast", 2, replace(CAUSAL, attn_mask=torch.ones(1, 1, 4, 4).bool()), None, inputs(4)),
        ("negative side", 2, replace(CAUSAL, left=-1), None, inputs(4)),
        ("do not fit in 16", 2, CAUSAL, Packing([0], [17]), inputs(4)),
        ("into the next", 2, CAUSAL, Packing([0], [17]), inputs(4, batch=2)),
    ]:
        with pytest.raises(ValueError, match=message):
            by_ring(groups[4], positions, size, options, packing)(*tensors)
