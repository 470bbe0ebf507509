"""The code that port.toml names."""

from functools import wraps

import torch


def gelu(self, x):
    return torch.nn.functional.gelu(x)


def with_sdpa(load):
    @wraps(load)
    def loaded(*args, **kwargs):
        return {**load(*args, **kwargs), "attention": "sdpa"}

    return loaded


def also_alone(gather):
    @wraps(gather)
    def gathered(shard, *args, **kwargs):
        return gather(shard.contiguous(), *args, **kwargs) if torch.distributed.is_initialized() else shard

    return gathered
