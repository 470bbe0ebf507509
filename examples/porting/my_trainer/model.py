import torch


class Block(torch.nn.Linear):
    def activate(self, x):
        import fused_kernels  # a CUDA extension

        return fused_kernels.gelu(x)

    def forward(self, x):
        return self.activate(super().forward(x))


def gather(shard):
    shards = [torch.empty_like(shard) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(shards, shard)
    return torch.cat(shards)
