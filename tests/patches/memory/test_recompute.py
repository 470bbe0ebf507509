"""The setting recompute on transformers models: the bytes that are kept, and stock's numbers in ordinary scripts."""

import copy
import gc
import itertools
import pickle
import random
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import autopatch
from kept_bytes import Bytes, outcomes_of, restart, vectors_per_layer
from stock import gradients, tiny_model, token_ids

pytestmark = [pytest.mark.needs("transformers>=4.57"), pytest.mark.needs("torch>=2.8"), pytest.mark.patched()]
LEVELS = ["cheap", "mlp", "layer"]
LLAMA = {"hidden_size": 128, "intermediate_size": 448, "num_key_value_heads": 1}  # the proportions of Llama-3-8B
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
SCRIPTS = {}


def model_of(kind="llama", attention="sdpa", **fields):
    model = tiny_model(kind, attention, **fields)
    for parameter in model.parameters():  # a norm's weight starts at 1, where its absence would not show
        parameter.data += 0.1 * torch.randn(parameter.shape) * (parameter.dim() == 1)
    return model


def loss_of(model, rows=2, tokens=24, **options):
    ids = token_ids(rows, tokens)
    return model(ids, labels=ids, **options).loss


def steps(model, count=3, **options):
    """The last of several steps, as the first calls are examined and later ones are trusted."""
    torch.manual_seed(2)
    return [gradients(model, loss_of(model, **options)) for _ in range(count)][-1] + [torch.rand(1)]


def script(function):
    SCRIPTS[function.__name__] = function
    return function


@script
def plain():
    return steps(model_of())


@script
def dropout():
    return steps(model_of("gpt2")), steps(model_of(attention="eager", attention_dropout=0.3))


@script
def experts_with_their_loss():
    return steps(model_of("qwen3_moe", **EXPERTS)), steps(model_of("qwen3_moe", **EXPERTS), output_router_logits=True)


def checkpointed(**options):
    model = model_of(attention_dropout=0.2)
    model.gradient_checkpointing_enable(options)
    return steps(model)


@script
def own_checkpointing():
    return checkpointed(use_reentrant=False), checkpointed(use_reentrant=True)


@script
def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
    return steps(peft.get_peft_model(model_of(), config))


@script
def retained_graph_and_two_forwards():
    model = model_of()
    one, other = loss_of(model), loss_of(model, tokens=17)
    return [copy.deepcopy(gradients(model, loss)) for loss in (one.clone(), other)] + twice(model)


def twice(model):
    loss = loss_of(model)
    return [torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2)]


@script
def second_derivatives():
    model = model_of(attention="eager")
    first = torch.autograd.grad(loss_of(model), list(model.parameters()), create_graph=True)
    return gradients(model, sum(part.square().sum() for part in first))


@script
def functorch():
    model, ids = model_of(attention="eager"), token_ids()

    def loss(weights):
        return torch.func.functional_call(model, weights, (ids,)).logits.square().mean()

    return torch.func.grad(loss)(dict(model.named_parameters()))


@script
def functional_call_with_other_weights():
    model = model_of()
    weights = {name: (1.5 * value).detach().requires_grad_() for name, value in model.named_parameters()}
    loss = torch.func.functional_call(model, weights, (token_ids(),)).logits.square().mean()
    return torch.autograd.grad(loss, list(weights.values()))


@script
def own_saved_tensor_hooks():
    model = model_of()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor.detach().clone()], lambda box: box[0]):
        loss = loss_of(model)
    return gradients(model, loss)


@script
def cache_that_is_continued():
    model, ids = model_of(), token_ids()
    cache = model(ids[:, :10], use_cache=True).past_key_values
    logits = model(ids[:, 10:], past_key_values=cache).logits
    return gradients(model, logits.square().mean()), cache.get_seq_length()


@script
def generation_and_hidden_states():
    model, ids = model_of(), token_ids()
    states = model(ids, output_hidden_states=True).hidden_states
    found = gradients(model, sum(state.square().mean() for state in states))[:-1]
    return len(states), found, model.generate(ids, max_new_tokens=3, do_sample=False, pad_token_id=0)


