"""Under --cp, a language model's embedding, output layer and loss are split, and the script cannot tell."""

import os
import random

import pytest
import torch

import autopatch
from autopatch.base import outcomes
from megatron_cases.layout_table import EXPERTS, FULL_RECOMPUTE, MODELS, SP, TE, TP
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core import distributed
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    from megatron_cases import documents, models, unsplit
    from megatron_cases.unsplit import assert_close, counting, noise

pytestmark = [
    pytest.mark.patched(ranks=2, options=["--cp=2"], library="megatron"),
    pytest.mark.needs("megatron-core==0.16.*"),
]
on_three = pytest.mark.patched(ranks=3, options=["--cp=3"])
on_four = pytest.mark.patched(ranks=4)
RANK = int(os.environ.get("RANK", 0))
DENSE, CLASSIC, MLA = ({**MODELS[name], "num_layers": 1} for name in ("dense", "classic", "mla"))
PREDICTING = {**CLASSIC, "mtp_num_layers": 2}


def batch(rows, length, **more):
    tokens = models.tokens(rows, length)
    labels, positions = models.tokens(rows, length, 1), models.positions(tokens)
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": None, "labels": labels, **more}


def step(model, inputs):
    """The output, and the gradients of a sum that weighs each of its values differently."""
    MTPLossLoggingHelper.tracker.clear()
    output = model(**inputs)
    assert type(output) is torch.Tensor
    (output * noise(*output.shape)).sum().backward()
    return output.detach(), unsplit.gradients(model), MTPLossLoggingHelper.tracker.get("values", torch.zeros(1))


def compare(description, inputs, why_whole="", change=lambda _model: None):
    split, whole = unsplit.twins(lambda: models.make_model(**description))
    change(split), change(whole)
    with counting("ends") as counts:
        found = step(split, inputs)
    assert_close(found, step(whole, inputs))
    assert counts == {why_whole: 1}


def packing(*edges):
    edges = torch.tensor(edges, dtype=torch.int32).cuda()
    longest = int(edges.diff().max())
    return PackedSeqParams("thd", edges, edges, None, None, longest, longest)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=[on_three, pytest.mark.slow])])
def test_random_models_and_lengths(ranks):
    models.start()
    draw = random.Random(ranks)
    kinds = [DENSE, CLASSIC, {**MLA, **TE}, {**DENSE, **EXPERTS}, PREDICTING, {**PREDICTING, **FULL_RECOMPUTE}]
    for description in kinds:
        rows, length = draw.randint(1, 3), draw.randint(ranks, 21)
        compare(description, batch(rows, length, loss_mask=(noise(rows, length) > -2).float()))
    compare(CLASSIC, batch(2, ranks - 1), "fewer tokens than ranks")
    compare(CLASSIC, batch(2, 9, labels=None), "it returns logits, which are whole")
    compare(CLASSIC, batch(2, 9, position_ids=models.positions(models.tokens(1, 9))))
    compare(DENSE, batch(2, 9), change=lambda model: model.embedding.requires_grad_(False))


def test_packed_sequences():
    models.start()
    for description in (DENSE, {**DENSE, "mtp_num_layers": 2}):
        compare(description, batch(1, 17, packed_seq_params=packing(0, 5, 7, 17)))


def test_mamba():
    models.start()
    split, whole = unsplit.twins(lambda: documents.make_model(documents.MAMBA))
    with counting("ends") as counts:
        assert_close(step(split, batch(2, 13)), step(whole, batch(2, 13)))
    assert counts[""] == 1


def test_the_scripts_own_embeddings():
    models.start()
    results = []
    for model in unsplit.twins(lambda: models.make_model(**CLASSIC)):
        inputs, images = batch(2, 13), noise(4, 2, 32).requires_grad_()
        words = model.embedding(inputs["input_ids"][:, 4:], inputs["position_ids"][:, 4:])
        given = {"input_ids": None, "position_ids": None, "decoder_input": torch.cat([images, words])}
        with counting("ends") as counts:
            results.append((step(model, inputs | given), images.grad))
        assert ("" in counts) == (len(results) == 1)
    assert_close(*results)


@on_four
@pytest.mark.slow
def test_tensor_and_sequence_parallelism():
    models.start(**TP)
    for description in (DENSE, CLASSIC, PREDICTING):
        compare({**description, **TP}, batch(2, 13))
        compare({**description, **SP}, batch(2, 14))
    compare({**DENSE, **SP}, batch(1, 18, packed_seq_params=packing(0, 5, 7, 18)))
    compare({**CLASSIC, **SP}, batch(2, 14, runtime_gather_output=True))
    compare_fused_losses(**SP)

    def watch(model):
        return RANK == 0 and model.output_layer.register_forward_hook(lambda *_: None)

    reason = "output_layer has a hook" if RANK == 0 else "another rank has a hook or code of its own"
    compare({**CLASSIC, **SP}, batch(2, 14), reason, watch)


def large_vocabulary(**description):
    config = models.make_config(num_layers=1, **description)
    return GPTModel(config, get_gpt_layer_local_spec(), 2**15, 512, share_embeddings_and_output_weights=True).cuda()


