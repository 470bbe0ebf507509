"""A model that autopatch has never heard of. Its standard layers are fused, and those that differ are left alone."""

import copy
import io
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.llama import modeling_llama

import beside_stock
from beside_stock import DEVICE, FUSED, KERNELS, batch, gradients, model, noise, reported, same_as_stock
from patched import IS_STOCK
from stock import unpatched
from sweeps import tiny

pytestmark = [pytest.mark.patched(options=KERNELS, stock=True), pytest.mark.usefixtures("target")]

DIFFERS = "its values or gradients differ from the standard layer's"
BRANCHES = "it branches on a tensor, or is more than a fixed list of operations"
LOG = []


class Holder(PreTrainedModel):
    def __init__(self, layer):
        super().__init__(PretrainedConfig())
        self.layer = layer
        self.post_init()


def layer_with(forward, **parts):
    layer = type("Novel", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(layer, name, part)
    Holder(layer)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(noise(*parameter.shape) / 2)
    return layer.to(DEVICE)


def outcome_of(rule, expected, function, *inputs, parameters=()):
    """Outputs and gradients."""
    inputs = [part.clone().requires_grad_() for part in inputs]
    with reported(rule, expected):
        output = function(*inputs)
    found = torch.autograd.grad(output, [*inputs, *parameters], noise(*output.shape).to(output), materialize_grads=True)
    return output, found


def _scale(x, eps):
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


NORMS = [
    (FUSED, lambda self, x: x * _scale(x, self.eps) * self.gain),
    (FUSED, lambda self, x: (self.gain + 1) * (x / torch.sqrt(1e-2 + (x * x).mean(-1, keepdim=True)))),
    (FUSED, lambda self, x: F.rms_norm(x, (x.shape[-1],), self.gain, self.eps)),
    (DIFFERS, lambda self, x: x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.gain),
    (DIFFERS, lambda self, x: (x - x.mean(-1, keepdim=True)) * _scale(x, self.eps) * self.gain),
    (DIFFERS, lambda self, x: x * _scale(x, self.eps) * self.gain * 1.001),
    (DIFFERS, lambda self, x: x * _scale(x.to(torch.bfloat16).float(), self.eps) * self.gain),
    ("it uses detach", lambda self, x: x * _scale(x, self.eps).detach() * self.gain),
    ("it uses clamp", lambda self, x: x * _scale(x.clamp(max=100), self.eps) * self.gain),
    (BRANCHES, lambda self, x: x * _scale(x, self.eps) * self.gain * (2 if x.shape[1] > 20 else 1)),
    (
        "it compares objects with is",
        lambda self, x: x * _scale(x, self.eps) * self.gain * (1 + (x.dtype is torch.float)),
    ),
    ("it uses LOG", lambda self, x: LOG.append(1) or x * _scale(x, self.eps) * self.gain),
    ("it uses random", lambda self, x: x * _scale(x, self.eps) * self.gain * random.choice([1])),
    ("it uses is_grad_enabled", lambda self, x: x * _scale(x, self.eps) * self.gain * torch.is_grad_enabled()),
]


def norm(forward):
    return layer_with(forward, gain=nn.Parameter(torch.ones(16)), eps=1e-3)


def test_norms():
    results = []
    for expected, forward in NORMS:
        layer = norm(forward)
        for size in (0.01, 300):
            results.append(outcome_of("rms-norm", expected, layer, noise(2, 30, 16) * size, parameters=[layer.gain]))
    same_as_stock(results)


def test_a_change_after_the_first_call_is_noticed():
    layer, x = norm(NORMS[0][1]), noise(2, 3, 16)
    results = [outcome_of("rms-norm", FUSED, layer, x)]
    layer.eps = 0.5
    results.append(outcome_of("rms-norm", FUSED, layer, x))
    stock = _scale
    try:
        globals()["_scale"] = lambda x, eps: x * eps
        results.append(outcome_of("rms-norm", DIFFERS, layer, x))
    finally:
        globals()["_scale"] = stock
    same_as_stock(results)


def test_a_norm_keeps_its_output_dtype():
    results = []
    for model_type in ("llama", "gemma", "gpt_oss"):
        for weights, inputs in [
            (torch.float32, torch.bfloat16),
            (torch.bfloat16, torch.float32),
            (torch.bfloat16,) * 2,
        ]:
            layer = model(model_type, dtype=weights).model.norm
            results.append(outcome_of("rms-norm", FUSED, layer, noise(2, 3, 64).to(inputs)))
    same_as_stock(results, tolerance=0.03)


def _halves(self, x):
    gate, up = self.both(x).chunk(2, dim=-1)
    return self.down(up * self.act(gate))


def _swapped(self, x):
    up, gate = self.both(x).chunk(2, dim=-1)
    return self.down(self.act(gate) * up).clamp(max=1)


def test_gated_layers():
    results = []
    for expected, forward, activation in [
        (FUSED, _halves, nn.SiLU()),
        (FUSED, _swapped, nn.SiLU()),
        (FUSED, lambda self, x: self.down(F.silu(x) * self.both(x)[..., :1]), nn.ReLU()),
        ("it has no gate with SiLU", _halves, nn.GELU()),
        ("it has no gate with SiLU", lambda self, x: self.down(self.act(x)), nn.SiLU()),
    ]:
        layer = layer_with(forward, both=nn.Linear(16, 32), down=nn.Linear(16, 16), act=activation)
        results.append(outcome_of("swiglu", expected, layer, noise(2, 3, 16), parameters=list(layer.parameters())))
    same_as_stock(results)


def test_hooks_and_adapters_in_a_gated_layer_still_run():
    layer, x = model("llama").model.layers[0].mlp, noise(2, 3, 64)
    results = [outcome_of("swiglu", FUSED, layer, x)]
    layer.up_proj.register_forward_hook(lambda _layer, _inputs, output: output + 1)
    layer.gate_proj = nn.Sequential(layer.gate_proj, nn.Tanh())
    results.append(outcome_of("swiglu", FUSED, layer, x))
    layer.act_fn.register_forward_hook(lambda _layer, _inputs, output: output * 2)
    same_as_stock([*results, outcome_of("swiglu", "it has no gate with SiLU", layer, x)])


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def turned_back(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([second, -first], -1) * sin[:, None]


def turned_at_first(x, cos, sin):
    return torch.cat([turned(x, cos, sin)[:, :, :12], x[:, :, 12:]], 2)


def test_rotations():
    inputs = noise(2, 3, 20, 16), *noise(2, 1, 20, 16)
    same_as_stock(
        [
            outcome_of("rotary", expected, layer_with(forward), *inputs)
            for expected, forward in [
                (FUSED, lambda self, x, cos, sin: turned(x, cos, sin)),
                (DIFFERS, lambda self, x, cos, sin: turned_back(x, cos, sin)),
            ]
        ]
    )


def test_a_rotation_of_some_positions():
    layer = layer_with(lambda self, x, cos, sin: turned_at_first(x, cos, sin))
    with reported("rotary", FUSED, "it treats some positions or lengths apart"):  # the inner call is a standard one
        layer_with(lambda self, x, cos, sin: turned(x, cos, sin))
        same_as_stock(layer(noise(2, 3, 20, 16), *noise(2, 1, 20, 16)))


def _mixed(scores, value):
    weights = scores.softmax(-1)
    return (weights @ value).transpose(1, 2), weights


def _late_start(module, query, key, value, mask, **_):
    scores = query @ key.transpose(2, 3) / 4 + mask
    return _mixed(torch.cat([scores[..., :12], scores[..., 12:] * 2], -1), value)


def _dropped_values(module, query, key, value, mask, **_):
    return _mixed(query @ key.transpose(2, 3) / 4 + mask, F.dropout(value, 1.0, module.training))


EAGER = [
    (FUSED, lambda module, q, k, v, mask, scaling: _mixed(q * scaling @ k.transpose(2, 3) + mask, v)),
    (FUSED, lambda module, q, k, v, mask, **_: _mixed(q @ k.transpose(2, 3) / 4 + mask, v)),
    (DIFFERS, lambda module, q, k, v, mask, scaling: _mixed(q * scaling @ k.transpose(2, 3), v)),
    (DIFFERS, lambda module, q, k, v, mask, scaling: _mixed(q * scaling @ k.transpose(2, 3) * 1.01 + mask, v)),
    ("it uses tanh", lambda module, q, k, v, mask, **_: _mixed((q @ k.transpose(2, 3) / 4e4).tanh() * 1e4 + mask, v)),
    ("it treats some positions or lengths apart", _late_start),
    ("its dropout is not on the weights", _dropped_values),
]


def test_eager_attention_functions():
    mask = torch.full((1, 1, 20, 20), torch.finfo(torch.float32).min, device=DEVICE).triu(1)
    results = []
    for expected, function in EAGER:
        interface = beside_stock.attention_function("eager", function)

        def call(*parts, interface=interface):
            return interface(nn.Module(), *parts, mask, scaling=0.3)[0]

        results.append(outcome_of("attention", expected, call, *noise(3, 2, 4, 20, 16)))
    same_as_stock(results)


def test_a_scripted_layer_in_a_model():
    with reported("rms-norm"), reported("rotary"), reported("swiglu"):
        same_as_stock(Holder(torch.jit.script(nn.PReLU(16))).layer(noise(2, 16).cpu()))


def test_a_second_derivative_through_a_model():
    if DEVICE != "cpu":
        pytest.skip("the device's attention has none")
    built = model("gpt_oss", experts_implementation="eager")
    with reported("attention", FUSED), reported("loss", FUSED), reported("rms-norm", FUSED):
        first = torch.autograd.grad(built(**batch("left")).loss, list(built.parameters()), create_graph=True)
    same_as_stock(gradients(built, sum(part.square().sum() for part in first)))


def test_torch_func_and_float64_get_stock_code():
    built, inputs = model("llama", "eager").cpu(), tiny.batch()
    with reported("rms-norm", "it ran under torch.jit.trace or torch.func"):
        found = torch.func.grad(lambda weights: torch.func.functional_call(built, weights, (), inputs).loss)(
            dict(built.named_parameters())
        )
    with reported("attention", "it was given float64, meta or nested tensors, or tensors on two devices"):
        same_as_stock(found, built.double()(**inputs).loss)


def test_a_model_holds_nothing_of_ours():
    built = model("llama")
    built(**batch()).loss.backward()
    torch.save(built, file := io.BytesIO())
    assert b"autopatch" not in file.getvalue()
    twin = copy.deepcopy(built)
    with reported("rms-norm", FUSED):
        same_as_stock(gradients(twin, twin(**batch()).loss))


def test_the_probes_leave_the_scripts_random_numbers_alone():
    built = model("phi3")
    with reported("rotary", FUSED):
        built(**batch())
    same_as_stock(torch.rand(4))


def test_deactivate_puts_every_function_back():
    def functions():
        rotary = modeling_llama.apply_rotary_pos_emb
        cells = getattr(getattr(type(rotary), "forward", None), "__closure__", None) or ()
        classes = modeling_llama.LlamaRMSNorm, modeling_llama.LlamaMLP, modeling_llama.LlamaForCausalLM
        return [rotary, *(cell.cell_contents for cell in cells), *(cls.forward for cls in classes)]

    def origin(function):
        code = getattr(function, "__code__", None)
        return type(function).__name__, code and (code.co_filename, code.co_firstlineno)

    undone = nullcontext if IS_STOCK else unpatched
    with undone():
        before = functions()
    model("llama")
    assert sum(hasattr(function, "_autopatch_kernels") for function in functions()) == (0 if IS_STOCK else 4)
    with undone():
        assert list(map(id, functions())) == list(map(id, before))
    with reported("rotary", FUSED):
        model("llama")(**batch())
    same_as_stock(list(map(origin, before)))
