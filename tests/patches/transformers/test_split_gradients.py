"""Under --cp, whatever a layer does to its tokens and however its gradients are read: stock's numbers, or a refusal."""

import random
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import autopatch
from autopatch.parallel import random as generators
from stock import tiny_model, token_ids, unpatched

pytestmark = [
    pytest.mark.needs("transformers>=4.57"),
    pytest.mark.patched(ranks=2, options=["--cp=2"]),
    pytest.mark.xdist_group("split in two"),
]
WIDTH, SEEDS = 32, 48
DRAWS = ["embedding dropout", "layerdrop"]


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))


def positions(x):
    return torch.arange(x.size(1))[:, None]


def with_capacity(part, x):
    """Each expert takes its first 5 tokens."""
    chosen = F.one_hot(x[..., :2].argmax(-1), 2)
    return x * (chosen * (chosen.cumsum(1) <= 5)).sum(-1, keepdim=True)


def two_experts(part, x):
    flat = x.flatten(0, 1)
    result = torch.zeros_like(flat)
    for number, expert in enumerate((part.linear, part.other)):
        (rows,) = torch.where(flat[:, :2].argmax(-1) == number)
        result = result.index_add(0, rows, expert(flat[rows]))
    return result.view_as(x)


def keep_mean(part, x):
    part.mean = 0.5 * part.mean + x.detach().mean((0, 1))
    return x * 0


def count_tokens(part, x):
    part.seen += x.size(1)
    return x * 0


PER_TOKEN = {
    "linear": lambda part, x: part.linear(x),
    "gate": lambda part, x: x * part.linear(x).sigmoid(),
    "norm": lambda part, x: F.layer_norm(x, (WIDTH,), part.linear.bias),
    "softmax": lambda part, x: x.softmax(-1),
    "roll features": lambda part, x: x.roll(1, -1).flip(-1).cumsum(-1) / 8,
    "heads": lambda part, x: x.unflatten(-1, (4, 8)).transpose(1, 2).tanh().transpose(1, 2).flatten(2),
    "flat": lambda part, x: (x.reshape(-1, WIDTH) @ part.linear.weight).view_as(x),
    "top": lambda part, x: torch.zeros_like(x).scatter(-1, x.topk(4).indices, x.topk(4).values),
    "einsum": lambda part, x: torch.einsum("bth,hk->btk", x, part.linear.weight),
    "outside": lambda part, x: x * part.outside[0],
    "computed outside": lambda part, x: x * part.outside[1],
}
MIXING = {
    "mean": lambda part, x: x.mean(1, keepdim=True),
    "faint mean": lambda part, x: 1e-3 * x.mean(1, keepdim=True),
    "shift": lambda part, x: F.pad(x, (0, 0, 1, -1)),
    "roll": lambda part, x: x.roll(1, 1),
    "cumsum": lambda part, x: x.cumsum(1) / 8,
    "first token": lambda part, x: x[:, :1],
    "convolution of zeros": lambda part, x: part.convolution(x.mT).mT,
    "without nan": lambda part, x: x.nan_to_num().flip(1),
    "detached maximum": lambda part, x: x / x.detach().abs().max(),
    "host maximum": lambda part, x: x / x.abs().max().item(),
    "softmax over tokens": lambda part, x: x.softmax(1),
    "sort": lambda part, x: x.sort(1).values,
    "gram": lambda part, x: (x @ x.mT).tanh() @ x / 20,
    "batch norm": lambda part, x: F.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x),
    "length": lambda part, x: x * 10 / x.size(1),
    "long only": lambda part, x: x if x.size(1) > 20 else -x,
    "relative position": lambda part, x: (positions(x) / x.size(1)).sin(),
    "table": lambda part, x: part.linear.weight[: x.size(1)],
    "capacity": with_capacity,
    "experts": two_experts,  # these do not mix tokens, but only a library is trusted to pick them
    "attribute": keep_mean,
    "buffer": count_tokens,
}


class Part(nn.Module):
    def __init__(self, function, outside):
        super().__init__()
        self.function, self.outside, self.mean = function, outside, torch.zeros(WIDTH)
        self.linear, self.other = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        nn.init.zeros_(self.convolution.weight)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return x + self.function(self, x)


