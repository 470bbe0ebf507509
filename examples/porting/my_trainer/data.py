import torch


def build_dataset(width):
    return torch.linspace(0, 1, 4 * width).reshape(4, width).numpy()  # only the CPU's tensors have numpy()
