"""What the fake itself promises: values or an error, true counts, and the cards that it can pose as."""

import base64
import hashlib
import sys
from importlib import metadata

import pytest
import torch
import torch.nn.functional as F

import fake_cann
from fake_cann import build
from support import ROOT, execute

inside = pytest.mark.patched
pytestmark = pytest.mark.usefixtures("fake_npu")


@inside
def test_an_operator_with_no_values_is_an_error():
    with pytest.raises(RuntimeError, match="no values for the kernel aclnnGelu"):
        torch.ops.npu.npu_gelu(torch.ones(2).cuda())
    with pytest.raises(RuntimeError, match="out of bounds"):  # only CANN itself would notice
        torch.ones(2).cuda().gather(0, torch.tensor([2]).cuda())


@inside
def test_gradients_whose_operators_differ_from_the_cpus():
    torch.manual_seed(0)
    for function, shapes in (
        (F.logsigmoid, [(2, 3)]),
        (torch.matmul, [(2, 3, 4, 5), (1, 3, 5, 6)]),
        (torch.matmul, [(3, 4, 5), (2, 1, 5, 6)]),
        (torch.matmul, [(2, 4, 5), (5, 6)]),
    ):
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        found = torch.autograd.grad(function(*(x.cuda() for x in inputs)).square().sum(), inputs)
        torch.testing.assert_close(found, torch.autograd.grad(function(*inputs).square().sum(), inputs))


@inside
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}], ids=["plain", "bidirectional"])
def test_an_lstm_gives_the_cpus_values_and_gradients(options):
    def step(device):
        torch.manual_seed(0)
        lstm = torch.nn.LSTM(5, 4, num_layers=2, **options).to(device)
        output, (hidden, cell) = lstm(torch.randn(3, 2, 5).to(device))
        (output.square().sum() + hidden.sum() + cell.square().sum()).backward()
        return [output, hidden, cell, *(weight.grad for weight in lstm.parameters())]

    torch.testing.assert_close(step("cuda"), step("cpu"), check_device=False)


@inside
def test_one_hot_has_values():
    assert F.one_hot(torch.tensor([2, 0]).cuda(), 3).tolist() == [[0, 0, 1], [1, 0, 0]]


@inside
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [1, 127, 1000])
def test_dropouts_backward_uses_its_mask(dtype, size):
    for drop in (F.dropout, torch.dropout, lambda x, p, train: torch.native_dropout(x, p, train)[0]):
        x = torch.ones(size, 3, dtype=dtype).cuda().T.requires_grad_()
        output = drop(x, 0.75, True)
        output.backward(torch.ones_like(output))
        assert torch.equal(x.grad, output) and set(output.flatten().tolist()) <= {0, 4}
        assert size < 1000 or 650 < output.count_nonzero() < 850


@inside
def test_attentions_backward_repeats_its_dropout():
    zeros, value = torch.zeros(1, 2, 16, 16).cuda(), torch.eye(16).repeat(1, 2, 1, 1).cuda().requires_grad_()
    for attend in (
        lambda: torch.ops.npu.npu_fusion_attention(zeros, zeros, value, 2, "BNSD", keep_prob=0.5)[0],
        lambda: F.scaled_dot_product_attention(zeros, zeros, value, dropout_p=0.5),
    ):
        weights, other = attend(), attend()
        assert torch.equal(torch.autograd.grad(weights, value, value.detach())[0], weights.mT)
        assert not torch.equal(weights, other) and 200 < weights.count_nonzero() < 312


@inside
def test_counts():
    x = torch.arange(4.0).cuda()
    for action, syncs, launches in (
        (lambda: (x + x).view(2, 2).T, 0, 1),
        (lambda: x[0].item(), 1, 0),
        (x.cpu, 1, 0),
        (lambda: torch.tensor([1.0], device="cuda"), 1, 0),
        (lambda: x.to("cpu", non_blocking=True), 0, 0),
        (x.nonzero, 1, 1),
        (torch.cuda.synchronize, 1, 0),
    ):
        with fake_cann.counting() as counts:
            action()
        assert (counts.syncs, counts.launches) == (syncs, launches), action
    with fake_cann.counting() as counts:
        assert x[x > 1].shape == (2,)
    assert counts.syncs >= 1 and counts.operators == {"gt": 1, "index": 1}


@pytest.mark.patched(env={"FAKE_NPU_HOST_RANDOM": 1}, library="torch")
def test_a_card_that_draws_from_the_hosts_generator():
    def draws(device):
        torch.manual_seed(3)
        weights = torch.rand(4, 9, device=device)
        return [weights, torch.multinomial(weights, 1), torch.randn(5), torch.randint(9, (7,), device=device)]

    torch.testing.assert_close(draws("cuda"), draws("cpu"), check_device=False, rtol=0, atol=0)


POSING = {"FAKE_NPU_SATURATES": 1, "FAKE_NPU_CANN": "8.3.RC1", "FAKE_NPU_COUNT": 2}


@pytest.mark.patched(env=POSING, library="torch")
def test_a_card_that_turns_nan_into_zero():
    x = torch.tensor([torch.nan, torch.inf, 1]).cuda()
    assert (x * 2).tolist() == [0, torch.finfo().max, 2] and x.cpu()[0].isnan()


@pytest.mark.patched(env=POSING, library="torch")
def test_an_older_cann_and_fewer_cards():
    import torch_npu

    assert (torch_npu.utils.get_cann_version(), torch.cuda.device_count()) == ("8.3.RC1", 2)


def test_the_documented_command_needs_no_autopatch_and_leaves_the_wheel_as_it_is(project):
    script = "import torch_npu, torch; print(torch.ones(2).npu().sum().item(), torch_npu.__file__)"
    result = execute([ROOT / "tools/fake-npu", "python", "-c", script], project.folder, {"PYTHON": sys.executable})
    assert result.words == ["2.0", str(build.wheel() / "torch_npu/__init__.py")]
    (wheel,) = metadata.distributions(name="torch-npu", path=[str(build.wheel())])
    for file in (file for file in wheel.files if file.hash and file.parts[0] == "torch_npu"):
        digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
        assert base64.urlsafe_b64encode(digest).rstrip(b"=").decode() == file.hash.value, file


@inside
def test_torch_compile_does_not_trace_the_fakes_kernels():
    untraced = torch.compiler.disable(lambda x: x.sin(), recursive=False)
    graphs = []

    def record(graph, _inputs):
        graphs.append(graph)
        return graph

    x = torch.zeros(2).cuda()
    assert torch.compile(lambda x: untraced(x) + 1, backend=record)(x).tolist() == [1, 1]
    assert len(graphs) == 1
