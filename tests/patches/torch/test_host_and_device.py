"""What torch's documentation says of a host and a GPU, where both are one CPU."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.patched(ranks=2)
RANK = int(os.environ.get("RANK", 0))
TO_DEVICE = {
    "cuda()": lambda x: x.cuda(),
    "name": lambda x: x.to("cuda:0", non_blocking=True),
    "keyword": lambda x: x.to(device="cuda", dtype=x.dtype),
    "index": lambda x: x.to(0),
    "object": lambda x: x.to(torch.device(torch.device("cuda", RANK))),
    "as_tensor": lambda x: torch.as_tensor(x, device="cuda"),
}
TO_HOST = {"cpu()": lambda x: x.cpu(), "name": lambda x: x.to("cpu"), "object": lambda x: x.to(torch.device("cpu"))}


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("nccl")


@pytest.mark.parametrize("way", TO_DEVICE)
def test_a_move_to_the_device_copies_once(way):
    for data in (torch.ones(4), torch.ones(4) * 1, torch.from_numpy(np.ones(4))):
        batch = TO_DEVICE[way](data[:2]).div_(2)
        assert data.sum() == 4 and batch.is_cuda and TO_DEVICE[way](batch) is batch


@pytest.mark.parametrize("way", TO_HOST)
def test_a_move_to_the_host_copies_once(way):
    for weight in (torch.zeros(2, device="cuda"), torch.zeros(2).cuda() * 1):
        snapshot = TO_HOST[way](weight.detach())
        weight += 1
        assert snapshot.sum() == 0 and TO_HOST[way](snapshot) is snapshot
        assert (snapshot.is_cuda, snapshot.get_device(), snapshot.type()) == (False, -1, "torch.FloatTensor")


def test_a_move_to_the_device_of_another_tensor():
    weight, ids = torch.ones(2).cuda(), torch.tensor([5, 0]) + 0
    inputs, labels = ids.to(weight.device), ids.to(weight.device)
    labels[labels == 0] = -100
    assert inputs.tolist() == [5, 0] and weight.to(weight.device) is weight and weight.to(weight.device.type) is weight
    assert all(x.is_cuda for x in (torch.ones(2).to(weight), torch.ones(2).type_as(weight)))
    assert torch.ones(2).type(torch.cuda.FloatTensor).is_cuda


@pytest.mark.parametrize("derive", [lambda x: x.clone().half(), lambda x: x.to(torch.int8).float(), copy.deepcopy])
def test_copies_and_casts_stay_where_they_are(derive):
    on_device = torch.ones(2).cuda()
    assert derive(on_device).is_cuda and not derive(on_device.cpu()).is_cuda
    assert not derive(on_device.cpu().pin_memory()).is_cuda and derive(on_device.cpu()).cuda().is_cuda


def test_where_new_tensors_are():
    assert not torch.ones(1).is_cuda and not torch.zeros_like(torch.ones(1)).is_cuda
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda and not torch.ones(1, device="cpu").is_cuda
    pinned = torch.ones(1).pin_memory()
    assert pinned.is_pinned() and not pinned.is_cuda and pinned.pin_memory() is pinned
    assert torch.empty(1, pin_memory=True).is_pinned() and not torch.ones(1).is_pinned()
    array = np.ones(2)
    torch.as_tensor(array, device="cuda").zero_()
    assert array.sum() == 2 and pickle.loads(pickle.dumps(pinned)) == copy.deepcopy(pinned) == 1


def test_a_state_dict_keeps_its_values_across_a_move_of_its_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = weight = model[0].weight
    first = model.state_dict()
    second = model.to("cuda").cpu().state_dict()
    assert not weight.is_cuda
    nn.init.zeros_(model.cuda()[0].weight)
    assert weight.is_cuda and model[1].weight is weight and first["0.weight"].any() and second["0.weight"].any()


def test_weights_stay_in_the_buffer_of_a_wrapper():
    model = nn.Linear(2, 2)
    nn.utils.vector_to_parameters(
        buffer := nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters()
    )
    model.cuda()
    buffer.zero_()
    assert not model.weight.any()


def test_the_current_device():
    for name in (1, "cuda:1", torch.device("cuda", 1), torch.device("cuda:1"), torch.device(1)):
        torch.cuda.set_device(0)
        with torch.cuda.device(name):
            assert torch.cuda.current_device() == 1
        assert torch.cuda.current_device() == 0
        torch.cuda.set_device(name)
        assert torch.cuda.current_device() == 1


def on_the_host(between=lambda: None):
    loader, results = torch.utils.data.DataLoader(range(9), batch_size=9, shuffle=True), []
    for draw in (lambda: nn.Linear(3, 3).weight, lambda: next(iter(loader)), lambda: torch.randperm(9)) * 2:
        results.append(draw())
        between()
    return results


def on_the_device():
    return torch.randn(40, device="cuda"), F.dropout(torch.ones(40).cuda()), torch.empty(3).cuda().normal_()


def test_the_hosts_stream_does_not_depend_on_the_devices():
    torch.manual_seed(7)
    expected = on_the_host()
    torch.manual_seed(7)
    torch.cuda.manual_seed(7 + RANK)
    assert_close(on_the_host(on_the_device), expected, rtol=0, atol=0)
    assert (torch.initial_seed(), torch.cuda.initial_seed()) == (7, 7 + RANK)


def test_the_devices_stream_is_its_own():
    draws = []
    for between in (lambda: None, on_the_host):
        torch.manual_seed(7)
        torch.cuda.manual_seed_all(7)
        between()
        draws.append(on_the_device())
    assert_close(*draws, rtol=0, atol=0)
    assert not draws[0][0].equal(torch.randn(40, generator=torch.Generator().manual_seed(7)))


@pytest.mark.parametrize("is_apart", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_both_streams_resume_and_fork(is_apart, order):
    torch.manual_seed(1)
    if is_apart:
        torch.cuda.manual_seed(2)
    saved = [(torch.set_rng_state, torch.get_rng_state()), (torch.cuda.set_rng_state, torch.cuda.get_rng_state())]
    with torch.random.fork_rng():
        torch.manual_seed(3)
    expected = on_the_host(on_the_device), on_the_device()
    torch.manual_seed(4)
    for restore, state in saved[::order]:
        restore(state)
    assert_close((on_the_host(on_the_device), on_the_device()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_has_cudas_lists(half):
    wide = torch.rand(4, 4).cuda()
    with torch.autocast("cuda", half):
        x = wide @ wide
        in_float32 = [x.sum(), x.softmax(-1), x.exp(), x**2, 2**x, x.norm(), x.cumsum(0), F.layer_norm(x, (4,))]
        in_half = [x, wide.mv(wide[0]), torch.einsum("ij,jk", wide, wide), x.sum(dtype=half), x.mean(), x[0].dot(x[0])]
        assert {part.dtype for part in (*in_float32, x[0].dot(wide[0]))} == {torch.float32}
        assert {part.dtype for part in in_half} == {half}
        assert (x.long().sum().dtype, x.double().sum().dtype) == (torch.int64, torch.float64)
    assert x.sum().dtype == half


def test_autocast_by_the_name_of_a_tensors_device_also_in_a_checkpoint():
    x = torch.ones(100, 100, device="cuda", requires_grad=True)
    with torch.autocast(x.device.type):
        assert (x @ x).dtype == torch.float16
        total = checkpoint(lambda x: (x @ x).pow(2).sum(), x, use_reentrant=False)
    total.backward()
    assert total == 1e8 and x.grad.unique().tolist() == [40_000]
    with torch.autocast("cpu"):
        assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_back_ends(name):
    x = torch.rand(1, 2, 4, 8).cuda()
    with sdpa_kernel(getattr(SDPBackend, name)):
        assert_close(F.scaled_dot_product_attention(x, x, x), (x @ x.mT / 8**0.5).softmax(-1) @ x)
        assert F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).shape == x.shape


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}], ids=str)
def test_sync_batch_norm_is_batch_norm_over_all_ranks(options):
    whole = (torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0)) + 9).requires_grad_()
    own = slice(2) if RANK else slice(2, 5)
    part, plain = whole[own].detach().cuda().requires_grad_(), nn.BatchNorm1d(3, **options)
    synced = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(3, **options).cuda(), device_ids=[RANK])
    for _ in range(2):
        (expected := plain(whole)).sin().sum().backward()
        (found := synced(part)).sin().sum().backward()
    assert_close(
        (found, part.grad, 2 * synced.module.weight.grad, synced.module.state_dict()),
        (expected[own], whole.grad[own], plain.weight.grad, plain.state_dict()),
        atol=1e-4,
        rtol=1e-4,
    )


def test_transfers_compile_whole():
    def function(x):
        with torch.autocast("cuda", torch.bfloat16):
            y = x.cuda() @ torch.ones(2, 2, device="cuda").to(x.device).type_as(x)
            return y.sum().cpu(), y.is_cuda

    total, is_cuda = torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(2, 2))
    assert (total.item(), total.dtype, is_cuda) == (8, torch.float32, True)
