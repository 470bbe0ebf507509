"""The "hccl" back end is gloo. native/device.cpp hands it the host memory of device tensors."""

import torch.distributed as dist


def register():
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    dist.is_hccl_available = lambda: True
