"""Under --cp, a part of a layer that is not Megatron's runs on the gathered sequence, and the rest stays split."""

import copy
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import autopatch
from autopatch.base import outcomes
from megatron_cases.layout_table import EXPERTS, FULL_RECOMPUTE, MODELS, SP, TE, TP, selective
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core import parallel_state, tensor_parallel

    from megatron_cases import models, twins, unsplit

pytestmark = [
    pytest.mark.patched(ranks=2, options=["--cp=2"], library="megatron"),
    pytest.mark.needs("megatron-core>=0.16"),
]
RANK = int(os.environ.get("RANK", 0))
DENSE, MLA = ({**MODELS[name], "num_layers": 2} for name in ("dense", "mla"))
MOE = {**DENSE, **EXPERTS, "moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 2.0}


@pytest.fixture(autouse=True)
def empty_report():
    outcomes.forget()


def mixed(x):
    """Mixes tokens in both directions, and depends on the length."""
    return x + 0.5 * x.roll(1, 0) + x.mean(0, keepdim=True)


def mixing(module, change=mixed, method="forward"):
    """Gives the module a subclass that changes its first argument."""

    def forward(self, *args, **kwargs):
        x, *rest = args or [kwargs.pop("hidden_states")]
        return getattr(super(kind, self), method)(change(x), *rest, **kwargs)

    module.__class__ = kind = type(f"Mixing{type(module).__name__}", (type(module),), {method: forward})


def model_with(description, *places, edit=mixing):
    model = models.make_model(**description)
    for place in places:
        edit(model.decoder.get_submodule(place))
    return model


def whole_parts():
    """Returns the parts that the report has named since the last call."""
    entries = autopatch.status()["whole"]
    outcomes.forget()
    assert all(0 < entry["share"] <= 1 for entry in entries)
    return sorted(name for entry in entries for part in entry["parts"] for name in part["modules"])


def tokens_seen(model, place, arguments):
    seen = []
    handle = model.decoder.get_submodule(place).register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    twins.step(model, **arguments)
    handle.remove()
    return set(seen)


PLACES = [
    (DENSE, "layers.0"), (DENSE, "layers.1.self_attention"), (DENSE, "layers.0.mlp"), (DENSE, "final_layernorm"),
    (DENSE, "layers.0.self_attention.core_attention"), (DENSE, "layers.0.self_attention.linear_qkv"),
    (DENSE, "layers.0.self_attention.linear_proj"), (DENSE, "layers.0.mlp.linear_fc2"),
    ({**DENSE, **selective("layernorm", "mlp", "core_attn")}, "layers.0.pre_mlp_layernorm"),
    ({**DENSE, **selective("layernorm", "mlp", "core_attn")}, "layers.0"),
    ({**DENSE, **TE, **FULL_RECOMPUTE}, "layers.1"),
    ({**MLA, **FULL_RECOMPUTE}, "layers.0.self_attention"), (MLA, "layers.0"),
    ({**MLA, **selective("mla_up_proj")}, "layers.0.self_attention.linear_kv_up_proj"),
    (MOE, "layers.0.mlp"), (MOE, "layers.0.mlp.router"), (MOE, "layers.0"),
]  # fmt: skip


@pytest.mark.parametrize(
    "places", [PLACES[:3], pytest.param(PLACES[3:], marks=pytest.mark.slow)], ids=["main", "others"]
)
def test_the_smallest_part_runs_whole(places):
    models.start()
    arguments = {**twins.batch(2, 13), "attention_mask": unsplit.noise(2, 1, 13, 13) > 0.5}
    for description, place in places:
        split = twins.compare(partial(model_with, description, place), arguments)
        assert whole_parts() == [place]
        if description is DENSE:  # even inside a layer that runs whole
            assert tokens_seen(split, "layers.0.mlp.linear_fc1", arguments) == {
                13 if place == "layers.0.mlp" else 7 - RANK
            }


@pytest.mark.slow
def test_packed_sequences():
    models.start()
    arguments = {**twins.batch(1, 17), "packed_seq_params": twins.packing([5, 1, 8], [6, 1, 10])}
    for description in (DENSE, {**MLA, **FULL_RECOMPUTE}):
        for place in ("layers.0", "layers.0.self_attention", "layers.0.self_attention.core_attention"):
            twins.compare(partial(model_with, description, place), arguments)


@pytest.mark.slow
def test_parts_within_parts_and_unknown_children():
    models.start()
    places = ["layers.0", "layers.0.mlp.linear_fc1", "layers.1.mlp", "layers.1.self_attention"]
    twins.compare(partial(model_with, DENSE, *places), twins.batch(2, 13))
    assert whole_parts() == sorted(places)
    twins.compare(partial(model_with, MOE, "layers.0.mlp.experts.local_experts.1"), twins.batch(2, 13))
    assert whole_parts() == ["layers.0.mlp"]


@pytest.mark.slow
def test_other_ways_to_change_a_layer(monkeypatch):
    models.start()

    def replace_forward(mlp):
        mlp.forward = lambda x, **kwargs: type(mlp).forward(mlp, mixed(x), **kwargs)

    def replace_residual(layer):
        layer.mlp_bda = lambda *_: lambda output, residual, _: mixed(output[0]) + residual

    def wrap_layers(layers):
        layers[0] = checkpoint_wrapper(layers[0])

    for edit, place in ((replace_forward, "layers.0.mlp"), (replace_residual, "layers.1"), (wrap_layers, "layers")):
        split = twins.compare(partial(model_with, DENSE, place, edit=edit), twins.batch(2, 13))
        assert whole_parts() == ["layers.0" if place == "layers" else place]
    kind = type(split.decoder.layers[1].mlp)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x, **kwargs: forward(self, mixed(x), **kwargs))
    twins.compare(partial(model_with, DENSE), twins.batch(2, 13))
    assert whole_parts() == ["layers.0.mlp", "layers.1.mlp"]


