"""Training steps of a small GPT on the fake NPU: their counts of host syncs, and their numbers beside stock's."""

from functools import partial
from itertools import accumulate
from types import MethodType

import torch
from megatron.core.packed_seq_params import PackedSeqParams

import autopatch
import fake_cann
from megatron_cases import models
from megatron_cases.train import Run

_ATTENTION = "megatron.core.transformer.dot_product_attention:DotProductAttention.forward"
_BLOCK = "megatron.core.transformer.transformer_block:TransformerBlock.forward"
_DISPATCH_STAGES = (
    ["token_permutation", "token_unpermutation"]
    if models.RELEASE < 13
    else ["dispatch_preprocess", "token_dispatch", "dispatch_postprocess", "combine_preprocess", "token_combine"]
)


def lengths_in(length):
    """Longer batches pack more sequences."""
    return [4, 12] * (length // 16)


def batch(kind, length):
    """``kind`` is "square", which Megatron's loader passes by default, "padded" or "packed"."""
    tokens = models.tokens(1 if kind == "packed" else 2, length)
    inputs = {"input_ids": tokens, "position_ids": models.positions(tokens), "labels": tokens.roll(1, 1)}
    if kind == "packed":
        edges = torch.tensor([0, *accumulate(lengths_in(length))], dtype=torch.int32).cuda()
        packed = PackedSeqParams("thd", edges, edges, edges.clone(), edges.clone(), 12, 12)
        return {**inputs, "attention_mask": None, "packed_seq_params": packed}
    mask = torch.ones(2, 1, length, length, dtype=torch.bool).triu(1)
    if kind == "padded":
        mask[0, :, :, -3:] = True
    return {**inputs, "attention_mask": mask.cuda()}


def count_step(description, kind, length=16):
    """The counts of the second step, the optimizer's part included. The first allocates."""
    run = Run(description).prepare()
    inputs = batch(kind, length)
    if run.config.context_parallel_size > 1:
        packed = inputs.pop("packed_seq_params", None)
        inputs = {**models.own_tokens(inputs), "packed_seq_params": packed}
    (model,) = run.wrapped
    dispatches = count_dispatches(model)
    for _ in range(2):
        dispatches.clear()
        with fake_cann.counting() as counted:
            model.zero_grad_buffer()
            run.optimizer.zero_grad()
            model(**inputs).float().mean().backward()
            run.config.finalize_model_grads_func([model])
            run.optimizer.step()
    counted.dispatcher_syncs = sum(dispatches)
    return counted


def count_dispatches(model):
    """A list that gets the syncs of each call of a token dispatcher."""
    syncs = []

    def counted(method, *args, **kwargs):
        with fake_cann.counting() as counts:
            result = method(*args, **kwargs)
        syncs.append(counts.syncs)
        return result

    for module in model.modules():
        if dispatcher := getattr(module, "token_dispatcher", None):
            for name in _DISPATCH_STAGES:
                setattr(dispatcher, name, partial(counted, getattr(dispatcher, name)))
    return syncs


def losses_and_gradients(model, *batches):
    model.zero_grad()
    losses = torch.cat([model(**inputs) for inputs in batches], 1)
    losses.sum().backward()
    return [losses.detach().cpu(), *(parameter.grad.cpu() for parameter in model.parameters())]


def beside_stock(description, kind, length=32):
    """The losses and gradients of the patched model, and those of Megatron's own attention on whole sequences."""
    models.start(**description)
    patched, stock = (models.make_model(**description) for _ in range(2))
    stock.load_state_dict(patched.state_dict())
    stock.decoder.forward = MethodType(autopatch.original(_BLOCK), stock.decoder)
    for layer in stock.decoder.layers:
        core = layer.self_attention.core_attention
        core.forward = MethodType(autopatch.original(_ATTENTION), core)
    inputs = batch(kind, length)
    unpacked = [inputs]
    if kind == "packed":
        pairs = zip(*(inputs[name].split(lengths_in(length), 1) for name in ("input_ids", "labels")), strict=True)
        unpacked = [{**batch("square", ids.size(1)), "input_ids": ids, "labels": labels} for ids, labels in pairs]
        unpacked = [{name: value[:1] for name, value in one.items()} for one in unpacked]
    return losses_and_gradients(patched, inputs), losses_and_gradients(stock, *unpacked)
