"""A tower that is smaller than --cp gives each of its groups a share of the batch."""

import os
import random
from itertools import accumulate, pairwise

import pytest
import torch

from megatron_cases import SPLIT_IN_FOUR
from megatron_cases.layout_table import EXPERTS, FULL_RECOMPUTE, selective
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.models.T5.t5_spec import decoder_model_with_local_spec
    from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_transformer_engine_spec
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.mlp import MLP
    from megatron.core.transformer.transformer_block import TransformerBlock

    from autopatch.patches.megatron.context_parallel import shares
    from megatron_cases import models, three_towers, unsplit
    from megatron_cases.unsplit import assert_close, counting, noise

pytestmark = [
    pytest.mark.patched(ranks=2, options=["--cp=2", "--set=cp.vit=1", "--set=cp_wait=1"], library="megatron"),
    pytest.mark.needs("megatron-core==0.16.*"),
]
ON_FOUR = [pytest.mark.patched(ranks=4, options=SPLIT_IN_FOUR), pytest.mark.slow]
each_tower = pytest.mark.parametrize(
    "tower", ["vit", pytest.param("visual", marks=ON_FOUR), pytest.param("audio", marks=ON_FOUR)]
)
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
FLOATS = ("hidden_states", "context", "attention_bias", "rotary_pos_emb")
ONE_SAMPLE = "it has one sample, or tokens outside its sequences"


@pytest.fixture(scope="module", autouse=True)
def towers():
    """While this model lives, every cp.NAME of the options has a tower."""
    models.start()
    return three_towers.build()


def twins(tower, spec=None, **description):
    config = models.make_config(**{"num_layers": 1, **description})
    spec = spec or get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    return [
        x[tower] for x in unsplit.twins(lambda: torch.nn.ModuleDict({tower: TransformerBlock(config, spec)}).cuda())
    ]


def compare(blocks, why_whole="", **arguments):
    """Returns the tokens and the samples of the first hidden states that the split block saves for backward."""
    results, shapes = [], []

    def note_shape(saved):
        shapes.extend([saved.shape[:2]] if saved.dim() == 3 and saved.size(2) == 32 else [])
        return saved

    for block in blocks:
        given = {"attention_mask": None, **arguments}
        floats = {name: given[name].clone().requires_grad_() for name in FLOATS if name in given}
        with counting("shares") as counts, torch.autograd.graph.saved_tensors_hooks(note_shape, lambda x: x):
            output = block(**given | floats)
        (output * noise(*output.shape, seed=4)).sum().backward()
        results.append((output.detach(), unsplit.gradients(block), [x.grad for x in floats.values()], shapes[0]))
        block.zero_grad()
        assert counts == ({why_whole: 1} if block is blocks[0] else {})
    assert_close(results[0][:3], results[1][:3])
    return tuple(results[0][3])


@each_tower
def test_batches_of_any_size_with_their_masks_and_biases(tower):
    size = 2 if tower == "audio" else 1
    groups, blocks = RANKS // size, twins(tower, get_vit_layer_with_transformer_engine_spec())
    assert compare(blocks, hidden_states=noise(6, 2 * groups, 32)) == (6 // size, 2)
    compare(blocks, ONE_SAMPLE, hidden_states=noise(7, 1, 32))
    for samples in (2, 3, 5):
        states = noise(7, samples, 32)
        compare(blocks, hidden_states=states, attention_mask=noise(samples, 1, 1, 7) > 0.5)
        compare(
            blocks, hidden_states=states, attention_mask=noise(1, 1, 7, 7) > 0.5, rotary_pos_emb=noise(7, samples, 1, 8)
        )
        compare(blocks, hidden_states=states, attention_bias=noise(samples, 4, 7, 7), rotary_pos_emb=noise(7, 1, 1, 8))
        compare(blocks, hidden_states=states, attention_bias=noise(1, 4, 7, 7))
    crossing = {"context": noise(5, 3, 32), "context_mask": noise(3, 1, 7, 5) > 1}
    compare(twins(tower, decoder_model_with_local_spec()), hidden_states=noise(7, 3, 32), **crossing)


def packing(lengths, padded=None):
    edges, wide = (torch.tensor([0, *accumulate(x)], dtype=torch.int32).cuda() for x in (lengths, padded or lengths))
    longest = max(padded or lengths)
    return PackedSeqParams("thd", edges, edges, padded and wide, padded and wide, longest, longest)


@each_tower
def test_packed_images(tower):
    blocks = twins(tower, get_vit_layer_with_transformer_engine_spec())
    # The first two sequences are as long as the longest, and so as a table that has a row for each position.
    for lengths, padded in [([2, 4, 6], None), ([3, 0, 5, 1, 4, 2], None), ([3, 5], [4, 6])]:
        packed, total = packing(lengths, padded), sum(padded or lengths)
        for rows in (total, packed.max_seqlen_q):
            arguments = {"packed_seq_params": packed, "rotary_pos_emb": noise(rows, 1, 1, 8)}
            assert compare(blocks, hidden_states=noise(total, 1, 32), **arguments)[0] < total
    compare(blocks, ONE_SAMPLE, hidden_states=noise(9, 1, 32), packed_seq_params=packing([9]))


@each_tower
def test_routers_weigh_the_whole_batch(tower):
    kinds = {"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"], "moe_aux_loss_coeff": [1.0, 2.0]}
    balanced = {**EXPERTS, **kinds, "moe_z_loss_coeff": 0.5}
    for recompute in ({}, selective("moe"), FULL_RECOMPUTE):
        compare(twins(tower, **balanced, **recompute), hidden_states=noise(7, 3, 32), padding_mask=noise(3, 7) > 0.5)
    compare(twins(tower, **balanced), hidden_states=noise(9, 1, 32), packed_seq_params=packing([2, 4, 3]))
    compare(twins(tower, **EXPERTS, moe_expert_capacity_factor=0.7), hidden_states=noise(7, 3, 32))


