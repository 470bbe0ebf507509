"""Context parallelism beside the same model unsplit. --cp is the number of ranks."""

import copy
import os
from contextlib import contextmanager
from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import autopatch
from megatron_cases import SPLIT_IN_FOUR, SPLIT_IN_TWO
from megatron_cases.layout_table import EXPERTS, FULL_RECOMPUTE, MODELS, TE, selective
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core import parallel_state, tensor_parallel, utils
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.T5.t5_spec import decoder_model_with_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
    from megatron.core.transformer.transformer_block import TransformerBlock

    from megatron_cases import models, three_towers, unsplit

pytestmark = [
    pytest.mark.patched(ranks=2, options=SPLIT_IN_TWO, library="megatron"),
    pytest.mark.needs("megatron-core>=0.16"),  # before, the ViT's specs import Transformer Engine
    pytest.mark.xdist_group("megatron split"),
]
FOUR = pytest.param(4, id="4 ranks", marks=pytest.mark.patched(ranks=4, options=SPLIT_IN_FOUR))
on_two_and_four = pytest.mark.parametrize("ranks", [pytest.param(2, id="2 ranks"), FOUR])

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
OWN = {"context_parallel_size": RANKS}
DENSE, MLA = ({**MODELS[name], "num_layers": 2} for name in ("dense", "mla"))
ODD_HEADS = {**DENSE, "num_attention_heads": 9, "num_query_groups": 3, "kv_channels": 4, "softmax_type": "learnable"}
ONE_HEAD = {**DENSE, "num_attention_heads": 1, "num_query_groups": 1}


@pytest.fixture(scope="module", autouse=True)
def towers():
    """While this model lives, every cp.NAME of the options has a tower."""
    models.start()
    return three_towers.build()


@contextmanager
def refused(message):
    with pytest.raises(autopatch.AutopatchError, match=message):
        yield


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5 * max(1, expected.abs().max().item()))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3)).cuda()