def compare_fused_losses(**description):
    from autopatch.patches.megatron.kernels import loss

    mask, results = (noise(2, 134) > 0).float(), []
    for model in unsplit.twins(lambda: large_vocabulary(**description)):
        outcomes.forget()
        losses = model(**batch(2, 134), loss_mask=mask)
        (losses * mask).sum().backward()
        results.append((losses.detach(), unsplit.gradients(model)))
        assert [entry["fused"] for entry in outcomes.layers() if entry["rule"] == loss.RULE] == [1]
        assert not loss._latest[model].was_guess_wrong
    assert_close(*results)


def test_the_fused_loss_gets_its_part_of_the_loss_mask():
    models.start()
    compare_fused_losses()


def test_hooks_and_subclasses_see_whole_sequences():
    models.start()
    for name in ("embedding", "embedding.word_embeddings", "decoder", "output_layer"):
        seen = []

        def watch(model, name=name, seen=seen):  # on one rank only, as a script logs
            if RANK == 0:
                model.get_submodule(name).register_forward_hook(lambda _module, _inputs, out: seen.append(out))

        reason = f"{name} has a hook" if RANK == 0 else "another rank has a hook or code of its own"
        compare(CLASSIC, batch(2, 13), reason, watch)
        assert len(seen) == (2 if RANK == 0 else 0)
        values = [x[0] if isinstance(x, tuple) else x for x in seen]
        assert_close(values[:1], values[1:])

    class Pooling(GPTModel):
        def _postprocess(self, hidden_states, **arguments):
            return super()._postprocess(hidden_states=hidden_states - hidden_states.mean(0), **arguments)

    class Accumulating(GPTModel):
        def forward(self, **arguments):
            return super().forward(**arguments).cumsum(1)

    def centre_the_losses(model):
        stock = model.compute_language_model_loss
        model.compute_language_model_loss = lambda labels, logits: stock(labels, logits - logits.mean(0))

    compare(DENSE, batch(2, 13), "other code has replaced _postprocess", lambda x: setattr(x, "__class__", Pooling))
    compare(DENSE, batch(2, 13), "", lambda model: setattr(model, "__class__", Accumulating))
    compare(DENSE, batch(2, 13), "other code has replaced compute_language_model_loss", centre_the_losses)


def test_different_labels_and_embeddings_are_caught():
    models.start()
    with pytest.raises(autopatch.AutopatchError, match="their inputs to decoder differ"):
        models.make_model(**DENSE)(**batch(2, 13, labels=models.tokens(2, 13, RANK)))
    models.seed(RANK)
    with pytest.raises(autopatch.AutopatchError, match="their inputs to decoder differ"):
        models.make_model(**DENSE)(**batch(2, 13))


def test_each_shard_draws_its_own_embedding_dropout():
    models.start()
    model, tokens = models.make_model(**DENSE, positions="none"), torch.ones(1, 8, dtype=torch.long).cuda()
    model.embedding.embedding_dropout.p = 0.5
    diagonal = ~torch.eye(8, dtype=torch.bool).cuda()[None, None]
    assert len(model(tokens, None, diagonal, labels=tokens).unique()) == 8


@pytest.mark.slow(kind="megatron")
@pytest.mark.parametrize("kind", ["ddp", "torch", "megatron"])
def test_wrappers_train_as_without_the_split(kind):
    def train(kind, is_split, per_token):
        models.start()
        tied = {"tied": True} if kind != "torch" else {}
        model = models.make_model(spec="te", num_layers=1, calculate_per_token_loss=per_token, **tied)
        is_own = kind == "megatron"
        options = distributed.DistributedDataParallelConfig(
            use_megatron_fsdp=is_own,
            use_distributed_optimizer=is_own,
            data_parallel_sharding_strategy="optim_grads_params",
        )
        wrappers = {
            "ddp": distributed.DistributedDataParallel,
            "torch": distributed.TorchFullyShardedDataParallel,
            "megatron": FullyShardedDataParallel,
        }
        model = wrappers[kind](model.config, options, model if is_split else unsplit.left_whole(model))
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2, use_distributed_optimizer=is_own), [model])
        figures = []
        for length in (9, 12):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            losses = model(**batch(2, length))
            (losses.sum() if per_token else losses.mean()).backward()
            distributed.finalize_model_grads([model], torch.tensor(2 * length, device="cuda") if per_token else None)
            figures.append((losses.mean().item(), float(optimizer.step()[1])))
        return torch.tensor(figures)

    for per_token in (False, True):
        with counting("ends") as counts:
            found = train(kind, True, per_token)
        assert_close(found, train(kind, False, per_token))
        assert counts == {"": 2}


@pytest.mark.parametrize("has_mask", [False, True], ids=["no mask", "square mask"])
def test_a_plain_step_allocates_nothing_of_the_whole_sequences_size(has_mask):
    # The projections and the vocabulary are no wider than the hidden size, so only a whole tensor can reach this size.
    models.start()
    rows, length, narrow = 3, 255, {"ffn_hidden_size": 32, "kv_channels": 2}
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1).cuda() if has_mask else None
    largest = []
    for model in unsplit.twins(lambda: models.make_model(**CLASSIC | narrow | {"softmax_type": "vanilla"})):
        model.embedding.position_embeddings.requires_grad_(False)
        with unsplit.Largest() as mode:
            model(**batch(rows, length, attention_mask=mask)).mean().backward()
        largest.append((mode.elements, mode.operator))
    assert largest[0][0] < 0.6 * length * rows * 32 and largest[1][0] >= length * rows * 32, largest