class Trial:
    """A Llama with these parts before the MLP of each layer."""

    def __init__(self, *layers):
        self.model = tiny_model()
        leaf = torch.linspace(0.1, 1, WIDTH).requires_grad_()
        self.outside = [leaf, None]
        for layer, names in zip(self.model.model.layers, layers, strict=True):
            layer.mlp = nn.Sequential(*(Part({**PER_TOKEN, **MIXING}[name], self.outside) for name in names), layer.mlp)
        self.leaves = [*self.model.parameters(), leaf]

    def loss(self, call=None, tokens=25):
        self.outside[1] = self.outside[0].sin()
        ids = token_ids(tokens=tokens)
        return (call or self.model)(input_ids=ids, labels=ids).loss

    def gradients(self):
        return [None if leaf.grad is None else leaf.grad.clone() for leaf in self.leaves]

    def state(self):
        return [(part.mean, part.seen) for part in self.model.modules() if isinstance(part, Part)]

    def wrapped(self):
        """With stock code, both ranks have the same gradients, so DDP's mean is one rank's."""
        return DistributedDataParallel(self.model, find_unused_parameters=True, broadcast_buffers=False)


def by_backward(trial):
    (loss := trial.loss()).backward()
    return loss, trial.gradients()


def by_grad(trial, call=None):
    return torch.autograd.grad(trial.loss(call), trial.leaves, allow_unused=True)


def by_functional_call(trial):
    doubled = {name: value * 1.1 for name, value in trial.model.named_parameters()}
    trial.loss(lambda **inputs: torch.func.functional_call(trial.model, doubled, (), inputs)).backward()
    return trial.gradients()


def by_hooks(trial, wraps=False):
    seen, call = {}, trial.wrapped() if wraps else None
    for number, leaf in enumerate(trial.leaves):
        leaf.register_hook(lambda x, number=number: None if x is None else seen.setdefault(number, x.clone()).tanh())
    trial.loss(call).backward()
    return seen, trial.gradients()


def by_ddp(trial):
    ddp, results = trial.wrapped(), []
    for tokens, context in ((25, ddp.no_sync), (22, nullcontext), (25, nullcontext)):
        with context():
            trial.loss(ddp, tokens).backward()
        results.append(trial.gradients())
    return results


def by_unfreezing(trial):
    trial.model.model.layers[1].requires_grad_(False)
    ddp = trial.wrapped()
    trial.model.requires_grad_(True)
    trial.loss(ddp).backward()
    return trial.gradients()


def by_checkpointing(trial, is_reentrant):
    trial.model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return by_backward(trial)


def by_two_calls(trial):
    (trial.loss() * trial.loss(tokens=19)).backward()
    return trial.gradients()


def by_two_backwards(trial):
    loss = trial.loss()
    loss.backward(retain_graph=True, inputs=trial.leaves[1:5])
    loss.backward()
    return trial.gradients()


PATHS = {
    "backward": by_backward,
    "grad": by_grad,
    "grad through ddp": lambda trial: by_grad(trial, trial.wrapped()),
    "functional_call": by_functional_call,
    "hooks": by_hooks,
    "hooks under ddp": partial(by_hooks, wraps=True),
    "ddp": by_ddp,
    "unfrozen": by_unfreezing,
    "checkpoint": partial(by_checkpointing, is_reentrant=False),
    "reentrant": partial(by_checkpointing, is_reentrant=True),
    "two calls": by_two_calls,
    "two backwards": by_two_backwards,
}


def drawn(seed):
    pick = random.Random(seed)
    layers = [pick.choices(list(PER_TOKEN), k=pick.randint(1, 3)) for _ in range(2)]
    for names in layers:
        if pick.random() < 0.35:
            names.insert(pick.randint(0, len(names)), pick.choice(list(MIXING)))
    path = list(PATHS)[seed % len(PATHS)]
    if path == "reentrant":  # stock cannot run backward twice through what was computed outside
        layers = [[name.removeprefix("computed ") for name in names] for names in layers]
    return *map(tuple, layers), path