def mean_of_ranks(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total / RANKS


def same_on_all_ranks(tensor):
    return torch.allclose(mean_of_ranks(tensor), tensor)


def requests(length, heads):
    """Arguments for the whole sequence, beside the tokens."""
    padding = torch.zeros(2, 1, 1, length, dtype=torch.bool, device="cuda")
    padding[0, ..., :3] = padding[1, ..., -5:] = True
    return {
        "padding": {"attention_mask": padding},
        "square": {"attention_mask": noise(2, 1, length, length) > 0.5},
        "bias": {"attention_bias": noise(1, heads, length, length).requires_grad_()},
        "plain": {},
    }


CASES = [
    (DENSE, "padding"), (DENSE, "square"), ({**DENSE, **TE}, "square"), (ODD_HEADS, "bias"), (ONE_HEAD, "plain"),
    ({**DENSE, "window_size": (2, 0)}, "plain"), ({**DENSE, "window_size": (11, 1)}, "padding"),
    ({**MLA, "rope_type": "yarn"}, "padding"),
]  # fmt: skip


def run(model, tokens, labels, positions, attention_mask=None, attention_bias=None, **arguments):
    """Each token's loss, and the gradients of their sum."""
    extra = {"attention_bias": attention_bias}
    losses = model(tokens, positions, attention_mask, labels=labels, extra_block_kwargs=extra, **arguments)
    losses.sum().backward()
    return losses.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def batch(rows, length):
    tokens = models.tokens(rows, length)
    return {"tokens": tokens, "labels": models.tokens(rows, length, 1), "positions": models.positions(tokens)}


def packing(lengths, padded):
    edges, wide = (torch.tensor([0, *accumulate(sizes)], dtype=torch.int32).cuda() for sizes in (lengths, padded))
    return PackedSeqParams("thd", edges, edges, wide, wide, max(padded), max(padded))


def twins(build):
    """The first stays whole."""
    holder = torch.nn.Module()
    holder.vit, holder.text = unsplit.left_whole(models.shake(build())), build()
    holder.text.load_state_dict(holder.vit.state_dict())
    return holder.vit, holder.text


def compare(description, arguments):
    whole, split = twins(lambda: models.make_model(**description))
    tokens_seen = []
    norm = split.decoder.final_layernorm
    norm.register_forward_pre_hook(lambda _, inputs: tokens_seen.append(len(inputs[0])))
    copied = copy.deepcopy(arguments)
    for found, expected in zip(run(split, **copied), run(whole, **arguments), strict=True):
        close(found, expected)
    if "attention_bias" in arguments:
        close(copied["attention_bias"].grad, arguments["attention_bias"].grad)
    assert tokens_seen == [len(range(RANK, arguments["tokens"].size(1), RANKS))]


@on_two_and_four
def test_masks_windows_biases_and_head_counts(ranks):
    models.start()
    for description, request in CASES:
        compare(description, {**batch(2, 13), **requests(13, description.get("num_attention_heads", 4))[request]})


@on_two_and_four
def test_packed_sequences(ranks):
    models.start()
    for description in (DENSE, {**MLA, **selective("core_attn")}, {**DENSE, **FULL_RECOMPUTE}):
        compare(description, {**batch(1, 17), "packed_seq_params": packing([5, 1, 8], [6, 1, 10])})


def test_routers_weigh_the_whole_sequence():
    models.start()
    experts = {**DENSE, **EXPERTS, "moe_z_loss_coeff": 0.5}
    balanced = {
        "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss", "global_aux_loss"],
        "moe_aux_loss_coeff": [1.0, 2.0, 3.0],
    }
    padding = noise(2, 13) > 0.5
    compare({**experts, **balanced}, {**batch(2, 13), "padding_mask": padding})
    compare({**experts, "moe_expert_capacity_factor": 0.7}, batch(2, 13))
    compare({**experts, "moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0}, batch(2, 13))


def test_multi_token_prediction():
    models.start()
    whole, split = twins(lambda: models.make_model(**DENSE, mtp_num_layers=1))
    close(run(split, **batch(2, 13))[1], run(whole, **batch(2, 13))[1])


def test_fully_sharded():
    models.start()
    whole, split = twins(lambda: models.make_model(**DENSE))
    expected = run(whole, **batch(2, 13))[1]
    for part in (*split.decoder.layers, split):
        fully_shard(part, mesh=DeviceMesh.from_group(dist.group.WORLD, "cuda"))
    split(models.tokens(2, 13), None, None, labels=batch(2, 13)["labels"]).sum().backward()
    close(torch.cat([parameter.grad.full_tensor().flatten() for parameter in split.parameters()]), expected)
    fully_shard(
        (model := models.make_model(**DENSE)).decoder.layers[0],
        mesh=DeviceMesh.from_group(parallel_state.get_data_parallel_group(), "cuda"),
    )
    with refused("FSDP's mesh leaves out the ranks"):
        run(model, **batch(2, 13))


def test_cross_attention():
    models.start()
    results = []
    for block in twins(lambda: TransformerBlock(models.make_config(num_layers=2), decoder_model_with_local_spec())):
        states, memory = noise(13, 2, 32).requires_grad_(), noise(7, 2, 32).requires_grad_()
        output = block.cuda()(states, None, memory, noise(2, 1, 13, 7) > 1)
        (output * noise(13, 2, 32)).sum().backward()
        results.append(torch.cat([output, states.grad, memory.grad]))
    close(*results)


@torch.inference_mode()
def test_logits_with_and_without_a_cache():
    models.start()
    whole, split = (model.eval() for model in twins(lambda: models.make_model(**DENSE)))
    tokens, cache = models.tokens(2, 9), StaticInferenceContext(2, 9)
    expected = whole(tokens, None, None)
    close(split(tokens, None, None), expected)
    close(split(tokens[:, :1], None, None), expected[:, :1])
    for piece in tokens.split([8, 1], 1):
        logits = split(piece, None, None, inference_context=cache, runtime_gather_output=True)
        cache.sequence_len_offset += piece.size(1)
        close(logits[:, -1], expected[:, cache.sequence_len_offset - 1])


def test_dropout_differs_by_rank_and_leaves_the_streams_in_step():
    models.start()
    gradients = []
    for recompute in ({}, FULL_RECOMPUTE):
        models.seed(2)
        model = models.make_model(**DENSE, **recompute, hidden_dropout=0.3, attention_dropout=0.3)
        first, second = (run(model, **batch(2, 13)) for _ in range(2))
        assert not torch.allclose(first[0], second[0])
        gradients.append(second[1])
        with tensor_parallel.get_cuda_rng_tracker().fork():
            assert same_on_all_ranks(torch.rand(4, device="cuda"))
    close(*gradients)
    # With every token alike, only dropout tells the shards apart.
    block = TransformerBlock(models.make_config(num_layers=1, hidden_dropout=0.5), get_gpt_layer_local_spec()).cuda()
    shards = block(noise(1, 1, 32).repeat(2 * RANKS, 1, 1), None).chunk(RANKS)
    assert not torch.allclose(shards[0], shards[1], atol=1e-3)


def test_a_block_without_dropout_draws_nothing():
    models.start()
    model = models.make_model(**DENSE)
    before = torch.cuda.get_rng_state()
    run(model, **batch(1, 8))
    assert torch.equal(torch.cuda.get_rng_state(), before)


@on_two_and_four
def test_different_batches_are_caught(ranks):
    models.start()
    model, tokens = models.make_model(**DENSE), models.tokens(2, 200)
    one_changed = tokens.clone()
    one_changed[1, 77] = (tokens[1, 77] + 1) % models.VOCABULARY
    for other in (one_changed, tokens.flip(0), tokens[:, 1:]):
        with refused("share each sequence, and their inputs to decoder differ.*get_data_parallel_rank"):
            model(other if RANK == RANKS - 1 else tokens, None, None)


def test_a_step_with_unreduced_gradients_is_refused():
    models.start()
    model = models.make_model(**DENSE)
    model = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1), [model])
    model(models.tokens(1, 8), None, None).sum().backward()
    with refused("steps before the gradients are reduced.*finalize_model_grads"):
        optimizer.step()
    model.finish_grad_sync()
    assert optimizer.step()[0]


