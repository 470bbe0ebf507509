"""Megatron's GPT with the fused loss, on two tensor-parallel ranks. The oracle is the same model without the rule."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

import autopatch
from megatron_cases.layout_table import PP, TP
from patched import IS_CHILD
from products import Products

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core import tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.tensor_parallel.cross_entropy import VocabParallelCrossEntropy

    from autopatch.kernels.loss import chunks
    from autopatch.patches.fusing import logits
    from autopatch.patches.megatron.kernels import loss
    from megatron_cases import models

pytestmark = [
    pytest.mark.needs("megatron-core>=0.16,<0.17"),
    pytest.mark.patched(ranks=2, library="megatron"),
    pytest.mark.usefixtures("target"),
    pytest.mark.slow(target="npu"),
]
VOCABULARY, BATCH, LENGTH, FUSED = 400, 2, 24, ""
SP = {**TP, "sequence_parallel": True}
NATIVE = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "native"}


@pytest.fixture(autouse=True)
def in_small_chunks(monkeypatch):
    monkeypatch.setattr(models, "VOCABULARY", VOCABULARY)
    monkeypatch.setattr(logits, "FEWEST_LOGITS", 0)
    monkeypatch.setattr(chunks, "_rows_per_chunk", lambda task: 20)


def build(**description):
    models.start(**description)
    return models.make_model(**{"num_layers": 1, **description})


def batch(number=0):
    tokens, labels = models.tokens(BATCH, LENGTH, number), models.tokens(BATCH, LENGTH, number + 9)
    return (tokens, models.positions(tokens), None), labels, (labels % 3 > 0).float()


def masked_mean(losses, mask):
    return (losses * mask).sum() / mask.sum()


def step(model, reduce=masked_mean, edit_labels=torch.clone, gives_mask=True):
    inputs, labels, mask = batch()
    model.zero_grad()
    losses = model(*inputs, labels=edit_labels(labels), loss_mask=mask if gives_mask else None)
    reduce(losses, mask).backward()
    return [losses.detach(), *(value.grad for value in model.parameters() if value.requires_grad)]


def outcomes():
    entries = [entry for entry in autopatch.status()["layers"] if entry["rule"] == loss.RULE]
    return sum((Counter({FUSED: entry["fused"], **entry["stock"]}) for entry in entries), Counter())


def assert_as_stock(run, outcome=FUSED, tolerance=1e-5):
    """``outcome`` is a part of what the report must say, or None on a stage that has no loss."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss, "_why_not", lambda *_: "it is the oracle")
        expected = run()
    before, found = outcomes(), run()
    reasons = [outcome if outcome and outcome in reason else reason for reason in outcomes() - before]
    assert reasons == ([] if outcome is None else [outcome])
    for one, other in zip(found, expected, strict=True):
        one, other = one.cpu(), other.cpu()
        assert one.dtype == other.dtype
        assert (one.double() - other.double()).norm() <= tolerance * other.double().norm() + 1e-7


MODELS = {
    "whole": {},
    "split": TP,
    "tied, with sequence parallelism": {**SP, "tied": True},
    "multi-token prediction": {**SP, "tied": True, "mtp_num_layers": 2, "spec": "te"},
    "bfloat16": {**SP, "bf16": True},
    "bfloat16, with the native fusion": {**TP, "bf16": True, **NATIVE},
}
REDUCTIONS = {
    "masked": masked_mean,
    "unmasked": lambda losses, mask: losses.mean(),
    "focal": lambda losses, mask: (losses.square() * mask).mean(),
    "zero": lambda losses, mask: (losses * 0).sum(),
}


@pytest.mark.slow(name="whole")
@pytest.mark.slow(name="bfloat16, ")
@pytest.mark.parametrize("name", MODELS)
def test_losses_and_gradients(name):
    model = build(**MODELS[name])
    model = model.bfloat16() if "bfloat16" in name else model
    for reduce in (*REDUCTIONS.values(), masked_mean):
        assert_as_stock(partial(step, model, reduce), tolerance=2e-2 if "bfloat16" in name else 1e-5)


def test_labels_outside_the_vocabulary_count_as_in_megatron():
    model = build(**TP)
    assert_as_stock(partial(step, model, edit_labels=lambda labels: labels * 2 - 100))


def test_a_mask_that_the_model_is_not_given():
    assert_as_stock(partial(step, build(**TP), gives_mask=False))


@pytest.mark.parametrize("layout", [TP, SP], ids=["tp", "sp"])
def test_a_frozen_output_layer(layout):
    model = build(**layout)
    model.output_layer.requires_grad_(False)
    assert_as_stock(partial(step, model))


