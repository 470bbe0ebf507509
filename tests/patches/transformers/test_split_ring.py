"""Models whose attention runs on a ring give the losses and gradients that stock gives on one rank."""

import os
import weakref
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import autopatch
import beside_stock
from beside_stock import DEVICE, KERNELS, batch, gradients, model, noise, same_as_stock
from patched import IS_STOCK

pytestmark = pytest.mark.patched(stock=True)

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
RING = ""  # in place of a reason for Ulysses
SMALL = {"num_hidden_layers": 2}
WITHOUT_KERNELS = ["--disable=kernels*"]


def ring_of(ranks, size, options=KERNELS):
    return pytest.mark.patched(ranks=ranks, options=[*options, f"--cp={ranks}", f"--set=cp_ring={size}"])


def variants(*marks_by_name):
    return pytest.mark.parametrize("variant", [pytest.param(name, marks=marks) for name, *marks in marks_by_name])


TWO = [ring_of(2, 2), pytest.mark.slow(target="npu")]
on_two_ranks = variants(("2", *TWO, pytest.mark.slow))
on_every_ring = variants(
    ("2", *TWO),
    ("2 without kernels", ring_of(2, 2, WITHOUT_KERNELS), pytest.mark.slow),
    ("3", ring_of(3, 3), pytest.mark.slow),
    ("4", ring_of(4, 4), pytest.mark.slow),
    ("2 by 2", ring_of(4, 2), pytest.mark.slow),
)


@pytest.fixture(scope="module", autouse=True)
def group(target):
    beside_stock.join_the_ranks()


def calls():
    """Returns the report's counts of attention, by method and by the reason that Ulysses ran instead."""
    counts = Counter()
    for entry in [] if IS_STOCK else autopatch.status()["layers"]:
        if entry["rule"] == "context-parallel-transformers.attention":
            for reason, count in {RING: entry["fused"], **entry["stock"]}.items():
                counts[entry["layer"].partition(", by ")[2], reason.removeprefix("Ulysses ran instead: ")] += count
    return counts


@contextmanager
def by(reason=RING, method="a ring of"):
    before = calls()
    yield
    found = calls() - before
    assert IS_STOCK or (found and all(name.startswith(method) and why.startswith(reason) for name, why in found)), found
    assert reason or not any(why for _, why in found), found


def step(built, inputs, *how):
    with by(*how):
        return gradients(built, built(**inputs).loss)


@on_every_ring
def test_grouped_and_latent_attention_with_padding_and_packing(variant):
    kinds = {"plain": 37, "left": 40, "right": 13, "packed": 150}
    llamas = [model("llama", how, **SMALL) for how in ("sdpa", "eager")]
    same_as_stock(
        [step(built, batch(kind, tokens=tokens)) for built in llamas for kind, tokens in kinds.items()],
        step(model("deepseek_v3", **SMALL), batch("left", tokens=21)),
    )


@on_every_ring
def test_windows_sinks_and_soft_capping(variant):
    capped = model("gemma2", "eager", attn_logit_softcapping=0.01, sliding_window=9, **SMALL)
    same_as_stock(
        [step(model("gpt_oss", sliding_window=window, **SMALL), batch("left")) for window in (3, 30)],
        step(capped, batch("right", tokens=17)),
    )


@on_every_ring
@pytest.mark.slow
def test_checkpointing(variant):
    results = []
    for is_reentrant in (False, True):
        built = model("llama", "eager" if is_reentrant else "sdpa", **SMALL)
        built.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        results.append(step(built, batch("left")))
    same_as_stock(results)


@on_two_ranks
def test_masks_of_the_scripts_own(variant):
    shown = (noise(2, 4, 40, 40) > 0) | torch.eye(40, dtype=torch.bool, device=DEVICE)
    additive = torch.zeros(shown.shape, device=DEVICE).masked_fill(~shown, torch.finfo(torch.float32).min)
    same_as_stock(
        [
            step(model("llama", how, **SMALL), {**batch(), "attention_mask": mask})
            for how, mask in [("sdpa", shown), ("sdpa", additive), ("eager", additive)]
        ]
    )


