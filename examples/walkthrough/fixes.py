import torch


def build_optimizer(parameters):
    return torch.optim.AdamW(parameters, lr=1e-2, weight_decay=0.01)