@pytest.mark.slow
def test_code_around_forward_makes_the_parent_whole():
    models.start()
    for place, whole in (("layers.0.mlp", ["layers.0"]), ("layers.1", [])):  # the latter makes the block whole
        twins.compare(partial(model_with, DENSE, place, edit=partial(mixing, method="__call__")), twins.batch(2, 13))
        assert whole_parts() == whole


@pytest.mark.slow
def test_cross_attention_with_a_window():
    from megatron.core.models.T5.t5_spec import decoder_model_with_local_spec
    from megatron.core.transformer.transformer_block import TransformerBlock

    models.start()
    results, config = [], models.make_config(num_layers=2, window_size=(3, 3))
    for block in twins.under_cp(lambda: TransformerBlock(config, decoder_model_with_local_spec()).cuda()):
        states, memory = (unsplit.noise(13, 2, 32, seed=seed).requires_grad_() for seed in (1, 2))
        (output := block(states, None, memory, unsplit.noise(2, 1, 13, 13) > 1)).sin().sum().backward()
        results.append([output, states.grad, memory.grad, unsplit.gradients(block)])
    unsplit.assert_close(*results)
    assert whole_parts() == ["layers.0.cross_attention", "layers.1.cross_attention"]


@pytest.mark.slow
def test_on_the_npu(npu):
    models.start()
    twins.compare(partial(model_with, DENSE, "layers.0", "layers.1.input_layernorm"), twins.batch(2, 13))
    check_dropout({})


def test_a_block_with_its_own_loop_runs_whole():
    models.start()

    def own_loop(block):
        class Own(type(block)):
            def _checkpointed_forward(self, hidden_states, **kwargs):
                return super()._checkpointed_forward(mixed(hidden_states), **kwargs)

        block.__class__ = Own

    twins.compare(partial(model_with, {**DENSE, **FULL_RECOMPUTE}, "", edit=own_loop), twins.batch(2, 13))
    assert any("all of decoder runs whole" in warning for warning in autopatch.status()["warnings"])


@pytest.mark.slow
def test_multi_token_prediction():
    models.start()

    def build(place):
        mixing((model := models.make_model(**DENSE, mtp_num_layers=1)).mtp.get_submodule(place))
        return model

    for place in ("layers.0.transformer_layer", "layers.0.transformer_layer.mlp", "layers.0.eh_proj"):
        twins.compare(partial(build, place), twins.batch(2, 13))


def test_a_norm_of_the_scripts_own_stays_split_if_it_is_token_wise():
    models.start()
    places = ["layers.0.input_layernorm", "layers.1.self_attention.q_layernorm"]
    for change, expected in ((lambda x: x * x.sigmoid(), []), (mixed, places), (lambda x: x + 1 / len(x), places)):
        outcomes.forget()
        edit = partial(mixing, change=change)
        twins.compare(partial(model_with, {**DENSE, "qk_layernorm": True}, *places, edit=edit), twins.batch(2, 12))
        assert whole_parts() == expected


class Indexed(torch.nn.Module):
    """Is called as Megatron's sparse attention is, with the hidden states and the latent queries."""

    def forward(self, query, key, value, attention_mask, x, qr, **_):
        bias = torch.einsum("qb,kb->bqk", qr.mean(-1), x.mean(-1))[:, None]
        output = F.scaled_dot_product_attention(*(part.permute(1, 2, 0, 3) for part in (query, key, value)), bias)
        return output.permute(2, 0, 1, 3).flatten(2)