def test_autograd_grad_through_megatrons_ddp():
    results = []
    for block in twins("vit"):
        output = DistributedDataParallel(block.config, DistributedDataParallelConfig(), block)(noise(7, 3, 32), None)
        results.append(torch.autograd.grad((output * noise(7, 3, 32, seed=4)).sum(), list(block.parameters())))
    assert_close(*results)


def test_each_share_draws_its_own_dropout():
    block = twins("vit", hidden_dropout=0.5)[0]
    first, second = block(noise(5, 1, 32).repeat(1, 2, 1), None).unbind(1)
    assert not torch.allclose(first, second, atol=1e-3)


def test_what_may_mix_samples_is_repeated():
    class Centring(MLP):
        def forward(self, states, **arguments):
            return super().forward(states - states.mean(1, keepdim=True), **arguments)

    states = {"hidden_states": noise(7, 4, 32)}
    for block in (blocks := twins("vit")):
        block.layers[0].mlp.__class__ = Centring
    compare(blocks, "layers.0.mlp runs code that may mix samples", **states)

    blocks, seen, elsewhere = twins("vit"), [], "a sample is all masked, or another rank has a hook"
    if RANK == 1:
        blocks[0].layers[0].register_forward_hook(lambda _layer, _inputs, output: seen.append(output[0].size(1)))
    compare(blocks, "layers.0 has a hook" if RANK else elsewhere, **states)
    assert seen == [4] * RANK

    empty = torch.tensor([False, False, True, True]).cuda()[:, None, None, None].expand(4, 1, 1, 7)
    compare(twins("vit", get_vit_layer_with_transformer_engine_spec()), elsewhere, **states, attention_mask=empty)
    compare(twins("vit"), "the ranks have different inputs", hidden_states=noise(7, 4, 32, seed=RANK))


@torch.no_grad()
def test_a_tower_of_size_one_may_be_evaluated_on_one_rank():
    split, whole = twins("vit")
    for ranks, expected in [((0, 1), {"": 1}), ((0,), {"not all ranks made the call": 1})]:
        if RANK in ranks:
            with counting("shares") as counts:
                assert_close(split(noise(7, 4, 32), None), whole(noise(7, 4, 32), None))
            assert counts == expected
        torch.distributed.barrier()


def test_cuts_are_even_and_leave_no_group_idle_while_samples_remain():
    draw = random.Random(0)
    for _ in range(300):
        parts, samples, longest = draw.randint(2, 8), draw.randint(2, 20), draw.choice([1, 9])
        edges = [0, *accumulate(draw.randint(1, longest) for _ in range(samples))]
        cuts = shares._cuts(edges, parts)
        sizes = [stop - start for start, stop in pairwise(cuts)]
        assert set(cuts) <= set(edges) and (cuts[0], cuts[-1], len(sizes)) == (0, edges[-1], parts)
        assert sum(size > 0 for size in sizes) == min(parts, samples) and min(sizes) >= 0
        assert max(sizes) < edges[-1] / parts + longest
