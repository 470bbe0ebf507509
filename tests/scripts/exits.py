"""Runs a two-rank DDP job that ends with an all-reduce, many times, and prints the ranks' exit statuses.

Each job is a pair of forks of this process, which saves importing torch again; they exit as any script does.
"""

import gc
import os
import signal
import sys
import tempfile

import torch
import torch.distributed as dist


def job(rank, store, destroy):
    signal.alarm(60)  # a hang becomes a status
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda(), device_ids=[rank])
    loss = model(torch.ones(2, 8, device="cuda")).sum()
    loss.backward()
    dist.all_reduce(loss.detach().clone())
    if destroy:
        dist.destroy_process_group()


import torch._dynamo  # noqa: E402  DDP would import it in every job

gc.freeze()  # or each fork would copy all of torch as it collects at exit
folder, statuses = tempfile.mkdtemp(dir="."), []
for number in range(int(sys.argv[1])):
    children = []
    for rank in range(2):
        children.append(os.fork())
        if children[-1] == 0:
            job(rank, os.path.abspath(f"{folder}/{number}"), sys.argv[2] == "destroy")
            sys.exit()
    statuses += [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
print("statuses", *statuses)
