"""The oracle for --cp, which is the same model under Megatron's own block, and ways to see what a split one did."""

from contextlib import contextmanager
from types import MethodType

import torch
from megatron.core.ssm.mamba_block import MambaStack
from megatron.core.transformer.transformer_block import TransformerBlock
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autopatch.base import outcomes
from megatron_cases import models


def left_whole(model):
    """Gives each block its stock ``forward``, so that every rank computes everything."""
    for module in model.modules():
        if isinstance(module, (TransformerBlock, MambaStack)):
            module.forward = MethodType(stock(type(module).forward), module)
    return model


def stock(function):
    return stock(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def twins(build):
    """A model and its oracle, with the same weights."""
    split, whole = models.shake(build()), left_whole(build())
    whole.load_state_dict(split.state_dict())
    return split, whole


def assert_close(found, expected):
    for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        torch.testing.assert_close(one, other, rtol=1e-4, atol=1e-5 * max(1, other.abs().max().item()))


def noise(*shape, seed=3):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).cuda()


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def counting(rule):
    """Yields a dict that then holds the calls of a rule of the pack, by why they stayed whole. "" means split."""
    counts = {}
    outcomes.forget()
    yield counts
    for entry in outcomes.layers():
        if entry["rule"] == f"context-parallel-megatron.{rule}":
            for reason, calls in {"": entry["fused"], **entry["stock"]}.items():
                counts.update({reason: counts.get(reason, 0) + calls} if calls else {})


class Largest(TorchDispatchMode):
    """Finds the number of elements of the largest float tensor that an operator has made."""

    elements, operator = 0, None

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_floating_point() and not tensor.is_meta:
                stored = tensor.untyped_storage().nbytes() // tensor.element_size()
                if stored > self.elements:
                    self.elements, self.operator = stored, operator
        return result
