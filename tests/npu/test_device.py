"""What a script written for CUDA can count on, on an NPU. Each test holds for a real card and for the fake."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("npu")]


def test_tensors_arrive_with_their_values():
    x = torch.arange(6.0).view(2, 3)
    for moved in (x.cuda(), x.to("cuda:0"), x.to(0), torch.tensor(x.tolist(), device="cuda")):
        assert str(moved.device) == "npu:0" and moved.is_cuda and moved.type() == "torch.cuda.FloatTensor"
        assert torch.equal((moved @ moved.T).cpu(), x @ x.T)
    assert not x.is_cuda and x.type() == "torch.FloatTensor"


def test_moving_copies_and_a_view_does_not():
    x = torch.zeros(4)
    moved = x.cuda()
    snapshot = moved.cpu()
    moved[1::2].add_(1)
    assert moved.tolist() == [0, 1, 0, 1] and not x.any() and not snapshot.any()


def test_stray_cpu_operands_raise():
    class Stray(torch.autograd.Function):
        forward = staticmethod(lambda _context, x: x.clone())
        backward = staticmethod(lambda _context, upstream: upstream * torch.ones(2, 2))

    x, host = torch.ones(2, 2, device="cuda", requires_grad=True), torch.ones(2, 2)
    for mixed in (
        lambda: x + host,
        lambda: host @ x,
        lambda: torch.cat([x, host]),
        lambda: F.embedding(host.long(), x),
        lambda: x.masked_fill(host.bool(), 0),
        lambda: torch.zeros(()).add_(x.sum()),
        lambda: Stray.apply(x).sum().backward(),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match="device"):
            mixed()
    assert (x[torch.tensor([1])] * torch.tensor(2.0)).tolist() == [[2, 2]]  # indices and scalars may stay


def test_the_current_device():
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        assert torch.cuda.current_device() == torch.ones(1).cuda().device.index == last
    torch.cuda.synchronize(f"cuda:{last}")
    assert torch.cuda.current_device() == 0


def test_the_device_has_its_own_random_stream():
    torch.cuda.manual_seed_all(5)
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (F.dropout(torch.ones(999, device="cuda"), 0.25) for _ in range(2))
    assert not torch.equal(first, second) and 200 < (first == 0).sum() < 300 and first.max().item() > 1.33
    assert torch.equal(host, torch.get_rng_state()) and torch.cuda.default_generators[0].initial_seed() == 5
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(torch.ones(999, device="cuda"), 0.25), first)
    drawn = [torch.rand(9, device="cuda", generator=torch.Generator("cuda").manual_seed(n)) for n in (1, 1, 2)]
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])


def test_recomputing_repeats_the_dropout():
    x = torch.ones(99, device="cuda", requires_grad=True)
    output = checkpoint(F.dropout, x, use_reentrant=False)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def test_autocast_and_the_scaler():
    layer, x, scaler = torch.nn.Linear(4, 4).cuda(), torch.ones(2, 4, device="cuda"), torch.amp.GradScaler(init_scale=8)
    optimizer = torch.optim.SGD(layer.parameters(), 1.0)
    with torch.autocast("cuda"):
        output = layer(x)
        assert (output.dtype, output.sum().dtype) == (torch.float16, torch.float32)
        assert F.linear(x.cpu(), x.cpu()).dtype == torch.float32
    with torch.autocast("cuda", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    scaler.scale(output.sum()).backward()
    assert layer.bias.grad.tolist() == [16] * 4
    scaler.step(optimizer)
    scaler.update()
    assert layer.bias.grad.tolist() == [2] * 4


def test_tied_weights_survive_moving_copying_and_saving():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    model[1].weight = model[0].weight
    values, file = model[0].weight.tolist(), io.BytesIO()
    torch.save(model.to("cuda"), file)
    loaded = [torch.load(io.BytesIO(file.getvalue()), where, weights_only=False) for where in (None, "cuda", "cpu")]
    for one, kind in zip([model, copy.deepcopy(model), *loaded], ["npu"] * 4 + ["cpu"], strict=True):
        assert one[0].weight is one[1].weight and one[0].weight.device.type == kind
        assert one[0].weight.tolist() == values
        assert (one[0].weight.data_ptr() == model[0].weight.data_ptr()) == (one is model)


def test_pinned_memory_streams_and_events():
    (batch,) = torch.utils.data.DataLoader(torch.arange(4), 4, pin_memory=True)
    assert batch.is_pinned() and not torch.arange(4).is_pinned()
    side, done = torch.cuda.Stream(), torch.cuda.Event()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        back = batch.cuda(non_blocking=True).to("cpu", non_blocking=True)
    torch.cuda.current_stream().wait_event(side.record_event(done))
    done.synchronize()
    assert back.tolist() == [0, 1, 2, 3] and torch.cuda.current_stream() == torch.cuda.default_stream() != side


def test_memory_is_counted_and_a_storage_can_be_freed():
    before, x = torch.cuda.memory_allocated(), torch.ones(2**18, device="cuda")
    assert torch.cuda.memory_allocated() >= before + 2**20
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() < before + 2**20
    x.untyped_storage().resize_(2**20)
    assert x.fill_(2).sum() == 2**19


def test_operators_agree_with_the_cpu():
    x = torch.randn(2, 4, 6, 8, generator=torch.Generator().manual_seed(0))
    for function in (
        lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
        lambda x: F.layer_norm(x, [8]),
        lambda x: F.conv2d(x, x[:, :, :2, :2]),
        lambda x: x[x > 0],
        lambda x: x.topk(2).values,
    ):
        results = []
        for leaf in (x.clone().requires_grad_(), x.cuda().requires_grad_()):
            output = function(leaf)
            results.append([output.cpu(), torch.autograd.grad(output.sin().sum(), leaf)[0].cpu()])
        assert_close(*results, atol=1e-3, rtol=1e-3)
    counts = torch.histc(torch.tensor([0, 2, 2], dtype=torch.int32, device="cuda"), 3, 0, 2)
    assert counts.tolist() == [1, 0, 2] and counts.dtype == torch.int32


def test_a_wrapper_subclass():
    class Wrapper(torch.Tensor):
        def __new__(cls, inner):
            self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
            self.inner = inner
            return self

        @classmethod
        def __torch_dispatch__(cls, operator, _types, args, kwargs=None):
            return operator(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **kwargs or {})

    wrapper = Wrapper(torch.ones(2, device="cuda"))
    assert wrapper.device.type == "npu" and (wrapper + wrapper.inner).tolist() == [2, 2]
