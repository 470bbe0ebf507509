"""A small regression that each trainer must solve as a plain loop on one CPU does."""

import os

import torch
from torch import nn

STEPS, ROWS = 4, 4
ADAM = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}  # with this eps, a wrongly scaled gradient changes the step
TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 6e-3}  # the weights move by up to 0.04


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, rows):
        hidden = self.first(rows[:, :4].to(self.first.weight.dtype))
        self.computed_in = hidden.device.type, hidden.dtype
        return (self.last(hidden.tanh()).float() - rows[:, 4:].float()).square().mean() / 50


def batches(rank=None):
    """Gives each step's rows, or the half of them that this one of two ranks takes."""
    steps = torch.randn(STEPS, ROWS, 6, generator=torch.Generator().manual_seed(1))
    return list(steps if rank is None else steps[:, rank::2])


def own_batches():
    return batches(int(os.environ["RANK"]) if "RANK" in os.environ else None)


def plain_loop(optimizer=torch.optim.AdamW):
    net = Net()
    adam = optimizer(net.parameters(), **ADAM)
    for rows in batches():
        adam.zero_grad()
        net(rows).backward()
        adam.step()
    return net.state_dict()


def assert_trained(weights, expected, dtype=torch.float32):
    found = {name.removeprefix("net."): value.detach().float().cpu() for name, value in weights.items()}
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=TOLERANCE[dtype])


def shared_folder(tmp_path):
    """Gives every rank the first rank's folder."""
    folders = [tmp_path]
    torch.distributed.broadcast_object_list(folders)
    return folders[0]