def test_what_cannot_be_split_is_refused():
    models.start()

    split = models.make_model(**DENSE)
    padded = {**DENSE, **EXPERTS, "moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True}
    with refused("moe_pad_expert_input_to_capacity is set"):
        run(models.make_model(**padded), **batch(1, 8))
    groups = ProcessGroupCollection.use_mpu_process_groups(["dp", "tp", "pp", "ep", "expt_dp"])
    with refused("leaves out the ranks that share a sequence"):
        DistributedDataParallel(split.config, DistributedDataParallelConfig(), split, pg_collection=groups)
    with refused(f"--cp is {RANKS}, and the script asks for context_parallel_size=3"):
        parallel_state.initialize_model_parallel(context_parallel_size=3)
    with refused(f"needs a multiple of {2 * RANKS} ranks.*--nproc-per-node {2 * RANKS}"):
        parallel_state.initialize_model_parallel(2)


# From here on, the script asks for context parallelism and cuts its batches by itself.


def own_twins(description):
    groups = ProcessGroupCollection.use_mpu_process_groups()
    groups.cp = groups.tp_cp = groups.tp  # one rank
    whole, split = models.make_model(groups=groups, **description), models.make_model(**description, **OWN)
    split.load_state_dict(models.shake(whole).state_dict())
    return whole, split


def cut(tensor, dim=1):
    chunks = tensor.chunk(2 * RANKS, dim)
    return torch.cat([chunks[RANK], chunks[-1 - RANK]], dim)


@on_two_and_four
def test_own_size_with_masks_windows_biases_and_head_counts(ranks):
    models.start(**OWN)
    for number, (description, request) in enumerate(CASES):
        whole, split = own_twins(description)
        extra, shards = (requests(16, whole.config.num_attention_heads)[request] for _ in range(2))
        losses, gradients = run(whole, **batch(2, 16), **extra)
        dim = 2 if request != "padding" else 3 if number % 2 == 0 else None  # a padding mask may be left whole
        found = run(
            split,
            **{name: cut(tensor) for name, tensor in batch(2, 16).items()},
            **{name: tensor if dim is None else cut(tensor, dim) for name, tensor in shards.items()},
        )
        close(found[0], cut(losses))
        close(mean_of_ranks(found[1]) * RANKS, gradients)
        if request == "bias":
            close(mean_of_ranks(shards["attention_bias"].grad) * RANKS, extra["attention_bias"].grad)


@on_two_and_four
def test_own_size_with_packed_sequences(ranks):
    models.start(**OWN)
    packed = packing([5, 16, 1], [8, 16, 8])
    for description in (DENSE, MLA):
        whole, split = own_twins(description)
        losses, gradients = run(whole, **batch(1, 32), packed_seq_params=packed)
        if hasattr(utils, "get_thd_batch_on_this_cp_rank"):
            edges = packed.cu_seqlens_q, packed.cu_seqlens_q_padded
            own, given = utils.get_thd_batch_on_this_cp_rank(batch(1, 32), *edges, torch.tensor([16]))
        else:
            parts = {name: tensor.split([8, 16, 8], 1) for name, tensor in batch(1, 32).items()}
            own, given = {name: torch.cat([cut(part) for part in parts[name]], 1) for name in parts}, packed
        found = run(split, **own, packed_seq_params=given)
        close(found[0], torch.cat([cut(part) for part in losses.split([8, 16, 8], 1)], 1))
        close(mean_of_ranks(found[1]) * RANKS, gradients)


@on_two_and_four
def test_own_size_with_a_group_for_one_layer(ranks):
    models.start(**OWN)
    config = models.make_config(context_parallel_size=2)
    pairs = ProcessGroupCollection(tp=parallel_state.get_tensor_model_parallel_group(), cp=dist.new_subgroups(2)[0])
    split = DotProductAttention(config, 1, AttnMaskType.causal, "self", pg_collection=pairs)
    assert split.config is config and config.context_parallel_size == 2
    parts = noise(3, 8, 1, 4, 8) + RANK // 2  # each pair has a sequence of its own
    own = [[0, 1, 6, 7], [2, 3, 4, 5]][RANK % 2]
    query, key, value = parts.cpu().double().permute(0, 2, 3, 1, 4)
    scores = (query @ key.mT / 8**0.5).masked_fill(torch.ones(8, 8, dtype=torch.bool).triu(1), -torch.inf)
    expected = (scores.softmax(-1) @ value).permute(2, 0, 1, 3).flatten(2)
    close(split(*parts[:, own], None).cpu(), expected[own].float())


def test_own_size_with_multi_token_prediction():
    models.start(**OWN)
    MTPLossLoggingHelper.tracker.clear()  # of an earlier model's losses
    description = {**DENSE, "mtp_num_layers": 1, "calculate_per_token_loss": True}
    found = run(models.shake(models.make_model(**description, **OWN)), **{n: cut(t) for n, t in batch(2, 16).items()})
    with refused("multi-token prediction would divide"):
        models.make_model(**DENSE, **OWN, mtp_num_layers=1)
    models.start()  # its layer takes no groups of its own
    holder = torch.nn.ModuleDict({"vit": models.shake(models.make_model(**description))})
    close(mean_of_ranks(found[1]) * RANKS, run(holder.vit, **batch(2, 16))[1])


def test_own_size_with_router_losses_for_each_token():
    models.start(**OWN)
    balanced = {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 2.0, "moe_z_loss_coeff": 0.5}
    whole, split = own_twins({**DENSE, **EXPERTS, **balanced, "calculate_per_token_loss": True})

    def gradients(model, tokens):
        def loss_of(losses):
            return losses.sum(), torch.tensor(losses.numel()), None

        model.model_type, MoEAuxLossAutoScaler.main_loss_backward_scale = None, None
        get_forward_backward_func()(
            forward_step_func=lambda _, model: (model(tokens, None, None, labels=tokens), loss_of), model=model,
            data_iterator=None, num_microbatches=1, seq_length=16, micro_batch_size=2,
        )  # fmt: skip
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    tokens = models.tokens(2, 16)
    close(mean_of_ranks(gradients(split, cut(tokens))) * RANKS, gradients(whole, tokens))


def test_own_size_refusals():
    models.start(**OWN)
    model, own = models.make_model(**DENSE, **OWN), {name: cut(tensor) for name, tensor in batch(1, 16).items()}
    length = 16 // RANKS
    with refused("covers only this rank's keys"):
        run(model, **own, attention_mask=noise(1, 1, length, length) > 0)
    unrotated = models.make_model(**DENSE, **OWN, positions="learned_absolute")
    with refused(f"needs it padded to a multiple of {2 * RANKS}"):
        run(unrotated, **batch(1, 3))
    with refused("cu_seqlens must count the tokens of all ranks"):
        run(unrotated, **own, packed_seq_params=packing([length], [length]))
    with refused("a key cache needs whole sequences"):
        model.eval()(own["tokens"], None, None, inference_context=StaticInferenceContext(1, 16))
    with refused("has cross-attention"):
        TransformerBlock(models.make_config(**OWN), decoder_model_with_local_spec())
    holder = torch.nn.ModuleDict({"visual": models.make_model(**DENSE, **OWN)})
    with refused(f"cp.vit is 1, and the config of visual has context_parallel_size={RANKS}"):
        run(holder.visual, **own)
