"""Sends and receives go on after their call returns, on the fake as on a card."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import fake_cann

pytestmark = [pytest.mark.patched(ranks=2), pytest.mark.usefixtures("groups")]
# From CANN 9, torch_npu makes a batch out of single sends and receives.
WITH_CANN_9 = pytest.param(9, marks=[pytest.mark.patched(env={"FAKE_NPU_CANN": "9.0.0"}), pytest.mark.slow])


@pytest.fixture(scope="module")
def groups():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    groups = dist.group.WORLD, dist.new_group()
    for group in groups:  # the first call of each kind waits for the other rank, to connect
        dist.all_reduce(mine(), group=group)
        (dist.recv if dist.get_rank() else dist.send)(mine(), peer(), group=group)
    yield groups
    dist.destroy_process_group()


def peer():
    return 1 - dist.get_rank()


def mine():
    return torch.full((3,), dist.get_rank() + 1.0).cuda()


def test_both_ranks_receive_before_they_send(fake_npu, groups):
    received, sent = torch.zeros(3).cuda(), mine()
    with fake_cann.counting() as counts:
        works = [dist.irecv(received, peer(), groups[peer()]), dist.isend(sent, peer(), groups[dist.get_rank()])]
        assert all(work.wait() for work in works)
    assert counts.syncs == 0 and received.tolist() == [peer() + 1] * 3


@pytest.mark.parametrize("cann", [8, WITH_CANN_9])
@pytest.mark.parametrize("end", ["wait", "synchronize", "collective"])
def test_a_batch_returns_before_its_data_comes(fake_npu, groups, end, cann):
    received, total = torch.zeros(3).cuda(), mine()
    batch = [dist.P2POp(dist.irecv, received, peer()), dist.P2POp(dist.isend, mine(), peer())]
    if dist.get_rank() == 0:
        works = dist.batch_isend_irecv(batch)
        assert not works[0].is_completed() and received.tolist() == [0] * 3
    dist.all_reduce(mine(), group=groups[1])
    if dist.get_rank() == 1:
        time.sleep(0.1)  # rank 0 has to wait
        works = dist.batch_isend_irecv(batch)
    {"wait": works[0].wait, "synchronize": torch.cuda.synchronize, "collective": lambda: dist.all_reduce(total)}[end]()
    assert received.tolist() == [peer() + 1] * 3 and (end != "collective" or total.tolist() == [3] * 3)


def test_a_send_follows_the_receive_before_it(fake_npu, groups):
    values = mine()
    if dist.get_rank() == 0:
        works = [dist.irecv(values, 1), dist.isend(values, 1)]
    dist.all_reduce(mine(), group=groups[1])
    if dist.get_rank() == 1:
        works = [dist.isend(values * 5, 0), dist.irecv(values, 0)]
    assert all(work.wait() for work in works) and values.tolist() == [10] * 3


def test_waiting_reports_a_receive_of_the_wrong_size(fake_npu):
    if dist.get_rank() == 0:
        dist.send(mine(), 1)
        return
    with pytest.raises(RuntimeError, match="the ranks disagree on its size"):
        dist.recv(torch.zeros(4).cuda(), 0)
