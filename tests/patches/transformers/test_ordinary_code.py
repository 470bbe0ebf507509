"""Things that scripts do around a model, and that were not written with the kernels in mind."""

import gc
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

import autopatch
from stock import assert_as_stock, gradients, tiny_model, token_ids

pytestmark = pytest.mark.patched(options=["--enable=kernels-transformers.swiglu"])
IDS = token_ids()


def reasons():
    return {reason for entry in autopatch.status()["layers"] for reason in entry["stock"]}


def damped(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 0.9


@contextmanager
def replaced(owner, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, damped(getattr(owner, name)))
        yield


@pytest.mark.parametrize(
    ("owner", "name", "attention"),
    [
        (nn.Linear, "forward", "sdpa"),
        (F, "linear", "sdpa"),
        (F, "cross_entropy", "sdpa"),
        (F, "scaled_dot_product_attention", "sdpa"),
        (F, "silu", "sdpa"),
        (torch, "rsqrt", "sdpa"),
        (torch, "matmul", "eager"),
        (F, "softmax", "eager"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_function_of_torch_that_is_replaced_after_the_first_step(owner, name, attention):
    def compute():
        model = tiny_model("mistral", attention, sliding_window=5)
        model(IDS, labels=IDS)
        with replaced(owner, name):
            return gradients(model, model(IDS, labels=IDS).loss)

    compute()
    assert any(reason.startswith("other code has replaced") and reason.endswith(name) for reason in reasons())
    assert_as_stock(compute)


class Damping(TorchFunctionMode):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * self.factor if self.factor and function in (F.linear, torch.rsqrt) else result


@pytest.mark.parametrize(("factor", "recomputes"), [(0.9, False), (None, True)])
def test_a_function_mode(factor, recomputes):
    def compute():
        model = tiny_model()
        if recomputes:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        with Damping(factor):
            return gradients(model, model(IDS, labels=IDS, use_cache=False).loss)

    compute()
    assert "it ran under Damping, a function mode" in reasons()
    assert_as_stock(compute)


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_gradient_penalty_with_eager_attention(kind, padding):
    fields = {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2} if kind == "gpt_oss" else {}

    def compute():
        model, mask = tiny_model(kind, "eager", **fields), torch.ones_like(IDS)
        model.config._experts_implementation = "eager"
        mask[0, :padding] = 0
        loss = model(IDS, attention_mask=mask, labels=IDS.masked_fill(mask == 0, -100)).loss
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return gradients(model, sum(part.square().sum() for part in first))

    assert_as_stock(compute, 2e-3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_vectorised_jacobian(attention):
    def compute():
        model = tiny_model("mistral", attention, sliding_window=5)

        def outputs(embeddings):
            output = model(inputs_embeds=embeddings, labels=IDS)
            return output.loss, output.logits[0, -1, :2]

        return torch.autograd.functional.jacobian(outputs, torch.randn(2, 24, 32), vectorize=True)

    assert_as_stock(compute)


@pytest.mark.parametrize("kept", ["mean", "mul", "silu", "mm"])
def test_selective_checkpointing_of_any_operator(kept):
    overloads = getattr(torch.ops.aten, kept)
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, [getattr(overloads, x) for x in overloads])

    def compute():
        model = tiny_model()
        run = partial(checkpoint.checkpoint, use_reentrant=False, context_fn=contexts)
        return gradients(model, run(lambda: model(IDS, labels=IDS, use_cache=False).loss + 0))

    assert_as_stock(compute)


def test_a_checkpointed_loss_that_also_reads_the_logits():
    def loss(logits):
        return F.cross_entropy(logits.flatten(0, 1), IDS.flatten()) + logits.logsumexp(-1).square().mean()

    def compute():
        model = tiny_model()
        return gradients(model, checkpoint.checkpoint(loss, model(IDS, labels=IDS).logits, use_reentrant=False))

    assert_as_stock(compute)


def test_a_residual_that_is_added_in_place_in_bfloat16():
    def compute():
        norm, leaf = tiny_model().bfloat16().model.norm, torch.randn(2, 32, requires_grad=True)
        hidden = leaf.bfloat16()
        hidden += norm(hidden)
        return torch.autograd.grad(hidden.square().sum(), leaf)

    assert_as_stock(compute, 0.5)


def test_a_wrapped_layer_gets_the_gradient_of_its_attention_weights():
    def compute():
        model, kept = tiny_model(attention="eager"), []
        layer = model.model.layers[0].self_attn
        forward = layer.forward
        layer.forward = lambda *args, **kwargs: kept.append(forward(*args, **kwargs)) or kept[-1]
        return torch.autograd.grad(model(IDS, labels=IDS).loss, kept[0][1])

    assert_as_stock(compute)


def test_a_hook_on_weights_that_no_kernel_computed_is_refused():
    model, hidden = tiny_model(attention="eager"), torch.randn(1, 6, 32)
    angles = model.model.rotary_emb(hidden, torch.arange(6)[None])
    weights = model.model.layers[0].self_attn(hidden, angles, None)[1]
    with pytest.raises(autopatch.AutopatchError, match="output_attentions=True"):
        weights.retain_grad()


@pytest.mark.parametrize(
    "keep",
    [lambda z: z[:, -1:].clone(), lambda z: z.detach()[:, -1:].double(), lambda z: (z.argmax(), z[:, -1:], z)[2]],
    ids=["a copy", "a cast", "all, once read"],
)
def test_kept_logits_do_not_keep_the_output_layer(keep):
    with torch.no_grad():
        logits = tiny_model()(IDS, labels=IDS).logits
        weight, kept = weakref.ref(logits.origin.head.weight), keep(logits)
    del logits
    gc.collect()
    assert weight() is None and kept.isfinite().all()


def test_to_dlpack():
    def compute():
        logits = tiny_model()(IDS, labels=IDS).logits.detach()  # to_dlpack is patched as the first model is built
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits))

    assert_as_stock(compute)


@pytest.mark.parametrize("seed", range(40))
def test_a_long_mask_is_described_as_a_scan_of_it_would(seed, monkeypatch):
    import random

    from transformers import masking_utils as masks

    from autopatch.patches.transformers.kernels import intervals

    pick = random.Random(seed)
    tokens = pick.choice([2, 7, 64, 130])
    own, cuts = torch.arange(tokens), torch.tensor([[pick.randrange(tokens)], [pick.randrange(tokens)]])
    overlays = [
        masks.sliding_window_overlay(pick.choice([0, 1, 2, 30, 500])),
        masks.chunked_overlay(pick.choice([1, 5, 70]), cuts[:, 0]),
        masks.packed_sequence_mask_function((own >= cuts).long()),
        masks.packed_sequence_mask_function((own % 2).expand(2, -1)),
    ]
    function = masks.and_masks(masks.causal_mask_function, *pick.sample(overlays, pick.choice([1, 1, 2])))
    queries = (
        {"q_length": tokens} if "q_length" in masks.sdpa_mask.__code__.co_varnames[:2] else {"cache_position": own}
    )
    request = {"batch_size": 2, "kv_length": tokens, "mask_function": function, **queries}
    scanned = intervals.of_mask(request)
    monkeypatch.setattr(intervals, "_SCANNED_AT_ONCE", 1)
    monkeypatch.delattr(intervals, "_scanned")
    bisected = intervals.of_mask(request)
    if bisected is None and scanned is not None:  # giving up is always right, but only odd ids may cause it
        assert overlays[-1] in function.__closure__[0].cell_contents
    else:
        torch.testing.assert_close(bisected, scanned)
