"""Clips gradients. Apex documents its function as identical to torch's."""

from torch.nn.utils import clip_grad_norm_

__all__ = ["clip_grad_norm_"]
