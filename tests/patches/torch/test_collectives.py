"""Every collective, on every dtype and with every reduction, against Python's arithmetic on the ranks' inputs."""

import functools
import operator
import os

import pytest
import torch
import torch.distributed as dist

import autopatch
import fake_cann

RANKS = 3  # with two, a wrong order or a wrong divisor can give the right result
pytestmark = [pytest.mark.patched(ranks=RANKS), pytest.mark.usefixtures("group")]

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
COMBINE = {
    "SUM": operator.add, "AVG": operator.add, "PRODUCT": operator.mul, "MIN": min, "MAX": max,
    "BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor,
}  # fmt: skip


@pytest.fixture(scope="module")
def group(target):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    yield
    dist.destroy_process_group()


def numbers(rank, dtype, count=2 * RANKS):
    """Each result is exact in its dtype, and would not be in a narrower one."""
    small = torch.randint(0, 3, [count], generator=torch.Generator().manual_seed(rank))
    if dtype == torch.float64:
        return small.double() + 2**-40 * (rank + 1)
    if dtype in (torch.int64, torch.uint64):
        return (small + 2**60 * (rank == 1)).to(dtype)
    return (small * (1 + 2j) if dtype.is_complex else small).to(dtype)


def reduced(name, dtype):
    columns = zip(*(numbers(rank, dtype).tolist() for rank in range(RANKS)), strict=True)
    values = [functools.reduce(COMBINE[name], column) for column in columns]
    if name == "AVG":
        values = [value // RANKS if dtype in INTEGERS else value / RANKS for value in values]
    return torch.tensor(values, dtype=dtype)


def reductions(dtype):
    if dtype in COMPLEX:
        return ["SUM"]
    bitwise = ["BAND", "BOR", "BXOR"] * (dtype not in FLOATS)
    return ["SUM", "PRODUCT", "MIN", "MAX", *bitwise, *["AVG"] * (dtype != torch.bool)]


def assert_same(found, expected):
    assert (found.dtype, found.cpu().tolist()) == (expected.dtype, expected.tolist())


def finish(work, async_op):
    assert (work is not None) == async_op
    assert not async_op or work.wait()


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, *COMPLEX, torch.bool], ids=str)
def test_reductions(dtype, async_op):
    rank = dist.get_rank()
    mine = numbers(rank, dtype)
    for name in reductions(dtype):
        op, expected = getattr(dist.ReduceOp, name), reduced(name, dtype)
        everywhere, on_root, whole, pieces = (
            mine.cuda(),
            mine.cuda(),
            mine.cuda(),
            [x.cuda() for x in mine.chunk(RANKS)],
        )
        of_whole, of_pieces = mine[:2].cuda(), mine[:2].cuda()
        finish(dist.all_reduce(everywhere, op, async_op=async_op), async_op)
        finish(dist.reduce(on_root, 1, op, async_op=async_op), async_op)
        finish(dist.reduce_scatter_tensor(of_whole, whole, op, async_op=async_op), async_op)
        finish(dist.reduce_scatter(of_pieces, pieces, op, async_op=async_op), async_op)
        assert_same(everywhere, expected)
        assert_same(on_root, expected if rank == 1 else mine)
        assert_same(of_whole, expected.chunk(RANKS)[rank])
        assert_same(of_pieces, expected.chunk(RANKS)[rank])
        assert_same(whole, mine)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, *COMPLEX, torch.bool], ids=str)
