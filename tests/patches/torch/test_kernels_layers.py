"""A plain model's attention and norms, and --check on all of its kernels. The oracle is stock torch on the CPU."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import autopatch
from beside_stock import DEVICE, FUSED, assert_agree, gradients, same_as_stock
from patched import IS_STOCK
from plain_models import RMSNorm, flat_loss, gpt, reported, token_ids

pytestmark = [pytest.mark.patched(stock=True), pytest.mark.usefixtures("target"), pytest.mark.slow(target="npu")]
SEQ, AS_GOOD = 512, "is as good"


def leaves(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype).requires_grad_() for shape in shapes]


def with_gradients(output, inputs):
    return [output, *torch.autograd.grad(output.float().sin().sum(), inputs)]


def causal(keys=SEQ):
    return torch.ones(SEQ, keys, dtype=torch.bool).tril(keys - SEQ)


def additive(visible, hidden=-torch.inf):
    return torch.zeros(visible.shape).masked_fill(~visible, hidden)


def left_padded():
    return causal() & (torch.arange(SEQ) >= torch.tensor([0, 9]).view(2, 1, 1, 1))


USUAL, LOWEST = (2, 2, SEQ, 8), torch.finfo(torch.float32).min
GROUPED = [(1, 4, SEQ, 8), (1, 2, SEQ, 8), (1, 2, SEQ, 8)]
# The shapes of query, key and value; the other arguments; the outcome on a CPU and on an NPU.
ATTENTION = {
    "no mask": ([USUAL] * 3, lambda: {}, AS_GOOD, AS_GOOD),
    "is_causal": ([USUAL] * 3, lambda: {"is_causal": True, "scale": 0.5}, AS_GOOD, FUSED),
    "short": ([(2, 2, 9, 8)] * 3, lambda: {"is_causal": True}, "fewer than", FUSED),
    "narrow values": ([USUAL, USUAL, (2, 2, SEQ, 4)], lambda: {"is_causal": True}, FUSED, FUSED),
    "3-D": ([(2, SEQ, 8)] * 3, lambda: {"attn_mask": left_padded()[:, 0]}, FUSED, FUSED),
    "causal mask": ([USUAL] * 3, lambda: {"attn_mask": causal()}, FUSED, AS_GOOD),
    "window": (GROUPED, lambda: {"attn_mask": causal().triu(-70), "enable_gqa": True}, FUSED, AS_GOOD),
    "padded": ([USUAL] * 3, lambda: {"attn_mask": additive(left_padded())}, FUSED, FUSED),
    "cached keys": ([USUAL, *[(2, 2, 600, 8)] * 2], lambda: {"attn_mask": additive(causal(600), LOWEST)}, FUSED, FUSED),
    "not causal": ([USUAL] * 3, lambda: {"attn_mask": additive(causal().t())}, AS_GOOD, FUSED),
    "finitely blank rows": ([USUAL] * 3, lambda: {"attn_mask": additive(left_padded(), LOWEST)}, "a bias", "a bias"),
    "bias": ([USUAL] * 3, lambda: {"attn_mask": causal().float()}, "a bias", "a bias"),
    "top-left": ([USUAL, *[(2, 2, 600, 8)] * 2], lambda: {"is_causal": True}, "unequal lengths", "unequal lengths"),
    "one batch of keys": ([USUAL, *[(1, 2, SEQ, 8)] * 2], lambda: {"attn_mask": additive(causal())}, "match", "match"),
}  # fmt: skip


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_reaches_the_kernel_only_where_that_wins(name):
    shapes, keywords, on_cpu, on_npu = ATTENTION[name]
    inputs = leaves(*shapes)
    keywords = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in keywords().items()}
    with reported("attention", on_npu if DEVICE == "npu" else on_cpu):
        output = F.scaled_dot_product_attention(*inputs, **keywords)
    same_as_stock(with_gradients(output, inputs) if FUSED in (on_cpu, on_npu) else output)


@pytest.mark.parametrize("width", [8, 4])
@pytest.mark.parametrize("tokens_first", [False, True])
def test_attention_keeps_the_strides_that_a_view_may_rely_on(width, tokens_first, target):
    if target.name == "npu":
        pytest.skip("the CPU's strides are no oracle for an NPU's")
    query, value = leaves(USUAL, (2, 2, SEQ, width))
    if tokens_first:
        query, value = (part.transpose(1, 2).contiguous().transpose(1, 2) for part in (query, value))
    with reported("attention", FUSED):
        same_as_stock(F.scaled_dot_product_attention(query, query, value, causal().triu(-70)).stride())


def test_attention_keeps_what_the_unfused_math_allows(target):
    (x,) = leaves((1, SEQ, 4))
    with reported("attention", FUSED):
        output = F.scaled_dot_product_attention(x, x, x).mul_(2)
    if target.name == "npu" and not IS_STOCK:
        with pytest.raises(autopatch.AutopatchError, match="second derivatives"):
            torch.autograd.grad(output.sum(), x, create_graph=True)
        return
    (gradient,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
    same_as_stock(torch.autograd.grad(gradient.square().sum(), x))


def test_attention_leaves_dropout_and_chosen_back_ends_to_torch():
    (x,) = leaves((1, SEQ, 4))
    with reported("attention", "dropout"):
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    with reported("attention", "sdpa_kernel"), sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(x, x, x)


def test_attention_raises_torchs_own_errors():
    query, key = leaves(USUAL, (2, 2, SEQ, 4))
    with pytest.raises((RuntimeError, ValueError)):
        F.scaled_dot_product_attention(query, key, key, additive(causal()).to(DEVICE))
    with pytest.raises(TypeError, match="window"):
        F.scaled_dot_product_attention(query, query, query, is_causal=True, window=3)


def test_torchs_own_causal_bias_still_works():
    query, key = leaves(USUAL, (2, 2, 600, 8))
    same_as_stock(F.scaled_dot_product_attention(query, key, key, causal_lower_right(SEQ, 600)))


@pytest.mark.parametrize("autocast", [False, True])
def test_torchs_encoder_layer_in_a_checkpoint(autocast):
    torch.manual_seed(0)
    layer, (x,) = nn.TransformerEncoderLayer(16, 2, 16, dropout=0).to(DEVICE), leaves((SEQ, 2, 16))
    with reported("attention", FUSED), torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        output = checkpoint(layer, x, additive(causal()).to(DEVICE), use_reentrant=False)
    same_as_stock(with_gradients(output, [x]), tolerance=5e-2 if autocast else 1e-4)


class NoUpcast(RMSNorm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.scale


class Centred(RMSNorm):
    def forward(self, x):
        return F.rms_norm(x - x.mean(-1, keepdim=True), x.shape[-1:]) * self.scale


NORMS = {
    "nn.RMSNorm": ("rms-norm", lambda: nn.RMSNorm(64, eps=1e-3), FUSED),
    "default eps, no weight": ("rms-norm", lambda: nn.RMSNorm(64, elementwise_affine=False), FUSED),
    "two dimensions": ("rms-norm", lambda: nn.RMSNorm((512, 64)), "more than the last"),
    "by hand": ("rms-norm-layers", lambda: RMSNorm(64), FUSED),
    "without upcasting": ("rms-norm-layers", lambda: NoUpcast(64), FUSED),
    "centred": ("rms-norm-layers", lambda: Centred(64), "differ"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, dtype):
    rule, build, outcome = NORMS[name]
    layer, (x,) = build().to(DEVICE, dtype), leaves((2, 512, 64), dtype=dtype)
    with reported(rule, outcome):
        output = layer(x * 0.01)  # small, so that eps matters
    same_as_stock(with_gradients(output, [x, *layer.parameters()]), tolerance=2e-5 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["nn.RMSNorm", "default eps, no weight", "by hand", "without upcasting"])
def test_norms_give_the_dtype_that_autocast_would(name, weight_dtype):
    layer, (x,) = NORMS[name][1]().to(DEVICE, weight_dtype), leaves((2, 512, 64), dtype=torch.bfloat16)
    if not IS_STOCK:
        with torch.autocast("cuda", torch.bfloat16):
            found = layer(x)
            with torch.overrides.BaseTorchFunctionMode():  # under which stock code runs
                assert_agree(found, layer(x).cpu(), tolerance=1e-2)


@pytest.mark.parametrize("name", ["nn.RMSNorm", "by hand"])
@pytest.mark.parametrize(
    ("tokens", "mode", "reason"), [(8, nullcontext, "too small"), (1024, torch.no_grad, "no grad")]
)
def test_a_cpu_keeps_its_own_norm_where_that_is_as_fast(name, tokens, mode, reason):
    rule, build, _ = NORMS[name]
    with reported(rule, FUSED if DEVICE == "npu" else reason), mode():
        build().to(DEVICE)(*leaves((tokens, 64)))


@pytest.mark.patched(options=["--check"], stock=False)
@pytest.mark.parametrize("factor", [1, 1.01, torch.nan])
def test_check_covers_every_kernel(factor, monkeypatch):
    from autopatch.checks.check_log import CheckLog
    from autopatch.kernels.loss import chunks
    from autopatch.patches.fusing import norms
    from autopatch.patches.torch.kernels import attention
    from autopatch.runtime import current

    def results():
        model, (x,) = gpt(), leaves((2, SEQ, 64))
        y = nn.Sequential(RMSNorm(64), nn.RMSNorm(64)).to(DEVICE)(x)
        y = F.scaled_dot_product_attention(y, y, y)
        return with_gradients(y, [x]), gradients(model, flat_loss(model(token_ids()), token_ids(2)))

    with torch.overrides.BaseTorchFunctionMode():
        expected = torch.utils._pytree.tree_map(torch.Tensor.cpu, results())
    monkeypatch.setattr(current.run, "checks", CheckLog())
    for module, name in [(attention, "attend"), (norms, "rms_norm"), (chunks, "gradient_in_place")]:
        monkeypatch.setattr(module, name, partial(lambda right, *args: right(*args) * factor, getattr(module, name)))
    assert_agree(results(), expected, tolerance=1e-4)
    checks = [entry for entry in autopatch.status()["checks"] if not entry["rule"].startswith("kernels-cpu.")]
    failed = {entry["rule"].partition(".")[2]: bool(entry["mismatch"]) for entry in checks}
    assert failed == dict.fromkeys(["attention", "loss", "rms-norm", "rms-norm-layers"], factor != 1)