@on_two_ranks
def test_float64(variant):
    if DEVICE == "npu":
        pytest.skip("an NPU has no float64")
    cases = [("sdpa", "left"), ("eager", "right")]
    same_as_stock([step(model("llama", how, torch.float64, **SMALL), batch(kind)) for how, kind in cases])


@on_two_ranks
def test_evaluation_in_inference_mode(variant):
    built = model("llama", "eager", **SMALL).eval()
    with torch.inference_mode(), by():
        same_as_stock([built(**batch(kind)).loss for kind in ("plain", "left", "packed")])


@on_two_ranks
def test_attention_that_is_not_causal(variant):
    same_as_stock(step(model("bert", is_decoder=False, **SMALL), batch("right")))


@on_two_ranks
@pytest.mark.parametrize("writes", [False, True])
def test_a_hook_that_reads_or_changes_the_mask(variant, writes):
    def hook(_layer, _args, kwargs):
        if writes:
            kwargs["attention_mask"][:, :, 30:, 8:12] = False
        elif RANK == 0:
            kwargs["attention_mask"].sum()

    built = model("mistral", sliding_window=25, **SMALL)
    built.model.layers[1].register_forward_pre_hook(hook, with_kwargs=True)
    same_as_stock([step(built, batch(kind, tokens=140)) for kind in ("left", "packed")])


@on_two_ranks
def test_flash_attention(variant):
    """Stock has no flash-attn here, so it runs eager attention, which differs only for padding's own queries."""
    how, left = "eager" if IS_STOCK else "flash_attention_2", batch("left")
    left["labels"][1, 7] = -100
    edges = torch.tensor([0, 20, 40], dtype=torch.int32, device=DEVICE)
    given = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 20, "max_length_k": 20}
    batches = [batch(), left, batch("right"), batch("packed", rows=1), {**batch("packed", rows=1), **given}]
    mistral = model("mistral", how, sliding_window=11, **SMALL)
    capped = model("gemma2", how, attn_logit_softcapping=0.01, **SMALL)
    same_as_stock([step(mistral, inputs) for inputs in batches], step(capped, batch()))


@on_two_ranks
def test_a_layer_may_overwrite_attentions_output_where_stock_allows_it(variant):
    class Halved(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(0.5))

    llama, phi = model("llama", "eager", **SMALL), model("phi", "sdpa", **SMALL)  # Phi's query has its heads first
    for one, other in zip(llama.model.layers, phi.model.layers, strict=True):
        one.self_attn.o_proj.__class__ = other.self_attn.dense.__class__ = Halved
    same_as_stock([step(built, batch(rows=1)) for built in (llama, phi)])


