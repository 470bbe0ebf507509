"""The less common places where a script can name "cuda". torch_npu's ``transfer_to_npu`` maps each of them too."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

pytestmark = [pytest.mark.patched, pytest.mark.usefixtures("npu")]


@pytest.fixture(scope="module")
def group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def under_the_default_device():
    torch.set_default_device("cuda")
    try:
        return torch.ones(2)
    finally:
        torch.set_default_device(None)


MAKERS = {
    "set_default_device": under_the_default_device,
    "to_empty": lambda: nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight,
    "a lazy module": lambda: nn.LazyLinear(2).to("cuda")(torch.ones(3).cuda()),
    "new_full": lambda: torch.ones(1).new_full((2,), 1, device="cuda"),
    "fftfreq": lambda: torch.fft.fftfreq(4, device="cuda"),
    "hann_window": lambda: torch.hann_window(4, device="cuda"),
    "tril_indices": lambda: torch.tril_indices(2, 2, device="cuda"),
    "Generator": lambda: torch.Generator("cuda"),
    "Event": lambda: torch.Event("cuda"),
    "Stream": lambda: torch.Stream(device="cuda"),
    "TorchScript": lambda: torch.jit.script(nn.Linear(2, 2).cuda())(torch.ones(2).cuda()),
    "DataParallel": lambda: nn.DataParallel(nn.Linear(2, 2).cuda(), device_ids=[0])(torch.ones(3, 2).cuda()),
}


@pytest.mark.parametrize("name", MAKERS)
def test_cuda_means_the_npu(name):
    assert MAKERS[name]().device.type == "npu"


def test_the_module_of_the_device():
    assert torch.get_device_module("cuda").current_stream().device.type == "npu"


def test_the_back_end_of_a_group(group):
    assert group._get_backend(torch.device("cuda")).name() == "hccl"


def test_fsdp1_with_a_checkpoint(group, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(nn.Linear(2, 2), device_id="cuda:0")
    output = model(torch.ones(2).cuda())
    assert output.device.type == "npu"
    dcp.save({"output": output.detach()}, checkpoint_id=tmp_path)
    loaded = {"output": torch.zeros(2, device="cuda")}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert loaded["output"].equal(output)


def test_a_pipeline_stage(group):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    layer, inputs = nn.Linear(2, 2).cuda(), torch.ones(4, 2).cuda()
    output = ScheduleGPipe(PipelineStage(layer, 0, 1, "cuda"), 2).step(inputs)
    torch.testing.assert_close(output, layer(inputs))