@pytest.mark.filterwarnings("ignore:HCCL doesn't support gather")
def test_transfers(dtype):
    rank, every = dist.get_rank(), [numbers(rank, dtype) for rank in range(RANKS)]
    mine, mixed = every[rank].cuda(), torch.cat([one.chunk(RANKS)[rank] for one in every])

    def room(count=None, size=2 * RANKS):
        return [room(size=size) for _ in range(count)] if count else torch.zeros(size).to(dtype).cuda()

    dist.broadcast(received := every[rank].cuda(), 2, async_op=True).wait()
    assert_same(received, every[2])
    dist.all_gather(parts := room(RANKS), mine)
    dist.gather(mine, gathered := room(RANKS) if rank == 0 else None)
    dist.all_gather_into_tensor(whole := room(size=2 * RANKS**2), mine)
    for found in filter(None, [parts, gathered, [whole]]):
        assert_same(torch.cat([part.cpu() for part in found]), torch.cat(every))
    dist.scatter(received := room(), [one.cuda() for one in every] if rank == 0 else None)
    assert_same(received, every[rank])
    dist.all_to_all_single(received := room(), mine)
    assert_same(received, mixed)
    dist.all_to_all(parts := room(RANKS, 2), [one.cuda() for one in every[rank].chunk(RANKS)])
    assert_same(torch.cat([part.cpu() for part in parts]), mixed)
    ring = [dist.P2POp(dist.isend, mine, (rank + 1) % RANKS), dist.P2POp(dist.irecv, room(), (rank - 1) % RANKS)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_same(ring[1].tensor, every[rank - 1])
    if rank == 0:
        dist.send(mine, 1)
    elif rank == 1:
        dist.recv(received := room(), 0)
        assert_same(received, every[0])


def test_a_timestamp_keeps_every_digit_and_nan_is_kept(target):
    times = torch.tensor(
        [1.7e9 + dist.get_rank() / 1024, torch.nan if dist.get_rank() == 1 else 0], dtype=torch.float64
    )
    future = dist.all_reduce(times := times.cuda(), dist.ReduceOp.MAX, async_op=True).get_future()
    assert future.wait()[0] is times and times[0].item() == 1.7e9 + 2 / 1024
    assert times[1].isnan() or target.name == "cpu"  # gloo has float64, and NCCL does not promise this


def test_scalars_views_empty_tensors_and_subgroups():
    pair, rank = dist.new_group([0, 2]), dist.get_rank()
    scalar, table = torch.tensor(rank + 0.5, dtype=torch.float64).cuda(), torch.ones(2, 2, dtype=torch.float64).cuda()
    if rank != 1:
        dist.reduce(scalar, 2, group=pair)
    dist.all_reduce(table[:, 1])
    dist.all_reduce(table[:0])
    assert scalar.item() == [0.5, 1.5, 3.0][rank] and table.tolist() == [[1, 3], [1, 3]]


def test_coalesced_calls():
    first, second, part = (numbers(dist.get_rank(), torch.float64).cuda() for _ in range(3))
    with dist._coalescing_manager(async_ops=True) as works:
        dist.all_reduce(first)
        dist.all_reduce(second[:3])
    works.wait()
    with dist._coalescing_manager():
        dist.reduce_scatter_tensor(part[:2], second.new_ones(2 * RANKS))
    assert_same(first, reduced("SUM", torch.float64))
    assert_same(second[:3], reduced("SUM", torch.float64)[:3])
    assert part[:2].tolist() == [RANKS] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_premultiplied_sum_leaves_its_input(dtype, is_tensor):
    factor = dist.get_rank() + 1.0
    op = dist._make_nccl_premul_sum(torch.tensor([factor], dtype=dtype).cuda() if is_tensor else factor)
    whole, part = torch.ones(RANKS, dtype=dtype).cuda(), torch.zeros(1, dtype=dtype).cuda()
    dist.reduce_scatter_tensor(part, whole, op)
    assert (part.item(), whole.tolist()) == (6, [1] * RANKS)


def test_what_hccl_has_costs_no_host_sync(target):
    if not target.is_fake:
        pytest.skip("needs the fake NPU")
    gradients, flag, shard = torch.ones(RANKS).cuda(), torch.tensor(True).cuda(), torch.ones(1).cuda()
    dist.all_reduce(gradients)
    with fake_cann.counting() as counts:
        dist.all_reduce(gradients, dist.ReduceOp.AVG)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        dist.reduce_scatter_tensor(shard, gradients, dist.ReduceOp.AVG)
    assert counts.syncs == 0 and shard.item() == RANKS


def test_hccl_itself_refuses_what_the_rules_mend(target):
    if not target.is_fake:
        pytest.skip("needs the fake NPU")
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    with pytest.raises(RuntimeError, match="Unsupported data type"):
        backend.allreduce([torch.ones(1, dtype=torch.float64).cuda()])
    with pytest.raises(RuntimeError, match="no product of int16 or bfloat16"):
        backend.allreduce([torch.ones(1, dtype=torch.bfloat16).cuda()], dist.ReduceOp.PRODUCT)


def test_nccl_by_name(target):
    if target.name != "npu":
        pytest.skip("the CPU's back end keeps its name")
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    backend = dist.new_group(backend="nccl", pg_options=options)._get_backend(torch.device("cuda"))
    if torch.version.cuda is None:  # a CUDA build keeps its own class
        assert isinstance(backend, dist.ProcessGroupNCCL) and not isinstance(options, dist.ProcessGroupNCCL)
    assert dist.get_backend() == "nccl" and dist.get_backend() == "hccl" and dist.get_backend() != "gloo"
    assert torch.cuda.nccl.version() >= (2, 10)


def test_parts_may_be_stacked_or_scalars():
    rank = dist.get_rank()
    for shape in ((), (2,), (1, 2)):
        whole, part = torch.zeros(RANKS, *shape).cuda(), torch.full(shape, rank + 1.0).cuda()
        dist.all_gather_into_tensor(whole, part)
        assert whole.reshape(RANKS, -1)[:, 0].tolist() == [1, 2, 3]
        dist.reduce_scatter_tensor(part, whole)
        assert part.unique().tolist() == [RANKS * (rank + 1)]


def test_collectives_keep_their_order_and_synchronize_waits_for_them():
    values = torch.ones(2**20).cuda()
    for _ in range(4):
        dist.all_reduce(values, async_op=True)
    torch.cuda.synchronize()
    assert values.cpu().unique().tolist() == [RANKS**4]


def test_a_tensor_may_be_freed_while_it_is_sent(target):
    if target.name != "cpu":
        pytest.skip("a barrier would wait for the send")
    values = torch.arange(2.0**21).cuda() + dist.get_rank()
    work = dist.isend(values, 1) if dist.get_rank() == 0 else None
    if work:
        values.data = torch.empty(1).cuda()
        torch.zeros(2**21).cuda()
    dist.barrier()
    if dist.get_rank() == 1:
        dist.recv(values, 0)
        assert values.cpu().equal(torch.arange(2.0**21))
    assert not work or work.wait()


def test_a_broadcast_of_a_column_is_an_error(target):
    if target.name != "cpu":
        pytest.skip("HCCL's own check")
    with pytest.raises(autopatch.AutopatchError, match="contiguous copy"):
        dist.broadcast(torch.ones(2, 2).cuda()[:, 0], 0)