@variants(("2", *TWO))
def test_what_the_ring_cannot_serve_runs_by_ulysses(variant, capfd):
    def squared(_module, query, key, value, _mask, **_keywords):
        key, value = (part.repeat_interleave(query.size(1) // key.size(1), 1) for part in (key, value))
        return ((query @ key.mT).square().tril() @ value).transpose(1, 2), None

    transformers.AttentionInterface.register("squared", squared)
    capped = model("gemma2", "eager", attn_logit_softcapping=0.01, **SMALL)
    same_as_stock(
        step(model("llama", "squared", **SMALL), batch(), "it runs squared"),
        step(model("llama", "eager", **SMALL), {**batch(), "attention_mask": noise(2, 1, 40, 40)}, "its mask holds a"),
        step(capped, batch("left"), "its additive mask hides all keys"),
    )
    if RANK == 0 and not IS_STOCK:
        warning = "LlamaAttention runs by Ulysses on 2 ranks, and not by a ring of 2 ranks: it runs squared."
        assert capfd.readouterr().err.count(warning) == 1


@on_two_ranks
def test_dropout_is_recomputed_alike(variant):
    if IS_STOCK:
        return
    built, results = model("llama", attention_dropout=0.3, **SMALL), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(step(built, batch()))
        built.gradient_checkpointing_enable()
    torch.testing.assert_close(results[0], results[1])
    assert results[0][0] != results[2][0]


class Watching(TorchDispatchMode):
    """Counts the bytes that this rank sends in attention, and finds the tensors that stay alive."""

    def __init__(self):
        super().__init__()
        self.sent, self.storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator.overloadpacket is torch.ops.c10d.alltoall_base_:
            self.sent += (sum(args[4]) - args[4][RANK]) * args[1].element_size()
        elif operator.overloadpacket is torch.ops.c10d.send:
            self.sent += args[0][0].nbytes
        output = operator(*args, **kwargs or {})
        for tensor in output if isinstance(output, tuple) else [output]:
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.storages.add(tensor.untyped_storage())
        return output


@pytest.mark.needs("torch>=2.8")
@variants(("ring", *TWO, pytest.mark.slow), ("Ulysses", ring_of(2, 1), pytest.mark.slow))
def test_what_a_layer_sends_and_keeps(variant):
    """The difference between two layers and one leaves out the rest of the model."""
    if IS_STOCK:
        return
    if DEVICE != "cpu":
        pytest.skip("an NPU's operator does not save the tensor that the projection reads")
    heads, key_heads, k, tokens = 4, 2, 16, 64
    for rows in (1, 2):
        figures = []
        for layers in (1, 2):
            built = model("llama", num_attention_heads=heads, num_key_value_heads=key_heads, num_hidden_layers=layers)
            inputs = {**batch(rows=rows, tokens=tokens), "use_cache": False}
            built(**inputs)  # the dry runs
            figures.append([])
            for is_split in (True, False):
                with Watching() as watching:
                    loss = built(**inputs | {"use_cache": not is_split}).loss
                    torch.distributed.barrier()  # gloo's threads let go of a message a moment after it has arrived
                    activations = set(watching.storages) - {weight.untyped_storage() for weight in built.parameters()}
                    figures[-1].append(sum(storage.nbytes() for storage in activations))
                    loss.backward()
                figures[-1].append(watching.sent)
        each_rank = torch.tensor(figures[1]) - torch.tensor(figures[0])
        torch.distributed.all_reduce(each_rank)
        kept, sent, kept_by_two_unsplit, _ = each_rank.tolist()
        keys = key_heads * 2 * k
        passed = 3 * keys * 3 / 4 if variant == "ring" else 0
        assert sent == 4 * rows * tokens * ((2 * (heads * k + keys) + 3 * heads * k) / 2 + passed)
        assert kept <= 1.01 * kept_by_two_unsplit / 2


@variants(("default", pytest.mark.patched(ranks=2, options=[*KERNELS, "--cp=2"]), pytest.mark.slow))
def test_the_ring_takes_what_the_heads_cannot(variant, capfd):
    results = []
    for heads, key_heads, method in [(9, 3, "a ring of 2"), (1, 1, "a ring of 2"), (4, 1, "Ulysses on 2")]:
        built = model(
            "llama", num_attention_heads=heads, num_key_value_heads=key_heads, hidden_size=16 * heads, **SMALL
        )
        results.append(step(built, batch(), RING, method))
    same_as_stock(results)
    if RANK == 0 and not IS_STOCK:
        assert capfd.readouterr().err.count("context-parallel attention runs by a ring of 2 ranks.") == 1


@variants(
    *(
        (level, ring_of(2, 2, [*KERNELS, f"--set=recompute={level}"]), pytest.mark.slow)
        for level in ("cheap", "mlp", "layer")
    )
)
def test_autopatchs_own_recomputation(variant):
    same_as_stock([step(model(name, **SMALL), batch("left")) for name in ("llama", "gpt_oss")])
