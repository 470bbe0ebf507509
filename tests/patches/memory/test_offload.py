"""The setting offload on an accelerator, and the advice that follows an out-of-memory error."""

import pytest
import torch
from torch.testing import assert_close

import autopatch
from kept_bytes import restart, vectors_per_layer
from stock import gradients, tiny_model, token_ids
from targets import CPU

pytestmark = [pytest.mark.needs("transformers>=4.57"), pytest.mark.needs("torch>=2.8")]
CHECKPOINTS = [None, {"use_reentrant": False}, {"use_reentrant": True}]


def build(layers, checkpoints=None):
    model = tiny_model(num_hidden_layers=layers, hidden_size=64, intermediate_size=128).cuda()
    if checkpoints:
        model.gradient_checkpointing_enable(checkpoints)
    return model


def loss_of(model):
    ids = token_ids(2, 64).cuda()
    return model(ids, labels=ids, use_cache=False).loss


@pytest.mark.patched
class TestOnAnAccelerator:
    @pytest.fixture(scope="class")
    def expected(self, npu):
        restart("none")
        return gradients(model := build(4), loss_of(model))

    @pytest.fixture(
        scope="class", params=["cheap", *(pytest.param(level, marks=pytest.mark.slow) for level in ("mlp", "layer"))]
    )
    def _started(self, request, expected):
        restart(request.param, offload=True)

    @pytest.mark.parametrize("checkpoints", CHECKPOINTS, ids=str)
    def test_the_numbers_are_unchanged_and_no_layer_stays_on_the_device(self, npu, expected, _started, checkpoints):
        model = build(4, checkpoints)
        assert_close(gradients(model, loss_of(model)), expected, rtol=1e-4, atol=1e-5)
        assert vectors_per_layer(lambda count: build(count, checkpoints), loss_of, 128 * 64 * 4, "npu") < 0.3

    def test_a_layer_is_fetched_while_the_next_one_is_in_backward(self, npu, _started, monkeypatch):
        from autopatch.kernels.memory.offload import _Block

        model, events, copy_back = build(4), [], _Block._copy_back
        loss_of(model).backward()  # a recipe's first use is confirmed by a copy
        monkeypatch.setattr(_Block, "_copy_back", lambda block: events.append(block.batch) or copy_back(block))
        for number, layer in enumerate(model.model.layers):
            layer.input_layernorm.weight.register_hook(lambda _gradient, number=number: events.append(number))
        loss_of(model).backward()
        # A number ends its layer's backward. The last layer never left, and each other one comes a layer early.
        order = [event if isinstance(event, int) else "fetch" for event in dict.fromkeys(events)]
        assert order == ["fetch", 3, "fetch", 2, "fetch", 1, 0]

    def test_a_graph_can_be_used_twice_and_a_change_in_place_is_noticed(self, npu, expected, _started):
        loss = loss_of(model := build(4))
        loss.backward(retain_graph=True)
        assert_close(gradients(model, loss), expected, rtol=1e-4, atol=1e-5)
        x = torch.randn(2, 64, 64, device="cuda", requires_grad=True).clone()
        loss = model.model(inputs_embeds=x).last_hidden_state.sum()
        x.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.slow
@pytest.mark.patched(ranks=1, library="megatron")
@pytest.mark.parametrize("is_recomputed", [False, True])
def test_megatron(npu, is_recomputed):
    from megatron_cases import models
    from megatron_cases.layout_table import FULL_RECOMPUTE, MODELS

    def build(layers):
        models.start()
        options = FULL_RECOMPUTE if is_recomputed else {}
        return models.make_model(**MODELS["dense"], **options, num_layers=layers, hidden_size=64)

    def loss_of(model):
        tokens = models.tokens(2, 64)
        return model(tokens, models.positions(tokens), None).square().mean()

    restart("none")
    expected = gradients(model := build(3), loss_of(model))
    restart(offload=True, check=True)
    assert_close(gradients(model := build(3), loss_of(model)), expected, rtol=1e-4, atol=1e-5)
    restart(offload=True)
    assert vectors_per_layer(build, loss_of, 128 * 64 * 4, "npu") < 0.6


@pytest.mark.patched
def test_a_cpu_says_that_it_has_nowhere_to_offload_to():
    restart(offload=True)
    tiny_model()
    assert "offload=true does nothing on a CPU" in autopatch.status()["warnings"][-1]


@pytest.mark.parametrize(
    ("level", "offload", "has_accelerator", "is_on_host", "advice"),
    [
        ("none", False, False, True, "recompute=cheap"),
        ("mlp", True, True, False, "recompute=layer"),
        ("layer", False, True, False, "--set offload=true"),
        ("layer", False, False, True, "--cp 2"),
        ("layer", True, True, False, "--cp 2"),
        ("cheap", True, True, True, "without --set offload=true"),
    ],
)
@pytest.mark.patched
def test_the_advice_names_the_next_setting(level, offload, has_accelerator, is_on_host, advice):
    from autopatch.patches.memory.levels import Choice, Level, _advice

    assert advice in _advice(Choice(Level[level], True, offload), has_accelerator, is_on_host)


def test_an_out_of_memory_error_gets_one_more_line(project):
    script = "import stock, sys, torch; stock.tiny_model(); sys.excepthook(KeyError, KeyError(), None)"
    result = project.autopatch("--device=cpu", "-c", f"{script}; torch.empty(2**50)", env=CPU.env)
    *earlier, error, advice = result.err.splitlines()
    assert result.status == 1 and "allocate" in error and advice.endswith("try --set recompute=mlp.")
    assert "KeyError" in earlier and not any("--set" in line for line in earlier)
