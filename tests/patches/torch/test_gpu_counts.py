"""Programs that start one process for each GPU train on that many ranks."""

import sys
from pathlib import Path

import pytest

from support import torchrun

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

def train(rank, size):
    assert torch.accelerator.device_count() >= 2, "this needs two GPUs"
    device = torch.device(f"{torch.accelerator.current_accelerator()}:{rank}")
    torch.accelerator.set_device_index(rank)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{sys.argv[1]}", rank=rank, world_size=size, device_id=device)
    mesh = dist.init_device_mesh(device.type, (size,))
    model = torch.nn.Linear(2, 2, bias=False).to(device)
    torch.nn.init.zeros_(model.weight)
    fully_shard(model, mesh=mesh)
    model(torch.full((1, 2), rank + 1.0, device=device)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    weight = model.weight.full_tensor()
    if rank == 0:
        print(size, weight.device.type == "cuda", weight.mean().item())
    dist.destroy_process_group()

if __name__ == "__main__":
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    else:
        torch.multiprocessing.spawn(train, (torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
"""
LAUNCHERS = {
    "spawn": ["main.py"],
    "torchrun": [
        "exec",
        "--",
        sys.executable,
        str(Path(sys.executable).with_name("torchrun")),
        *torchrun("gpu")[2:],
        "main.py",
    ],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_devices_give_two_ranks(project, target, launcher):
    project.write({"main.py": SCRIPT})
    options = ["--set", "cpu_devices=2"] if (launcher, target.name) == ("spawn", "cpu") else []
    env = target.env if options else {**target.env, "CUDA_VISIBLE_DEVICES": "0,1"}
    result = project.autopatch(*options, *LAUNCHERS[launcher], str(project.folder / "store"), env=env, timeout=300)
    assert result.words[-3:] == ["2", "True", "-1.5"]