@script
def hooks_that_count_and_edit():
    model, calls = model_of(), []

    def edit(_module, _inputs, output):
        calls.append(output.shape[1])
        if len(calls) > 2:  # after its first calls were found to be harmless
            output.data.mul_(1.5)

    layer = model.model.layers[0]
    layer.post_attention_layernorm.register_forward_hook(edit)
    layer.mlp.up_proj.register_forward_hook(lambda *_: calls.append(-1))
    model.model.layers[1].mlp.up_proj.register_full_backward_hook(lambda _m, _i, grad: calls.append(grad[0].shape[1]))
    return steps(model), calls


class Counting(nn.Module):
    """A layer with every ordinary kind of state, on all of which its output depends."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls, self.history, self.record = inner, 0, [], types.SimpleNamespace(calls=0)
        self.generator = torch.Generator().manual_seed(0)
        self.register_buffer("tokens", torch.zeros(()))

    def forward(self, x):
        self.calls, self.record.calls = self.calls + 1, self.record.calls + 1
        self.tokens += x.size(1)
        self.history.append(x.size(1))
        self.penalty = x.square().mean()
        scale = self.calls + self.record.calls + len(self.history) + self.tokens / 50 + random.random()
        return self.inner(x * scale / 9 + torch.rand(x.shape, generator=self.generator))


def with_inner(wrapper):
    model = model_of()
    for layer in model.model.layers:
        layer.mlp.up_proj = wrapper(layer.mlp.up_proj)
    return model, model.model.layers[0].mlp.up_proj


@script
def layers_with_state():
    random.seed(0)
    model, part = with_inner(Counting)
    found = [copy.deepcopy(gradients(model, loss_of(model) + part.penalty)) for _ in range(3)]
    return found, part.calls, part.record.calls, part.history, part.tokens, random.random()


class Centring(nn.Sequential):
    mode = "off"

    def forward(self, x):
        return super().forward(x - x.mean(1, keepdim=True) if self.mode == "on" else x)


@script
def mlp_that_begins_to_mix_tokens():
    model, part = with_inner(Centring)
    steps(model, 1)
    part.mode = "on"
    return steps(model)


class Noisy(nn.Sequential):
    generator = torch.Generator()

    def forward(self, x):
        return super().forward(x + torch.rand(x.shape, generator=self.generator))


@script
def mlp_with_its_own_generator():
    Noisy.generator.manual_seed(0)
    return steps(with_inner(Noisy)[0])


@script
def encoder_and_decoder():
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"vocab_size": 61, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    return steps(T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).train(), 1)


@script
def after_an_exception():
    model = model_of()
    weight, model.model.layers[1].mlp.down_proj.weight = model.model.layers[1].mlp.down_proj.weight, None
    with pytest.raises(TypeError):
        loss_of(model)
    model.model.layers[1].mlp.down_proj.weight = weight
    return steps(model), torch.is_autocast_cache_enabled()


@script
def copied_and_pickled():
    model = model_of()
    steps(model, 1)
    return steps(pickle.loads(pickle.dumps(copy.deepcopy(model))))


def in_half_precision():
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        model = model_of().to(dtype)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
            loss = loss_of(model, 1, 7)  # one tile, as tiles add a weight's gradient in another order
        found.append(gradients(model, loss))
    return found


def kept(dtype=torch.float32, is_cast=False):
    def run(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
            return loss_of(model, 1, 64)

    def build(layers):
        return tiny_model(num_hidden_layers=layers, **LLAMA).to(dtype)

    return vectors_per_layer(build, run, 64 * 128 * dtype.itemsize)


@pytest.fixture(scope="module")
def stock():
    autopatch.deactivate()
    return {name: function() for name, function in SCRIPTS.items()}


@pytest.fixture(scope="module")
def without_recomputing(stock):
    restart("none")
    assert 16 <= kept() <= 21
    return in_half_precision()


@pytest.fixture(scope="class", params=LEVELS)
def level(request, without_recomputing):
    restart(request.param)
    return request.param


class TestEachLevel:
    @pytest.mark.parametrize("name", SCRIPTS)
    def test_a_script_gets_stocks_numbers(self, level, stock, name):
        assert_close(SCRIPTS[name](), stock[name], rtol=1e-4, atol=2e-5)

    def test_half_precision_rounds_as_without_the_setting(self, level, without_recomputing):
        assert_close(in_half_precision(), without_recomputing, rtol=0, atol=0)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_the_vectors_that_a_llama_layer_keeps_for_a_token(self, level, dtype):
        least, most = {"cheap": (11, 12), "mlp": (4, 5), "layer": (1, 1.1)}[level]
        assert least <= kept(dtype) <= most

    def test_autocasts_copies_of_weights_and_inputs_are_not_kept(self, level):
        # The residual stream stays in float32, and the rest has half the size.
        assert kept(is_cast=True) <= {"cheap": 7, "mlp": 3.5, "layer": 1.1}[level]

    def test_the_matrix_products_that_run_again(self, level):
        from torch.utils.flop_counter import FlopCounterMode

        model = tiny_model(attention="eager", num_hidden_layers=1, **LLAMA).model
        x = torch.randn(1, 256, 128, requires_grad=True)
        model(inputs_embeds=x)
        with FlopCounterMode(display=False) as forward:
            loss = model(inputs_embeds=x).last_hidden_state.sum()
        with FlopCounterMode(display=False) as backward:
            loss.backward()
        # Without recomputation, a step has three times the products of its forward.
        ratio = (1 + backward.get_total_flops() / forward.get_total_flops()) / 3
        assert ratio <= {"cheap": 1.03, "mlp": 1.2, "layer": 1.3}[level]

    def test_nothing_outlives_its_step_even_without_the_garbage_collector(self, level):
        with Bytes() as counter:
            model, after = with_inner(Counting)[0], []
            gc.disable()
            try:
                for _ in range(4):
                    loss_of(model).backward()
                    loss_of(model)
                    after.append(counter.now)
            finally:
                gc.enable()
        assert after[-1] == after[-2]

    @pytest.mark.parametrize("change", [0.01, float("nan")])
    def test_a_write_through_data_that_autocasts_copy_would_outlast_raises(self, level, change):
        model = model_of()
        for is_changed in (False, True, False):
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model)
            if is_changed:
                model.model.layers[0].mlp.up_proj.weight.data[3, 5] += change
                with pytest.raises(autopatch.AutopatchError, match=r"modified through \.data"):
                    loss.backward()
                model = model_of()
            else:
                loss.backward()

    @pytest.mark.parametrize("changed", ["weight", "input"])
    def test_a_change_in_place_before_backward_raises_as_on_stock(self, level, changed):
        model, x = model_of(), torch.randn(2, 24, 32, requires_grad=True).clone()
        loss = model.model(inputs_embeds=x).last_hidden_state.square().mean()
        with torch.no_grad():
            (x if changed == "input" else model.model.layers[0].mlp.up_proj.weight).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    @pytest.mark.slow
    def test_torch_compile_traces_one_graph(self, level):
        def backend(graph, inputs):
            seen.extend(str(node.target) for node in graph.graph.nodes)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        expected, seen = steps(model_of(num_hidden_layers=1), 1), []
        torch.compiler.reset()
        model = torch.compile(model_of(num_hidden_layers=1), backend=backend, fullgraph=True)
        assert_close(steps(model, 1, use_cache=False), expected, rtol=1e-4, atol=2e-5)
        assert any("checkpoint" in name for name in seen) == (level != "cheap")

    @pytest.mark.slow
    @pytest.mark.parametrize("part", ["model.layers.0", "model.layers.0.mlp"])
    def test_torch_compile_with_a_cache_and_a_graph_break(self, level, part):
        class Breaking(nn.Sequential):
            def forward(self, x):
                torch._dynamo.graph_break()
                return super().forward(x)

        expected = steps(with_inner(Breaking)[0], 1)
        torch.compiler.reset()
        model = with_inner(Breaking)[0]
        model.get_submodule(part).compile(backend="aot_eager")
        assert_close(steps(model, 1), expected, rtol=1e-4, atol=2e-5)


def peak_of_a_step():
    model = tiny_model(**LLAMA)
    loss_of(model, 1, 8).backward()
    with Bytes() as counter:
        loss_of(model, 1, 512).backward()
    return counter.peak


class TestWholeLayers:
    @pytest.fixture(scope="class", autouse=True)
    def _started(self):
        restart("layer")

    def test_tiles_lower_the_peak(self, monkeypatch):
        in_tiles = peak_of_a_step()
        monkeypatch.setattr("autopatch.patches.memory.mlps._MOST_TILES", 1)
        assert in_tiles < 0.7 * peak_of_a_step()

    def test_a_layer_that_cannot_have_its_level_is_named_in_a_warning(self):
        model = model_of()
        model.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
        with outcomes_of("DecoderLayer") as counts:
            loss_of(model)
        assert counts == {"a hook on LlamaAttention would run twice": 1, "": 1}
        assert "LlamaDecoderLayer does not get all of recompute=layer: a hook" in autopatch.status()["warnings"][-1]

    def test_a_cache_that_was_left_empty_is_refused(self):
        model = model_of()
        cache = model(token_ids()).past_key_values
        with pytest.raises(autopatch.AutopatchError, match="use_cache=True"):
            model(token_ids(), past_key_values=cache)

    def test_state_that_no_snapshot_finds_is_an_error(self):
        numbers = itertools.count(1)

        class Drifting(nn.Sequential):
            def forward(self, x):
                return super().forward(x * next(numbers))

        loss = loss_of(with_inner(Drifting)[0])
        with pytest.raises(autopatch.AutopatchError, match="another result"):
            loss.backward()


def test_by_default_only_large_inputs_are_touched_and_the_report_says_so():
    restart()
    model = tiny_model(**LLAMA)
    with outcomes_of("DecoderLayer") as counts:
        loss_of(model, 1, 8)
        loss_of(model, 64, 32)
        with torch.no_grad():
            loss_of(model, 1, 8)
    assert counts == {"its input was too small to gain from it": 2, "": 2}


def test_the_default_goes_with_the_kernels():
    restart(disable=["kernels*"])
    with outcomes_of("DecoderLayer") as counts:
        loss_of(tiny_model())
    assert counts == {}


def test_an_unknown_level_is_refused():
    restart("layers")
    with pytest.raises(autopatch.AutopatchError, match="cheap, mlp or layer, not 'layers'"):
        tiny_model()


def check_entry():
    return next(entry for entry in autopatch.status()["checks"] if entry["rule"] == "memory.transformers")


@pytest.mark.parametrize("setting", ["cheap", pytest.param("mlp", marks=pytest.mark.slow), "layer"])
def test_check_compares_what_is_rebuilt(stock, setting):
    restart(setting, check=True)
    assert_close(plain(), stock["plain"], rtol=1e-4, atol=2e-5)
    assert check_entry()["calls"] >= 2 and not check_entry()["mismatch"]


@pytest.mark.parametrize("fault", [1.01, pytest.param(float("nan"), marks=pytest.mark.slow)])
def test_a_wrong_recipe_is_not_used(stock, fault, monkeypatch):
    from autopatch.kernels.memory import recipes
    from autopatch.patches.memory import layers

    right = recipes._FORMULAS["_LeanRMSNormBackward"]
    monkeypatch.setitem(recipes._FORMULAS, "_LeanRMSNormBackward", lambda *saved: fault * right(*saved))
    monkeypatch.setattr(recipes, "_unary", lambda node: (lambda x: fault * x) if "Silu" in node.name() else None)
    monkeypatch.setattr(layers, "_is_exact", {})
    restart("cheap", check=True)
    assert_close(plain(), stock["plain"], rtol=1e-4, atol=2e-5)  # its first use shows it
    assert not any(entry["mismatch"] for entry in autopatch.status()["checks"])
    monkeypatch.setattr(layers, "_confirmed", lambda found, _verdicts: found)
    assert_close(steps(model_of()), stock["plain"], rtol=1e-4, atol=2e-5)  # and so does --check
    assert check_entry()["mismatch"]
