"""Megatron's Mamba and gated delta net on the portable kernels."""

import copy
import importlib.util
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import autopatch
from megatron_cases.layout_table import CP, SP, TP, largest_error
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.utils import get_thd_batch_on_this_cp_rank

    from megatron_cases import documents, models

pytestmark = [
    pytest.mark.patched(ranks=1, library="megatron"),
    pytest.mark.needs("megatron-core==0.16.*"),
]
KINDS = ["MAMBA", "DELTA_NET"]
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def build(kind, **changes):
    models.start(**changes)
    return models.shake(documents.make_model({**getattr(documents, kind), **changes}).cpu()).cuda()


def with_gradients(output, *inputs):
    return [part.cpu().float() for part in (output, *torch.autograd.grad(output.sin().sum(), inputs))]


def mamba_formula(mixer, hidden):
    """Mamba-2's block on [seq, batch, hidden], a token at a time."""
    weights = {name: parameter.cpu().double() for name, parameter in mixer.named_parameters()}
    heads, groups, size, width = mixer.nheads, mixer.ngroups, mixer.d_state, mixer.d_inner
    normed = F.rms_norm(hidden.cpu().double(), hidden.shape[-1:], weights["in_proj.layer_norm_weight"], 1e-5)
    z, xbc, dt = (normed @ weights["in_proj.weight"].T).split([width, width + 2 * groups * size, heads], -1)
    xbc = F.conv1d(
        F.pad(xbc.permute(1, 2, 0), (3, 0)), weights["conv1d.weight"], weights["conv1d.bias"], groups=xbc.size(2)
    )
    x, B, C = F.silu(xbc).permute(2, 0, 1).split([width, groups * size, groups * size], -1)
    B, C = (part.unflatten(-1, (groups, 1, size)).repeat_interleave(heads // groups, 2) for part in (B, C))
    x, dt = x.unflatten(-1, (heads, -1, 1)), F.softplus(dt + weights["dt_bias"])[..., None, None]
    state, rows = 0, []
    for t in range(len(hidden)):
        state = state * torch.exp(-weights["A_log"].exp()[:, None, None] * dt[t]) + dt[t] * x[t] * B[t]
        rows.append((state * C[t]).sum(-1) + weights["D"][:, None] * x[t, ..., 0])
    gated = (torch.stack(rows).flatten(2) * F.silu(z)).unflatten(-1, (groups, -1))
    return (
        F.rms_norm(gated, gated.shape[-1:], eps=1e-5).flatten(2) * weights["norm.weight"] @ weights["out_proj.weight"].T
    )


@pytest.mark.parametrize("is_fused", [True, False])
def test_mamba_matches_its_formula(target, is_fused):
    mixer = build("MAMBA", use_mamba_mem_eff_path=is_fused).decoder.layers[0].mixer
    mixer.chunk_size = 8
    hidden = torch.randn(19, 2, 32, device="cuda", requires_grad=True)
    found, expected = mixer(hidden)[0], mamba_formula(mixer, hidden)
    assert_close(*(with_gradients(one, hidden, *mixer.parameters()) for one in (found, expected)), atol=1e-3, rtol=1e-3)


def test_the_delta_net_matches_megatrons_own_formula(target):
    layer = build("DELTA_NET").decoder.layers[0].self_attention
    hidden = torch.randn(70, 1, 32, device="cuda", requires_grad=True)
    found = with_gradients(layer(hidden, None)[0], hidden, *layer.parameters())
    layer.config = copy.copy(layer.config)
    layer.config.deterministic_mode = True
    assert_close(found, with_gradients(layer(hidden, None)[0], hidden, *layer.parameters()), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_documents_give_what_each_gives_alone(target, kind):
    model, tokens = build(kind), models.tokens(2, 9).clamp(min=1)
    tokens[0, 3] = tokens[1, 0] = tokens[1, 6] = 0
    pieces = [*tokens[:1].split([4, 5], 1), *tokens[1:].split([1, 6, 2], 1)]
    with torch.no_grad():
        expected = torch.cat([model(piece, None, None) for piece in pieces], 1).view(2, 9, -1)
        mask = documents.mask_of(tokens)
        assert_close(model(tokens, None, mask), expected, **CLOSE)
        assert mask.is_pending and mask.any()  # which builds the square
        assert_close(model(tokens, None, mask), expected, **CLOSE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_of_the_scripts_own_is_refused(kind):
    model, tokens = build(kind), documents.with_ends(models.tokens(2, 9))
    with documents.program_arguments(), pytest.raises(autopatch.AutopatchError, match="where the documents"):
        model(tokens, None, documents.mask_of(tokens, is_stock=True))


@pytest.mark.parametrize("groups", [1, 2])
@torch.inference_mode()
def test_mamba_decodes_with_the_static_cache(groups):
    model, tokens = build("MAMBA", mamba_num_groups=groups).eval(), models.tokens(2, 8)
    expected, context = model(tokens, None, None), StaticInferenceContext(2, 8)
    for piece in tokens.split([5, 1, 1, 1], 1):
        logits = model(piece, None, None, inference_context=context, runtime_gather_output=True)
        context.sequence_len_offset += piece.size(1)
        assert_close(logits[:, -1], expected[:, context.sequence_len_offset - 1], **CLOSE)


def test_what_is_not_served_is_named():
    from megatron.core.ssm import mamba_mixer

    with pytest.raises(autopatch.AutopatchError, match="needs the activation SiLU, not gelu"):
        build("DELTA_NET", activation="gelu")
    with pytest.raises(autopatch.AutopatchError, match="does not support return_varlen_states"):
        mamba_mixer.mamba_chunk_scan_combined(*[None] * 6, return_varlen_states=True)
    with pytest.raises(autopatch.AutopatchError, match="dynamic batching needs the real mamba_ssm"):
        build("MAMBA").decoder.layers[0].mixer._dynamic_inference(None, None)


def test_other_libraries_still_find_no_package():
    build("MAMBA"), build("DELTA_NET")
    assert not any(map(importlib.util.find_spec, ("mamba_ssm", "causal_conv1d", "fla")))


@pytest.mark.patched(options=["--check"])
@pytest.mark.parametrize("factor", [1.01, torch.nan])
@pytest.mark.parametrize(("kind", "rule"), [("MAMBA", "mamba"), ("DELTA_NET", "gated-delta-net")])
def test_check_finds_a_faulty_kernel(monkeypatch, kind, rule, factor):
    from autopatch.kernels.recurrent.chunks import Decay
    from autopatch.runtime import current

    def step():
        current.run.checks.__init__()
        build(kind)(tokens, None, documents.mask_of(tokens)).sum().backward()

    tokens = documents.with_ends(models.tokens(2, 20))
    step()
    (check,) = [check for check in autopatch.status()["checks"] if check["rule"] == f"megatron-recurrent.{rule}"]
    assert not check["unchecked"] and not check["mismatch"]
    right = Decay.of
    monkeypatch.setattr(Decay, "of", lambda *args: right(*args)._replace(between=right(*args).between * factor))
    with pytest.raises(autopatch.AutopatchError, match=f"megatron-recurrent.{rule}.* failed --check"):
        step()


@cache
def unsplit(kind):
    return documents.unsplit(kind, getattr(documents, kind))


@pytest.mark.slow
@pytest.mark.patched(ranks=2)
@pytest.mark.parametrize(
    ("kind", "layout"), [("MAMBA", TP), ("MAMBA", SP), ("MAMBA", CP), ("DELTA_NET", TP), ("DELTA_NET", SP)]
)
def test_layouts_train_as_the_unsplit_model(kind, layout):
    expected = unsplit(kind)
    found = documents.Run({**getattr(documents, kind), **layout}).load_reference(kind).prepare().steps()
    assert largest_error(found, expected) < 5e-5


@pytest.mark.slow
@pytest.mark.patched(ranks=2)
@torch.no_grad()
def test_mamba_splits_packed_sequences_over_context_parallel_ranks():
    whole, tokens = build("MAMBA"), models.tokens(1, 12)
    expected = torch.cat([whole(piece, None, None) for piece in tokens.split([8, 4], 1)], 1)
    split, edges = build("MAMBA", **CP), torch.tensor([0, 8, 12], dtype=torch.int32, device="cuda")
    split.load_state_dict(whole.state_dict())
    own, packed = get_thd_batch_on_this_cp_rank({"tokens": tokens, "logits": expected}, edges, edges, edges[1:2])
    assert_close(split(own["tokens"], None, None, packed_seq_params=packed), own["logits"], **CLOSE)