def test_an_indexer_gets_whole_inputs():
    models.start()

    def index(attention):
        attention.config, attention.core_attention = copy.copy(attention.config), Indexed()
        attention.config.experimental_attention_variant = "dsa"

    twins.compare(partial(model_with, MLA, "layers.0.self_attention", edit=index), twins.batch(2, 13))


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so it needs the whole gradient and not one rank's share."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def test_a_whole_part_sees_the_whole_gradient():
    models.start()
    twins.compare(
        partial(model_with, DENSE, "layers.0", edit=partial(mixing, change=Clipped.apply)), twins.batch(2, 13)
    )


def check_dropout(layout):
    """All ranks draw one mask, a new one in each call, and the same again when it is recomputed."""
    results, group = [], parallel_state.get_data_parallel_group(with_context_parallel=True)
    for recompute in ({}, FULL_RECOMPUTE, selective("mlp")):
        masks = []

        def drop(x, masks=masks):
            with tensor_parallel.get_cuda_rng_tracker().fork(tensor_parallel.get_expert_parallel_rng_tracker_name()):
                tracked = F.dropout(torch.ones_like(x), 0.5)
            masks.append(torch.stack([F.dropout(torch.ones_like(x), 0.5), tracked]))
            return x * masks[-1].mean(0)

        models.seed(2)
        description, places = {**DENSE, **layout, **recompute, "hidden_dropout": 0.2}, ("layers.0.mlp", "layers.1")
        model = twins.under_cp(partial(model_with, description, *places, edit=partial(mixing, change=drop)))[1]
        results.append([twins.step(model, **twins.batch(2, 14)) for _ in range(2)][1])
        first = torch.stack(masks)[:, 0].contiguous()
        total = first.clone()
        dist.all_reduce(total, group=group)
        assert torch.equal(total, 2 * first)
        assert len({mask.cpu().numpy().tobytes() for pair in masks for mask in pair}) == 8
    for found in results[1:]:
        twins.same(found, results[0])
    return first


def test_dropout():
    models.start()
    check_dropout({})
    model = twins.under_cp(partial(model_with, DENSE, "layers.0"))[1]
    before = torch.cuda.get_rng_state(), set(tensor_parallel.get_cuda_rng_tracker().get_states())
    twins.step(model, **twins.batch(1, 8))
    assert torch.equal(torch.cuda.get_rng_state(), before[0])
    assert set(tensor_parallel.get_cuda_rng_tracker().get_states()) == before[1]


def test_a_copy_of_a_model_has_its_own_parts():
    models.start()
    whole, split = twins.under_cp(partial(model_with, DENSE, "layers.0"))
    twins.step(split, **twins.batch(1, 8))
    layer = split.decoder.layers[0]
    groups = {id(group): group for group in dist.distributed_c10d._world.pg_map}
    split.decoder.layers[0] = copy.deepcopy(layer, groups)
    for parameter in layer.parameters():
        parameter.data.zero_()
    twins.same(twins.step(split, **twins.batch(1, 8)), twins.step(whole, **twins.batch(1, 8)))


def test_a_part_that_changes_the_length_is_refused():
    models.start()
    split = twins.under_cp(partial(model_with, DENSE, "layers.1.mlp", edit=partial(mixing, change=lambda x: x[:1])))[1]
    with pytest.raises(autopatch.AutopatchError, match=r"the output of layers\.1\.mlp has the shape \(1, 1, 32\)"):
        twins.step(split, **twins.batch(1, 8))


@pytest.mark.slow
@pytest.mark.patched(ranks=4)
@pytest.mark.parametrize("layout", [TP, SP], ids=["tensor", "sequence"])
def test_with_tensor_parallelism(layout):
    models.start(**layout)
    for description, place in PLACES:
        if layout is SP or "num_moe_experts" not in description:
            twins.compare(partial(model_with, {**description, **layout}, place), twins.batch(2, 14))
    masks = check_dropout(layout)
    total = masks.clone()
    dist.all_reduce(total, group=parallel_state.get_tensor_model_parallel_group())
    assert torch.equal(total, 2 * masks) == (layout is TP)


@pytest.mark.slow
@pytest.mark.patched(options=("--cp=2", "--set=recompute=layer"))
def test_with_the_setting_recompute():
    models.start()
    for places in ((), ("layers.0",), ("layers.0.mlp", "layers.1.self_attention")):
        twins.compare(partial(model_with, DENSE, *places), twins.batch(2, 14))
