"""Generated programs give the same on deferred logits as on plain ones: values, gradients and errors."""

import itertools
import multiprocessing
import warnings
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from autopatch.kernels import loss

pytestmark = pytest.mark.patched
SIZE = 4  # of every dimension, so that most methods take the logits
# These give an address, unfilled memory or something of the object itself, or they need another device.
NOT_COMPARABLE = {
    "data_ptr", "const_data_ptr", "storage", "untyped_storage", "new", "new_empty", "new_empty_strided", "resize_",
    "resize_as_", "resize", "cuda", "pin_memory", "backward", "share_memory_", "is_shared", "type", "register_hook",
    "record_stream", "set_", "to_mkldnn", "as_strided", "as_strided_", "is_set_to",
}  # fmt: skip


def other():
    return torch.linspace(0.1, 0.9, SIZE**3).view(SIZE, SIZE, SIZE)


ARGUMENTS = {
    "nothing": lambda: (), "a dimension": lambda: (1,), "two dimensions": lambda: (0, 1), "a number": lambda: (0.5,),
    "a tensor": lambda: (other(),), "two tensors": lambda: (other(), other()), "a dtype": lambda: (torch.float64,),
    "a shape": lambda: ((-1, SIZE),), "a range": lambda: (1, 0, 2), "a mask": lambda: (other() > 0.5, 1.0),
    "an index": lambda: (1, (other() * SIZE).long()),
}  # fmt: skip


def method(name, arguments):
    def call(x):
        return getattr(x, name)(*ARGUMENTS[arguments]())

    call.__name__ = call.__qualname__ = f"{name}({arguments})"
    return call


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0]


def assigned_as_data(x):
    buffer = torch.zeros(1, dtype=x.dtype)
    buffer.data = x
    return buffer


def given_other_data(x):
    x.data = torch.ones(x.shape, dtype=x.dtype)
    return x


def written_through_data(x):
    if not x.is_inference():
        x.data.mul_(2)
    return x


def cross_entropy(x):
    return F.cross_entropy(x.reshape(-1, SIZE), torch.arange(x.numel() // SIZE) % SIZE, reduction="none")


def with_z_loss(x):
    return cross_entropy(x) + x.logsumexp(-1).flatten()


def by_pieces(x):
    return torch.cat([cross_entropy(piece * 2) for piece in x.chunk(3)])


def classes_second(x):
    labels = (torch.arange(x.numel() // SIZE) % (SIZE + 1)).view(len(x), *x.shape[2:])
    return F.cross_entropy(x, labels, ignore_index=SIZE)


def several_losses(x):
    return classes_second(x.movedim(-1, 1)) + cross_entropy(x) + cross_entropy(x[1:]).sum()


def in_inference_mode(x):
    with torch.inference_mode():
        return x[:, :-1].detach().clone()


# What stays deferred, so that a program gets somewhere before it needs the values.
DEFERRING = [
    lambda x: x[:, 1:], lambda x: x.view(-1, SIZE), lambda x: x.contiguous(), lambda x: x.clone(), lambda x: x * 3,
    lambda x: x.double(), lambda x: x.tanh(), lambda x: x.detach(), lambda x: x.data, cross_entropy,
    lambda x: x.transpose(0, 1), lambda x: x.mT, lambda x: x.movedim(-1, 0), lambda x: x.split([1, 3], 1)[1],
    lambda x: x[None].squeeze(0), by_pieces, classes_second, several_losses,
]  # fmt: skip
IDIOMS = [
    Doubling.apply, assigned_as_data, given_other_data, written_through_data, in_inference_mode, torch.as_tensor,
    lambda x: checkpoint(with_z_loss, x, use_reentrant=False), lambda x: checkpoint(with_z_loss, x, use_reentrant=True),
    lambda x: torch.nn.Parameter(x.detach()), lambda x: x.as_subclass(torch.Tensor), lambda x: torch.cat([x, x]),
    lambda x: torch.from_numpy(x.detach().numpy()), lambda x: torch.from_dlpack(x.detach()), lambda x: other().copy_(x),
]  # fmt: skip
MODES = {"training": nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def run(linear, program, mode="training", order=1):
    """The last result, the logits as the program has left them, and gradients. An error gives its type."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((SIZE, SIZE, 3), (SIZE, 3), (SIZE,))]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with MODES[mode]():
                result = logits = linear(*leaves)
                for step in program:
                    result = step(result) if torch.is_tensor(result) else result
            results = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor | int | float)]
            terms = [x for x in results if getattr(x, "requires_grad", False) and x.is_floating_point()]
            for later in reversed(range(order if terms else 0)):
                sum(term.square().sum() for term in terms).backward(create_graph=bool(later))
                terms = [leaf.grad for leaf in leaves if leaf.grad is not None and leaf.grad.requires_grad]
            values = [(x.detach().clone(), x.requires_grad) if torch.is_tensor(x) else x for x in [logits, *results]]
            return [*values, *(None if leaf.grad is None else leaf.grad.detach() for leaf in leaves)]
    except Exception as error:
        return type(error)


@cache
def methods():
    """Each public method of a tensor, with the first two kinds of arguments that it takes."""
    names = [name for name in dir(torch.Tensor) if name[0] != "_" and callable(getattr(torch.Tensor, name))]

    def calls(name):
        candidates = (method(name, arguments) for arguments in ARGUMENTS)
        return itertools.islice((call for call in candidates if type(run(F.linear, [call], "no_grad")) is list), 2)

    return [call for name in names if name not in NOT_COMPARABLE for call in calls(name)]


def assert_same(program, mode="training", order=1):
    expected = run(F.linear, program, mode, order)
    if type(expected) is list:
        found = run(loss.linear, program, mode, order)
        assert type(found) is list, f"{program} raised {found}"
        torch.testing.assert_close(
            found, expected, rtol=2e-3, atol=2e-3, equal_nan=True, msg=lambda x: f"{program} {x}"
        )


@pytest.mark.parametrize("mode", MODES)
def test_every_method_and_idiom(mode):
    assert len(methods()) > 500
    for step in [*methods(), *DEFERRING, *IDIOMS]:
        assert_same([step], mode)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.data(), st.sampled_from(["training", *MODES]), st.sampled_from([1, 2]))
def test_programs(data, mode, order):
    start = data.draw(st.lists(st.sampled_from(DEFERRING), max_size=3))
    rest = data.draw(st.lists(st.sampled_from(IDIOMS) | st.sampled_from(methods()), max_size=2))
    assert_same(start + rest, mode, order)


@pytest.mark.parametrize("last", [cross_entropy, by_pieces, classes_second, several_losses])
def test_each_loss_after_each_deferred_step(last):
    for step in DEFERRING:
        assert_same([step, last])


@pytest.mark.parametrize("fault", [1.01, torch.nan])
def test_a_planted_fault_is_found(fault, monkeypatch):
    linear = loss.linear
    monkeypatch.setattr(loss, "linear", lambda *operands: linear(*operands) * fault)
    with pytest.raises(AssertionError):
        assert_same([cross_entropy])


def test_a_forked_child_reads_them():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    hidden, weight = torch.randn(256, 256), torch.randn(256, 256)
    expected, logits = F.linear(hidden, weight)[0, 0].item(), loss.linear(hidden, weight)
    context = multiprocessing.get_context("fork")
    found = context.Value("d")
    child = context.Process(target=lambda: setattr(found, "value", logits[0, 0].item()))
    child.start()
    child.join(30)
    child.kill()
    torch.set_num_threads(threads)
    assert found.value == pytest.approx(expected, abs=1e-3)
