"""Kernels as a user might write them, each with one fault."""

import torch
import torch.nn.functional as F


def no_causality(original):
    return lambda *args, **kwargs: original(*args, **{**kwargs, "is_causal": False})


def wrong_scale(original):
    return lambda *args, scaling, **kwargs: original(*args, scaling=scaling**2, **kwargs)


def no_padding(original):
    return lambda module, query, key, value, mask, **kwargs: original(module, query, key, value, None, **kwargs)


def heads_in_another_order(original):
    return lambda module, query, key, value, *args, **kwargs: original(
        module, query, key.flip(1), value, *args, **kwargs
    )


def no_gradient_for_keys(original):
    return lambda module, query, key, *args, **kwargs: original(module, query, key.detach() + 0 * key, *args, **kwargs)


def wrong_epsilon(original):
    return lambda self, x: F.rms_norm(x, self.weight.shape, self.weight, 100 * self.variance_epsilon)


def norm_in_bfloat16(original):
    return lambda self, x: original(self, x.bfloat16().to(x.dtype))


def no_gradient_for_the_weight(original):
    return lambda self, x: F.rms_norm(x, self.weight.shape, self.weight.detach(), self.variance_epsilon)


def rotates_backwards(original):
    return lambda q, k, cos, sin, **kwargs: original(q, k, cos, -sin, **kwargs)


def last_token_not_rotated(original):
    def rotate(q, k, *args, **kwargs):
        query, key = original(q, k, *args, **kwargs)
        return torch.cat([query[:, :, :-2], q[:, :, -2:]], 2), key

    return rotate


def gate_and_up_swapped(original):
    return lambda self, x: self.down_proj(F.silu(self.up_proj(x)) * self.gate_proj(x))


def wrong_derivative(original):
    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(gate * gate.detach().sigmoid() * self.up_proj(x))

    return forward


def mean_over_padding_too(original):
    return lambda source, target, *args, **kwargs: original(source, target, len(target))


def twice_the_gradient(original):
    def loss(*args, **kwargs):
        value = original(*args, **kwargs)
        return 2 * value - value.detach()

    return loss


def right_norm(original):
    return lambda self, x: F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)