def test_evaluation():
    model, (inputs, labels, _) = build(**SP).eval(), batch()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_as_stock(lambda: [model(*inputs, labels=labels)])


def test_a_right_guess_takes_three_products_and_the_bits_never_depend_on_the_last_step():
    model, products, gradients = build(**TP), [], []
    weight = model.output_layer.weight
    for name in ("masked", "focal", "focal", "masked", "masked"):
        with Products(len(weight)) as counted:
            step(model, REDUCTIONS[name])
        products.append(counted.multiplications / (BATCH * LENGTH * weight.numel()))
        gradients.append(weight.grad.cpu())
    assert products == [3, 6, 4, 4, 3]
    assert torch.equal(gradients[0], gradients[3]) and torch.equal(gradients[1], gradients[2])


@pytest.mark.parametrize("layout", [{}, SP, {**PP, "num_layers": 2}], ids=["dp", "sp", "pp"])
def test_micro_batches_accumulate_in_main_grad(layout):
    inner = build(tied=True, **layout)
    inner.model_type = None
    model = DistributedDataParallel(inner.config, DistributedDataParallelConfig(overlap_grad_reduce=True), inner)
    inner.config.finalize_model_grads_func, inner.config.no_sync_func = finalize_model_grads, model.no_sync

    def forward_step(batches, model):
        inputs, labels, mask = next(batches)
        return model(*inputs, labels=labels, loss_mask=mask), lambda losses: (masked_mean(losses, mask), {})

    def run():
        model.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=forward_step, data_iterator=map(batch, range(3)), model=[model], num_microbatches=3,
            seq_length=LENGTH, micro_batch_size=BATCH, forward_only=False,
        )  # fmt: skip
        return [value.main_grad.clone() for value in model.parameters()]

    assert_as_stock(run, FUSED if inner.post_process else None)


def with_gradient_hook(output):
    output.register_hook(lambda gradient: gradient.clamp(max=1e-4))
    return output


@pytest.mark.parametrize(
    ("edit", "outcome"),
    [(lambda x: (x / 2).tanh() * 2, FUSED), (with_gradient_hook, FUSED), (lambda x: x + 1, "does more to its logits")],
    ids=["capped", "gradient hook", "shifted"],
)
def test_a_hook_on_the_output_layer(edit, outcome):
    model = build(**SP)
    model.output_layer.register_forward_hook(lambda _layer, _inputs, output: (edit(output[0]), None))
    assert_as_stock(partial(step, model), outcome)


def test_what_the_kernel_lacks_is_left_to_megatron(monkeypatch):
    assert_as_stock(partial(step, build(**TP, **NATIVE)), "does more to its logits", tolerance=1e-3)
    model = build(**TP)
    model.output_layer.gather_output = True
    assert_as_stock(partial(step, model), "gathers its logits")
    model.output_layer.gather_output = False
    model.compute_language_model_loss = lambda labels, scores: tensor_parallel.vocab_parallel_cross_entropy(
        scores, labels.t().contiguous(), 0.1
    ).t()
    assert_as_stock(partial(step, model), "does more to its logits")
    stock = VocabParallelCrossEntropy.calculate_logits_max
    monkeypatch.setattr(VocabParallelCrossEntropy, "calculate_logits_max", staticmethod(lambda x: stock(x * 2)))
    assert_as_stock(partial(step, build(**TP)), "replaced VocabParallelCrossEntropy.calculate_logits_max")


def plant(monkeypatch, factor):
    right = chunks.gradient_in_place
    monkeypatch.setattr(chunks, "gradient_in_place", lambda *args: right(*args) * (factor if dist.get_rank() else 1))


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_planted_fault_is_found(factor, monkeypatch):
    plant(monkeypatch, factor)
    with pytest.raises(AssertionError):
        assert_as_stock(partial(step, build(**TP)))


@pytest.mark.slow
@pytest.mark.patched(options=["--check"])
@pytest.mark.parametrize("factor", [1, 1.01, torch.nan])
def test_check_finds_a_fault_on_one_rank_and_both_fall_back(factor, monkeypatch):
    from autopatch.checks.check_log import CheckLog
    from autopatch.runtime import current

    monkeypatch.setattr(current.run, "checks", CheckLog())
    plant(monkeypatch, factor)
    assert_as_stock(partial(step, build(**SP)), FUSED if factor == 1 else "failed --check")
    (entry,) = (entry for entry in autopatch.status()["checks"] if entry["rule"] == loss.RULE)
    is_wrong = factor != 1 and dist.get_rank() == 1
    assert (bool(entry["mismatch"]), bool(entry["with_gradients"])) == (is_wrong, not is_wrong)
