"""--check names each planted fault, passes right kernels, and leaves the run as it is."""

import io
import os
import random
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import autopatch
import llama
import planted
from autopatch.base import outcomes
from autopatch.checks.check_log import CheckLog
from autopatch.patches.torch.kernels import small_models
from autopatch.runtime import api, current
from planted_targets import LLAMA, RULES

pytestmark = [
    pytest.mark.patched(options=["--check", "--enable=kernels-transformers"]),
    pytest.mark.usefixtures("target"),
    pytest.mark.slow(target="npu"),
    pytest.mark.needs("transformers>=4.57"),
]
DEVICE = os.environ.get("AUTOPATCH_DEVICE")
NORM, MLP = RULES["wrong_epsilon"], RULES["wrong_derivative"]


@contextmanager
def active(*rules, check=True, strict=False):
    """Yields what autopatch writes. To activate anew for each case would take most of the time."""
    table = current.run.table
    table.options = replace(table.options, check=check, strict=strict)
    try:
        for target, wrap in rules:
            autopatch.register(target, wrap=wrap, id=wrap.__name__, check=True, aliases=False)
        with redirect_stderr(io.StringIO()) as said:
            yield said
    finally:
        api.remove_rules([rule for rule in current.run.session.states if not rule.built_in])
        current.run.checks = CheckLog()
        outcomes.forget()


def found():
    entries = autopatch.status()["checks"]  # which rules of kernels-cpu run depends on the processor
    return {entry["rule"].partition(".")[2]: entry for entry in entries if not entry["rule"].startswith("kernels-cpu.")}


def failed():
    return {name: entry["mismatch"] for name, entry in found().items() if entry["mismatch"]}


def fault(name):
    return RULES[name], getattr(planted, name)


def test_each_planted_fault_is_named_and_the_original_takes_over():
    with active(check=False):
        expected = llama.train(llama.build())
    for name in RULES:
        with active(fault(name)) as said:
            losses = llama.train(llama.build())
            assert list(failed()) == [name], (name, failed())
        assert said.getvalue().count("failed --check") == 1 and f"--disable registered.{name}" in said.getvalue()
        assert losses == pytest.approx(expected, rel=1e-5), name


def test_a_mismatch_is_a_whole_bug_report():
    with active(fault("no_gradient_for_keys")) as said:
        llama.train(llama.build(), 1)
    lines = [" ".join(line.split()) for line in said.getvalue().splitlines()]
    assert lines[1] == "layer model.layers.0.self_attn (LlamaAttention)"
    assert lines[2].startswith("differs gradient of key, float32[2, 2, 25, 8]") and "error 1.0e+00" in lines[2]
    assert lines[3] == "inputs module = LlamaAttention" and lines[4].startswith("query = float32[2, 4, 25, 8]")
    assert f"ran on {DEVICE}" in lines[-3] and f"torch {torch.__version__}" in lines[-2]


def test_strict_stops():
    with active(fault("wrong_scale"), strict=True), pytest.raises(autopatch.AutopatchError, match="wrong_scale"):
        llama.train(llama.build(), 1)


def state_after(prepare, check, rules=()):
    with active(*rules, check=check):
        model = llama.build(attention_dropout=0.2 * (DEVICE != "cpu"), use_cache=False)
        random.seed(0)
        with prepare(model) or torch.enable_grad():
            losses = llama.train(model)
        status, draws = autopatch.status(), (torch.rand(2, device="cuda").tolist(), random.random())
        counts = status["layers"], status["fallbacks"]
        return (losses, draws, counts, [value.tolist() for value in model.parameters()]), found()


def selective(model):
    contexts = partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: CheckpointPolicy.PREFER_RECOMPUTE)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})


WAYS = {
    "plain": lambda model: None,
    "autocast": lambda model: torch.autocast("cuda", torch.bfloat16),
    "bfloat16": lambda model: model.bfloat16() and None,
    "eager": lambda model: model.set_attn_implementation("eager"),
    "checkpointing": lambda model: model.gradient_checkpointing_enable({"use_reentrant": False}),
    "reentrant": lambda model: model.gradient_checkpointing_enable({"use_reentrant": True}),
    "selective": selective,
}


def test_our_kernels_pass_and_the_run_is_the_same_to_the_bit():
    small_models.stay()  # or the count of products would stop in the middle of one of the runs
    for way, prepare in WAYS.items():
        (expected, _), (state, entries) = (state_after(prepare, check) for check in (False, True))
        assert state == expected, way
        assert entries.keys() == {"attention", "loss", "rms-norm", "rotary", "swiglu"}, way
        assert all(entry["calls"] and not entry["mismatch"] and not entry["unchecked"] for entry in entries.values()), (
            entries
        )
        assert all(entry["with_gradients"] for entry in entries.values()), way


