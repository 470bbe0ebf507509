"""``--reset-attention-mask`` gives the numbers of Megatron's square mask, and never builds it."""

import inspect
import pickle
from functools import cache

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import autopatch
from megatron_cases.layout_table import CP, FULL_RECOMPUTE, INTERLEAVED, MODELS, SP, TE, largest_error
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.datasets import gpt_dataset
    from megatron.core.pipeline_parallel import get_forward_backward_func

    from megatron_cases import documents, models

pytestmark = [
    pytest.mark.patched(ranks=1, library="megatron"),
    pytest.mark.needs("megatron-core==0.16.*"),
]
DENSE = {**MODELS["dense"], "num_layers": 1}
KINDS = {
    "local": DENSE,
    "te with recompute": {**DENSE, **TE, **FULL_RECOMPUTE},
    "window and offsets": {**DENSE, "window_size": (2, 0), "softmax_type": "learnable"},
    "latent": {**MODELS["mla"], **TE, "num_layers": 1},
}


def loss_and_gradients(model, tokens, mask):
    losses = model(tokens, None, mask, labels=tokens.roll(1))
    model.zero_grad()
    losses.sin().sum().backward()
    return [losses.detach(), *(parameter.grad.clone() for parameter in model.parameters())]


@pytest.mark.parametrize("seed", range(8))
def test_the_dataset_gives_what_stock_does(seed):
    torch.manual_seed(seed)
    tokens, make = torch.randint(seed + 1, (seed * 2 + 1,)), gpt_dataset._get_ltor_masks_and_position_ids
    arguments = tokens, 0, bool(seed % 2), True, bool(seed % 3), True
    found, expected = pickle.loads(pickle.dumps(make(*arguments))), inspect.unwrap(make)(*arguments)
    assert found[0].is_pending and type(expected[0]) is torch.Tensor
    assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True))


def test_a_loader_passes_the_mask_on_unbuilt(target):
    models.start()
    tokens, make = documents.with_ends(models.tokens(3, 12)), gpt_dataset._get_ltor_masks_and_position_ids
    samples = [{"mask": make(row, 0, False, True, False, True)[0]} for row in tokens.cpu()]
    (batch,) = DataLoader(samples, batch_size=3, num_workers=1, pin_memory=True)
    mask = batch["mask"].cuda(non_blocking=True)
    assert mask.is_pending and mask.device == tokens.device
    assert torch.equal(mask, documents.mask_of(tokens, is_stock=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_gives_the_numbers_of_the_square_mask(target, kind):
    models.start()
    model, tokens = models.make_model(**KINDS[kind]), documents.with_ends(models.tokens(3, 12))
    mask, square = documents.mask_of(tokens), documents.mask_of(tokens, is_stock=True)
    assert_close(*(loss_and_gradients(model, tokens, one) for one in (mask, square)), atol=1e-4, rtol=1e-4)
    assert mask.is_pending


def test_a_mask_that_the_script_edits_is_applied_as_edited():
    models.start()
    model, tokens = models.make_model(**DENSE), documents.with_ends(models.tokens(2, 12))
    masks = [documents.mask_of(tokens, is_stock) for is_stock in (False, True)]
    for mask in masks:
        mask.detach()[..., :5] = False  # a prefix that every token sees
    assert_close(*(loss_and_gradients(model, tokens, mask) for mask in masks))


def test_nothing_the_size_of_the_square_is_allocated():
    models.start()
    length = 2048
    model, tokens = models.make_model(**DENSE), models.tokens(1, length)

    def largest_allocation(is_stock):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            loss_and_gradients(model, tokens, documents.mask_of(tokens, is_stock))
        return max(event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")

    assert largest_allocation(False) <= length * 2 * 48 * 4  # the MLP's first output
    assert largest_allocation(True) >= length**2


def forward_step_with(model, tokens, mask, **arguments):
    def forward_step(_batches, model):
        return model(tokens, None, mask), lambda logits, **_: logits

    with documents.program_arguments(**arguments):
        return get_forward_backward_func()(
            forward_step_func=forward_step, data_iterator=None, model=model, num_microbatches=1, seq_length=12,
            micro_batch_size=2, forward_only=True, collect_non_loss_data=True,
        )[0]  # fmt: skip


def test_a_program_that_drops_the_mask_is_refused():
    models.start()
    with pytest.raises(autopatch.AutopatchError, match="neither attention_mask nor packed_seq_params"):
        forward_step_with(models.make_model(**DENSE), models.tokens(2, 12), None)


def test_mindspeeds_fixed_length_replaces_the_documents():
    models.start()
    model, tokens = models.make_model(**DENSE), models.tokens(2, 12)
    sizes = {"fix_sub_seq_length": 5, "seq_length": 12, "micro_batch_size": 2}
    found = forward_step_with(model, tokens, documents.mask_of(tokens), **sizes)
    assert_close(found, torch.cat([model(piece, None, None) for piece in tokens.split(5, 1)], 1), atol=1e-4, rtol=1e-4)


@pytest.mark.patched(options=["--check"])
def test_check_compares_packed_attention_with_the_square(monkeypatch):
    from autopatch.kernels.attention import Packing
    from autopatch.patches.megatron.documents.masks import DocumentMask

    def has_failed():
        loss_and_gradients(models.make_model(**DENSE), tokens, documents.mask_of(tokens))
        (check,) = [check for check in autopatch.status()["checks"] if check["rule"] == "kernels-megatron.attention"]
        assert not check["unchecked"]
        return bool(check["mismatch"])

    models.start()
    tokens = documents.with_ends(models.tokens(2, 12))
    assert not has_failed()
    monkeypatch.setattr(DocumentMask, "packing", Packing.from_edges([0, 12, 24]))
    assert has_failed()


@cache
def with_the_square():
    return documents.unsplit("dense", MODELS["dense"], is_stock=True)


@pytest.mark.patched(ranks=2)
@pytest.mark.parametrize(
    "layout",
    [INTERLEAVED, *(pytest.param(one, marks=pytest.mark.slow) for one in (SP, CP, {**CP, **TE}))],
    ids=["pipeline", "tensor", "context", "te"],
)
def test_layouts_give_the_numbers_of_the_square_mask(layout):
    expected = with_the_square()
    run = documents.Run({**MODELS["dense"], **layout}).load_reference("dense").prepare()
    assert largest_error(run.steps(), expected) < 1e-5
    assert all(mask.is_pending for mask in run.masks)