PROGRAMS = [
    *(((name,), ("linear",), "backward") for name in MIXING),
    *map(drawn, range(SEEDS)),
]


def run(first, second, path):
    trial = Trial(first, second)
    return PATHS[path](trial), trial.state()


@pytest.fixture(scope="module")
def expected(group):
    with unpatched():
        return {program: run(*program) for program in PROGRAMS}


def split_calls():
    entries = [entry for entry in autopatch.status()["layers"] if entry["layer"] == "LlamaDecoderLayer"]
    return sum(entry["fused"] for entry in entries if entry["rule"] == "context-parallel-transformers.split")


@pytest.mark.parametrize("program", PROGRAMS, ids=str)
def test_random_layers_by_random_paths(expected, program):
    before = split_calls()
    assert_close(run(*program), expected[program], rtol=2e-4, atol=2e-5)
    has_plain_layer = any(not MIXING.keys() & set(names) for names in program[:2])
    assert (split_calls() > before) == has_plain_layer


def changes():
    def forward(trial):
        part = trial.model.model.layers[0].mlp[0]
        part.forward = lambda x: x + x.mean(1, keepdim=True)

    def function(trial):
        trial.model.model.layers[0].mlp[0].function = MIXING["roll"]

    def module(trial):
        trial.model.model.layers[0].mlp[0] = Part(MIXING["cumsum"], None)

    def hook(trial):
        trial.model.model.layers[0].mlp.register_forward_hook(lambda _module, _args, x: x.flip(1))

    return {change.__name__: change for change in (forward, function, module, hook)}


def steps_around(change):
    trial = Trial(["linear"], ["gate"])
    first = by_backward(trial)
    changes()[change](trial)
    return first, by_backward(trial)


def step_that_draws(kind, seed):
    if kind == "layerdrop":
        model = tiny_model("opt", layerdrop=0.4, dropout=0.0, ffn_dim=48, num_hidden_layers=6)
    else:
        model = tiny_model("gpt2", embd_pdrop=0.5, attn_pdrop=0.0, resid_pdrop=0.0)
        model.transformer.wte.register_forward_hook(lambda *_: None)  # which keeps the embeddings whole
    torch.manual_seed(seed)
    model(input_ids=token_ids(), labels=token_ids()).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.fixture(scope="module")
def wanted(group):
    """All at once, as it takes a second to apply the rules again."""
    with unpatched():
        torch.manual_seed(0)
        seed = generators.state(torch.device("cpu"))
        drawing = {kind: step_that_draws(kind, seed) for kind in DRAWS}
        return {**drawing, **{change: steps_around(change) for change in changes()}}


@pytest.mark.parametrize("change", changes())
def test_a_layer_is_proven_anew_after_a_change(wanted, change):
    assert_close(steps_around(change), wanted[change], rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("kind", DRAWS)
def test_draws_before_the_split_with_a_seed_for_each_rank(wanted, kind):
    """The ranks must train on one draw, whose seed comes from rank 0's generator."""
    assert_close(step_that_draws(kind, dist.get_rank()), wanted[kind], rtol=2e-4, atol=2e-5)


def test_second_derivatives_are_refused():
    trial = Trial(["linear"], ["linear"])
    with pytest.raises(autopatch.AutopatchError, match="use_cache=True"):
        torch.autograd.grad(trial.loss(), trial.leaves[:3], create_graph=True)


def test_backward_on_one_rank_is_an_error_and_no_hang():
    trial = Trial(["linear"], ["linear"])
    loss = trial.loss()
    if dist.get_rank() == 0:
        with pytest.raises(autopatch.AutopatchError, match="not all of them run backward"):
            loss.backward()
    trial.loss().backward()
    dist.barrier()  # rank 1 is a call ahead until it waits here


def test_a_gather_of_features_is_warned_of():
    dist.all_gather([torch.zeros(2, 3) for _ in range(2)], torch.ones(2, 3))
    assert any("all_gather at" in text and __file__ in text for text in autopatch.status()["warnings"])


def test_the_group_has_the_timeout_of_the_script():
    from autopatch.patches import cp_group

    assert cp_group.group()._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=90)