def test_a_fault_in_our_own_kernels_is_found():
    from autopatch.kernels.loss import chunks
    from autopatch.patches.fusing import norms
    from autopatch.patches.transformers.kernels import attention, gated, rotary

    with active(check=False):
        expected = llama.train(llama.build())
    places = [(attention, "attend"), (norms, "rms_norm"), (rotary.rotary, "rotate"), (gated, "swiglu")]
    with pytest.MonkeyPatch.context() as patch, active():
        for module, name in [*places, (chunks, "gradient_in_place")]:
            patch.setattr(module, name, partial(lambda right, *a, **k: right(*a, **k) * 1.01, getattr(module, name)))
        assert llama.train(llama.build()) == pytest.approx(expected, rel=1e-5)
        assert failed().keys() == {"attention", "loss", "rms-norm", "rotary", "swiglu"}


def test_a_later_layer_fails_under_checkpointing():
    """The layers before it have run the rule's code, and must be recomputed by it."""

    def wrong_in_the_second(original):
        return lambda self, x: original(self, x).exp().log() * (1 + hasattr(self, "is_second"))

    with active((MLP, wrong_in_the_second)):
        model = llama.build(use_cache=False)
        model.model.layers[1].mlp.is_second = True
        WAYS["checkpointing"](model)
        llama.train(model)
        assert "model.layers.1.mlp" in failed()["wrong_in_the_second"]


def test_caches_hooks_and_buffers_see_one_call():
    def same(original):
        return lambda *args, **kwargs: original(*args, **kwargs)

    def generated(check):
        with active((f"{LLAMA}:LlamaDecoderLayer.forward", same), check=check):
            model, calls = llama.build().eval(), []
            model.model.layers[0].mlp.register_buffer("seen", torch.zeros(()))
            model.model.layers[0].mlp.register_forward_hook(lambda layer, *_: calls.append(layer.seen.add_(1).item()))
            tokens = model.generate(llama.batch(1)["input_ids"], max_new_tokens=4, do_sample=False)
            assert not check or (found()["same"]["calls"] >= 6 and not failed())
            return tokens.tolist(), calls

    assert generated(True) == generated(False)


def doubled(x):
    return x.mul_(2)


def noisy(x):
    return x + torch.rand_like(x)


def cancelling(x):
    return (x + 1e4).sum(-1) - 1e4 * x.size(-1)


def verdict(function, replacement, *args):
    def instead(_original):
        return replacement

    with active((f"{__name__}:{function.__name__}", instead)):
        result = globals()[function.__name__](*args)
        return result, found()["instead"]


def test_a_function_that_writes_to_its_input():
    result, entry = verdict(doubled, lambda x: x.add_(x), torch.ones(3))
    assert (result.tolist(), entry["calls"]) == ([2] * 3, 1)
    assert "x after the call" in verdict(doubled, lambda x: x * 2, torch.ones(3))[1]["mismatch"]


def test_errors_shapes_dtypes_and_nan_are_mismatches():
    for replacement, words in [
        (lambda x: x.no_such_operator(), "raised AttributeError"),
        (lambda x: x.mul_(2)[None], "float32[1, 3], and the original gives float32[3]"),
        (lambda x: x.mul_(2).double(), "float64[3], and the original gives float32[3]"),
        (lambda x: x.mul_(2) * torch.nan, "NaN"),
        (lambda x: None, "gives no output"),
    ]:
        result, entry = verdict(doubled, replacement, torch.ones(3))
        assert result.tolist() == [2] * 3 and entry["mismatch"] and words in entry["mismatch"], entry


def test_other_random_numbers_give_no_verdict():
    entry = verdict(noisy, lambda x: x + 1 - torch.rand_like(x), torch.ones(3))[1]
    assert (entry["mismatch"], entry["unchecked"]) == ("", {"it draws random numbers": 1})


def test_a_kernel_may_be_more_exact_than_the_original():
    x = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    assert not verdict(cancelling, lambda x: x.sum(-1), x)[1]["mismatch"]
    assert verdict(cancelling, lambda x: x.sum(-1) * 1.2, x)[1]["mismatch"]


def softened(x):
    return F.softmax(x, -1)


def test_one_wrong_row_in_thousands():
    rng = random.Random(0)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        x, row = torch.randn(8192, 8).to(dtype).requires_grad_(), rng.randrange(8192)
        assert not verdict(softened, lambda x: x.float().log_softmax(-1).exp().to(x.dtype), x)[1]["mismatch"]
        wrong = lambda x: x.softmax(-1).index_fill(0, torch.tensor(row), 0)  # noqa: B023, E731
        assert verdict(softened, wrong, x)[1]["mismatch"]


def test_under_torch_compile():
    with active((NORM, planted.right_norm)):
        norm = llama.build().model.norm
        torch.compile(norm, backend="eager", fullgraph=True)(torch.ones(2, 32, device="cuda"))
        assert found()["right_norm"]["unchecked"] == {"torch.compile traced it": 1}
