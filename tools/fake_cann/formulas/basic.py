"""Operators of torch that the CPU lacks, or for which torch_npu has a form of its own."""

import torch
import torch.nn.functional as F


def npu_dropout(self, p):
    """The mask has a bit for each element, padded to a multiple of 128."""
    kept = torch.rand(self.numel()) >= p
    bits = F.pad(kept, (0, -len(kept) % 128)).view(-1, 8)
    mask = (bits << torch.arange(8)).sum(1).to(torch.uint8)
    return npu_dropout_backward(self, mask, p), mask


def npu_dropout_backward(grad_output, mask, p):
    bits = (mask.view(-1, 1) >> torch.arange(8)) & 1
    return grad_output.double() * bits.flatten()[: grad_output.numel()].view(grad_output.shape) / (1 - p)


def native_dropout(input, p, train):
    if p == 0 or train is False:
        return input, torch.ones_like(input, dtype=torch.bool)
    return (torch.zeros_like(input),) * 2 if p == 1 else npu_dropout(input, p)


def native_dropout_backward(grad_output, mask, scale):
    if mask.dtype == torch.bool:
        return grad_output * mask * scale
    return npu_dropout_backward(grad_output, mask, 1 - 1 / scale)


def cast(self, dtype=None):
    return self.clone()  # it is cast as it is written into the result


def histc(self, bins=100, min=0, max=0):
    """Accelerators count integers too."""
    return torch.histc(self.double(), bins, min, max)


def matmul(self, other):
    return self @ other


def log_sigmoid_backward(grad_output, self, buffer):
    """The CPU's kernel reads ``buffer``, which torch_npu's forward leaves empty."""
    return grad_output.double() * torch.sigmoid(-self.double())


def native_layer_norm_backward(grad_out, input, normalized_shape, mean, rstd, weight, bias, output_mask):
    """The statistics are float32 whatever the input is, which the CPU does not always take."""
    parts = [None if part is None else part.float() for part in (mean, rstd, weight, bias)]
    return torch.ops.aten.native_layer_norm_backward(
        grad_out.float(), input.float(), normalized_shape, *parts, output_mask
    )


def fused_adamw(
    self, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps, lr, beta1, beta2, weight_decay, eps, amsgrad,
    maximize, grad_scale=None, found_inf=None,
):  # fmt: skip
    """torch_npu takes the last two arguments, and does not pass them to CANN."""
    torch._fused_adamw_(
        self, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps, lr=lr, beta1=beta1, beta2=beta2,
        weight_decay=weight_decay, eps=eps, amsgrad=amsgrad, maximize=maximize,
    )  # fmt: skip
