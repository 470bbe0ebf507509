"""Compares a model under --cp, or with its own context_parallel_size, with its twin that has whole sequences."""

import copy
from itertools import accumulate

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams

from megatron_cases import models, unsplit


def close(found, expected, name=""):
    margin = 1e-5 * max(1, expected.abs().max().item())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=margin, msg=lambda message: f"{name}: {message}")


def batch(rows, length):
    tokens = models.tokens(rows, length)
    return {"input_ids": tokens, "labels": models.tokens(rows, length, 1), "position_ids": models.positions(tokens)}


def packing(lengths, padded):
    edges, wide = (torch.tensor([0, *accumulate(sizes)], dtype=torch.int32).cuda() for sizes in (lengths, padded))
    return PackedSeqParams("thd", edges, edges, wide, wide, max(padded), max(padded))


def step(model, attention_mask=None, attention_bias=None, **arguments):
    """Returns each token's loss, and the gradients of their sum, by name."""
    model.zero_grad()
    extra = {} if attention_bias is None else {"extra_block_kwargs": {"attention_bias": attention_bias}}
    losses = model(attention_mask=attention_mask, **extra, **arguments)
    losses.sum().backward()
    leaves = [*model.named_parameters(), *([] if attention_bias is None else [("bias", attention_bias)])]
    return {"losses": losses.detach().clone()} | {name: x.grad.clone() for name, x in leaves if x.grad is not None}


def same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        close(found[name], value, name)


def under_cp(build):
    """Returns a whole model and a split one."""
    whole, split = unsplit.left_whole(_shaken(build())), build()
    split.load_state_dict(whole.state_dict())
    return whole, split


def _shaken(model):
    return models.shake(model.cpu()).cuda()


def compare(build, arguments):
    """Checks one step of the split model against the whole one, and returns the former."""
    whole, split = under_cp(build)
    bias = {name: copy.deepcopy(value) for name, value in arguments.items() if name == "attention_bias"}
    same(step(split, **arguments | bias), step(whole, **arguments))
    return split


def zigzag(tensor, lengths=None, dim=1):
    """Returns this rank's tokens of each sequence, in Megatron's order."""
    pieces = [part.chunk(2 * dist.get_world_size(), dim) for part in tensor.split(lengths or tensor.size(dim), dim)]
    return torch.cat([chunks[index] for chunks in pieces for index in (dist.get_rank(), -1 - dist.get_rank())], dim)


def compare_own_size(whole, split, arguments, lengths=None):
    """Does that for a model that has ``context_parallel_size``, over all ranks. Masks are left whole."""
    split.load_state_dict(_shaken(unsplit.left_whole(whole)).state_dict())
    own = {name: zigzag(arguments[name], lengths) for name in ("input_ids", "labels", "position_ids")}
    own |= {name: copy.deepcopy(value) for name, value in arguments.items() if name == "attention_bias"}
    found, expected = step(split, **arguments | own), step(whole, **arguments)
    for name in sorted(found.keys() - {"losses"}):
        dist.all_reduce(found[name])
    same(found, expected | {"losses": zigzag(expected["losses"], lengths)})
