"""Random streams, collectives and settings of Megatron that only show on two ranks."""

import pytest
import torch
import torch.distributed as dist

from megatron_cases.layout_table import MODELS, PP, TP
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core import tensor_parallel
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from megatron_cases import models

pytestmark = pytest.mark.patched(
    ranks=2, library="megatron", options=["--set=recompute_norm=1", "--set=recompute_norm_num_layers=1"]
)


def same_on_both(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(both, tensor.contiguous())
    return torch.equal(*both)


def test_ranks_share_the_default_stream_and_not_the_forked_one():
    models.start(**TP)
    for _ in range(2):
        with tensor_parallel.get_cuda_rng_tracker().fork():
            assert not same_on_both(torch.rand(4, device="cuda"))
        assert same_on_both(torch.rand(4, device="cuda"))


def test_dropout_leaves_the_ranks_in_step():
    models.start(**TP)
    model = models.make_model(hidden_dropout=0.2, attention_dropout=0.2)
    tokens = models.tokens(2, 200)
    model(tokens, models.positions(tokens), None, labels=tokens).mean().backward()
    assert same_on_both(model.decoder.layers[0].input_layernorm.weight.grad)


def test_a_strided_tensor_is_summed():
    models.start(**TP)
    summed = tensor_parallel.reduce_from_tensor_model_parallel_region(torch.ones(3, 4, device="cuda").t())
    assert torch.equal(summed, torch.full((4, 3), 2.0))


def test_tensors_of_different_sizes_are_gathered():
    models.start(**TP)
    for asynchronous in (False, True):
        parts = [torch.empty(size, 2, device="cuda") for size in (0, 3)]
        work = dist.all_gather(parts, torch.full_like(parts[dist.get_rank()], 7), async_op=asynchronous)
        assert work.wait() if asynchronous else work is None
        assert torch.equal(torch.cat(parts), torch.full((3, 2), 7.0))


@torch.inference_mode()
def test_cached_decoding():
    models.start(**TP)
    for description in (MODELS["dense"], {**MODELS["mla"], "spec": "te"}):
        model, tokens = models.make_model(**description).eval(), models.tokens(2, 12)
        expected = model(tokens, models.positions(tokens), None, runtime_gather_output=True)
        context = StaticInferenceContext(2, 12)
        for piece in tokens.split([5, 5, 1, 1], 1):
            places = models.positions(piece, context.sequence_len_offset)
            logits = model(piece, places, None, inference_context=context, runtime_gather_output=True)
            context.sequence_len_offset += piece.size(1)
            torch.testing.assert_close(logits[:, -1], expected[:, context.sequence_len_offset - 1])


def test_experts_with_tensor_parallelism_alone_are_refused_before_training():
    models.start(**TP)
    with pytest.raises(RuntimeError, match=r"tensor_model_parallel_size=2 and sequence_parallel=False, as every"):
        get_megatron_optimizer(OptimizerConfig(lr=0.1), [models.make_model(**MODELS["moe"], **TP)])


def test_set_beats_the_config_and_counts_in_each_stage():
    models.start(**PP)
    model = models.make_model(**PP, recompute_norm=False)
    assert [layer.recompute_input_layernorm for layer in model.decoder.layers] == [True, False]
