"""Under --cp, only the smallest part that mixes tokens runs whole. The numbers are stock's, and the run says so."""

import os
import random
from collections import Counter, UserDict
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers.models.llama.modeling_llama import eager_attention_forward

import autopatch
import beside_stock
from beside_stock import DEVICE, KERNELS, batch, gradients, model, same_as_stock
from patched import IS_STOCK
from sweeps import tiny
from sweeps.context_parallel import calls_in

pytestmark = [
    pytest.mark.patched(ranks=2, options=[*KERNELS, "--cp=2"], stock=True),
    pytest.mark.slow(target="npu"),
]
RANK = int(os.environ.get("RANK", 0))
KEPT = []


@pytest.fixture(scope="module", autouse=True)
def group(target):
    beside_stock.join_the_ranks()


@contextmanager
def ran(split=(), whole=()):
    """Under autopatch, modules of these classes must run on shards, and of those classes on whole sequences."""
    before = Counter() if IS_STOCK else calls_in(autopatch.status())
    yield
    if not IS_STOCK:
        calls = calls_in(autopatch.status()) - before
        assert set(split) <= {name for name, why in calls if not why}, calls
        assert set(whole) == {name for name, why in calls if why}, calls


def step(built, inputs=None):
    return gradients(built, built(**inputs or batch(tokens=21)).loss)


class Custom(nn.Module):
    """In place of an MLP: ``function(self, x)``, which may use that MLP and these children."""

    def __init__(self, function, mlp, **children):
        super().__init__()
        self.function, self.mlp = function, mlp
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, hidden):
        return self.function(self, hidden)


def llama_with(function, layers=1, **children):
    built = tiny.model("llama", num_hidden_layers=layers)
    last = built.model.layers[-1]
    last.mlp = Custom(function, last.mlp, **{name: build() for name, build in children.items()})
    return built.to(DEVICE)


def mixing(part, x):
    return part.mlp(x.cumsum(1) / 8)


AROUND_CUSTOM = ["LlamaDecoderLayer", "Custom"]


def test_attention_outside_the_interface():
    results = []
    with ran(["BloomMLP", "Linear", "LayerNorm"], ["BloomBlock", "BloomAttention"]):
        for enable in (
            lambda built: None,
            lambda built: built.gradient_checkpointing_enable({"use_reentrant": False}),
            lambda built: built.gradient_checkpointing_enable({"use_reentrant": True}),
        ):
            built = model("bloom", use_cache=False)
            enable(built)
            results.append(step(built, batch("left", tokens=21)))
    same_as_stock(results)


@pytest.mark.slow
def test_a_layer_with_the_sequence_first():
    with ran(["XLNetFeedForward"], ["XLNetLayer", "XLNetRelativeAttention"]):
        same_as_stock(step(model("xlnet")))


@pytest.mark.slow
def test_a_checkpoint_around_a_layer_or_a_part():
    results = []
    for kind in ("LlamaDecoderLayer", "Custom", "LlamaMLP"):
        built = llama_with(mixing)
        built.config.use_cache = False
        apply_activation_checkpointing(built, check_fn=lambda part, kind=kind: type(part).__name__ == kind)
        results.append(step(built))
    same_as_stock(results)


@pytest.mark.slow
@pytest.mark.needs("transformers>=5.20")
def test_a_mask_that_a_later_layer_builds_before_recomputation():
    built = model("deepseek_v4")
    built.gradient_checkpointing_enable()
    same_as_stock(step(built, batch("right")))


def test_attention_that_mixes_heads():
    def talking(module, query, *args, **kwargs):
        return eager_attention_forward(module, query + query.mean(1, keepdim=True), *args, **kwargs)

    transformers.AttentionInterface.register("talking", talking)
    with ran(["Linear", "LlamaMLP"], ["LlamaDecoderLayer", "LlamaAttention"]):
        same_as_stock(step(model("llama", "talking", num_hidden_layers=1)))


def test_hooks_inside_a_layer_are_read_by_one_rank():
    built, seen = model("llama", num_hidden_layers=2), []
    projection = built.model.layers[0].mlp.down_proj
    if RANK == 0:
        projection.register_forward_hook(lambda _module, args, output: seen.extend([args[0].sum(1), output]))
    projection.register_full_backward_hook(lambda _module, *grads: None if RANK else seen.append(grads[1][0].sum(1)))
    with ran(["LlamaAttention", "Linear", "LlamaDecoderLayer"], ["LlamaDecoderLayer", "LlamaMLP"]):
        results = step(built)
    if RANK == 0:
        same_as_stock(results, seen)


def keep_in_a_global(part, x):
    KEPT.append(x.detach())
    return part.mlp(x)


def keep_in_an_attribute(part, x):
    part.last = part.mlp(x)
    return part.last


def read_on_one_rank(part, x):
    y = part.mlp(x.flip(1)) * 2
    if RANK == 0:
        KEPT.append(y.sum(1))
        y.register_hook(lambda gradient: KEPT.append(gradient.sum(1)))
    return y


def log_on_one_rank(part, x):
    if RANK == 0:
        KEPT.append(x.detach().abs().mean())
    return part.mlp(x)


@pytest.mark.parametrize("function", [keep_in_a_global, keep_in_an_attribute, read_on_one_rank, log_on_one_rank])
def test_what_a_layer_keeps_is_whole_and_from_real_calls_only(function):
    KEPT.clear()
    built = llama_with(function)
    with ran(["LlamaMLP", "LlamaAttention"], AROUND_CUSTOM):
        results = step(built)
    if RANK == 0:
        same_as_stock(results, KEPT, getattr(built.model.layers[0].mlp, "last", None))


@pytest.mark.slow
def test_a_counter_on_one_rank_does_not_cause_dry_runs_at_every_step():
    def count(part, x):
        lengths[x.size(1)] += 1
        part.calls += RANK == 0
        return part.mlp(x)

    built, lengths = llama_with(count), Counter()
    built.model.layers[0].mlp.calls = 0
    results = [step(built) for _ in range(3)]
    lengths.clear()
    results.append(step(built))
    assert lengths == {21: 1}
    assert built.model.layers[0].mlp.calls == (0 if RANK else 4)
    same_as_stock(results)


@pytest.mark.slow
def test_a_librarys_function_that_the_script_has_replaced(monkeypatch):
    def dropout_add(x, residual, *_):
        assert type(x) is type(residual) is torch.Tensor  # as a Triton kernel needs
        return x + residual.flip(1)

    monkeypatch.setattr("transformers.models.bloom.modeling_bloom.dropout_add", dropout_add)
    with ran(["Linear"], ["BloomBlock", "BloomAttention", "BloomMLP"]):
        same_as_stock(step(model("bloom")))


@pytest.mark.slow
def test_a_last_hidden_state_that_is_a_slice():
    same_as_stock(step(model("cpmant", num_hidden_layers=1)))


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.mixes = nn.Linear(64, 64), False

    def forward(self, x, shift=0, into=None):
        y = self.linear(x.roll(1, 1) if self.mixes or shift else x)
        if into is not None:
            into.append(y)
        return y


class InPlace(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))


def by_attribute(part, x):
    part.child.mixes = False
    x = part.child(x.flip(1))
    part.child.mixes = True
    return part.child(x)


def by_list(part, x):
    part.child(x.flip(1), into=(found := []))
    return sum(found)


def routed(part, x):
    flat = x.flip(1).flatten(0, 1)
    rows = flat[:, 0].argsort()[: x.size(1)]  # as many as a sequence has
    return flat.index_add(0, rows, part.child(flat[rows])).view_as(x)


square = partial(nn.Linear, 64, 64)
CALLS = {
    "in a loop": (lambda part, x: part.child(part.child(x).flip(1)), square),
    "on flat tokens": (lambda part, x: part.child(x.flip(1).flatten(0, 1)).view_as(x), square),
    "sequence first": (lambda part, x: part.child(x.flip(1).transpose(0, 1)).transpose(0, 1), square),
    "on routed tokens": (routed, square),
    "across the tokens": (lambda part, x: part.child(x.mT).mT, square),  # the length equals the width
    "a convolution": (lambda part, x: part.child(x.mT).mT, partial(nn.Conv1d, 64, 64, 3, padding=1)),
    "in place": (lambda part, x: part.child(y := x.flip(1)) + y, partial(InPlace, 64, 64)),
    "steered by a number": (lambda part, x: part.child(part.child(x.flip(1), shift=0), shift=1), Moody),
    "steered by an attribute": (by_attribute, Moody),
    "with a list": (by_list, Moody),
}


@pytest.mark.parametrize("how", CALLS)
def test_ways_to_call_a_child(how):
    function, child = CALLS[how]
    same_as_stock(step(llama_with(function, child=child), batch(tokens=64)))


class Sharing(transformers.GradientCheckpointingLayer):
    """Adds what the layer before it has stored, which is [batch, 4, seq, 16] as keys are."""

    def __init__(self, mixes):
        super().__init__()
        self.linear, self.mixes = nn.Linear(64, 64), mixes

    def forward(self, x, shared, **_):
        y = self.linear(x.flip(1) if self.mixes else x).tanh()
        if "keys" in shared:
            y = y + shared["keys"].transpose(1, 2).flatten(2)
        shared["keys"] = y.unflatten(2, (4, 16)).transpose(1, 2)
        return x + y


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_dict_that_split_and_whole_layers_share(kind):
    built, shared = tiny.model("llama"), kind()
    built.model.layers = nn.ModuleList(map(Sharing, [False, False, True, False]))
    with ran(["Sharing", "Linear"], ["Sharing"]):
        results = step(built.to(DEVICE), {**batch(tokens=21), "shared": shared})
    if RANK == 0:
        same_as_stock(results, shared["keys"])


@pytest.mark.slow
def test_dropout_is_recomputed_alike():
    results = []
    for is_recomputed in (False, True):
        built = model("bloom", hidden_dropout=0.3, attention_dropout=0.3, use_cache=False)
        if is_recomputed:
            built.gradient_checkpointing_enable()
        torch.manual_seed(1)
        results.append(step(built))
    torch.testing.assert_close(*results)
    assert step(built)[0] != results[0][0]


def test_ranks_whose_python_seeds_differ_skip_the_same_children():
    built = llama_with(lambda part, x: sum(part.mlp(x) * random.random() for _ in range(random.randint(1, 9))))
    random.seed(RANK)
    found = [None] * (1 if IS_STOCK else 2)
    if not IS_STOCK:
        dist.all_gather_object(found, [built(**batch(tokens=21)).logits.sum().item() for _ in range(2)])
        assert found[0] == found[1]
        assert found[0][0] != found[0][1]


@pytest.mark.slow
def test_fsdp_on_layers_and_on_their_parts():
    from torch.distributed.fsdp import fully_shard

    built = model("bloom")
    blocks = built.transformer.h
    for part in () if IS_STOCK else (blocks[0].mlp, blocks[0].self_attention.dense, *blocks, built):
        fully_shard(part, mesh=dist.init_device_mesh("cuda", (2,)))
    (loss := built(**batch(tokens=21)).loss).backward()
    same_as_stock(
        loss, torch.cat([(x.grad if IS_STOCK else x.grad.full_tensor()).flatten() for x in built.parameters()])
    )


@pytest.mark.slow
@pytest.mark.patched(on="cpu", ranks=4, options=[*KERNELS, "--cp=2"], stock=True)
def test_sharded_children_when_one_group_has_a_mask(target):
    from torch.distributed.fsdp import fully_shard

    if target.name != "cpu":
        pytest.skip("needs 4 ranks")
    built, batches = model("minimax"), [batch(kind, tokens=21) for kind in ("plain", "right")]
    if IS_STOCK:
        (sum(built(**inputs).loss for inputs in batches) / 2).backward()
    else:
        mesh = dist.init_device_mesh("cuda", (4,))
        for part in [*(part for part in built.model.modules() if isinstance(part, nn.Linear)), built]:
            fully_shard(part, mesh=mesh)
        built(**batches[RANK // 2]).loss.backward()
    same_as_stock(torch.cat([(x.grad if IS_STOCK else x.grad.full_tensor()).flatten() for x in built.parameters()]))


def bloom_with_lora():
    import peft

    config = peft.LoraConfig(target_modules=["query_key_value", "dense_4h_to_h"], init_lora_weights=False)
    return peft.get_peft_model(model("bloom"), config)


def bloom_under_ddp():
    return model("bloom") if IS_STOCK else nn.parallel.DistributedDataParallel(model("bloom"))


@pytest.mark.slow
@pytest.mark.parametrize("build", [pytest.param(bloom_with_lora, marks=pytest.mark.needs("peft")), bloom_under_ddp])
def test_wrappers(build):
    with ran(["BloomMLP"], ["BloomBlock", "BloomAttention"]):
        same_as_stock(step(build()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fsdp1", pytest.param("zero3", marks=pytest.mark.needs("deepspeed"))])
def test_weights_that_are_gathered_for_each_child(kind, target, monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    if target.name != "cpu":
        pytest.skip("is about the wrappers")
    built, losses = model("bloom"), []
    if kind == "fsdp1" and not IS_STOCK:
        policy = ModuleWrapPolicy({type(built.transformer.h[0]), type(built.transformer.h[0].mlp)})
        built = FullyShardedDataParallel(built, auto_wrap_policy=policy, device_id=torch.device("cpu"))
    optimizer, backward = torch.optim.SGD(built.parameters(), 0.1), torch.Tensor.backward
    if kind == "zero3" and not IS_STOCK:
        import deepspeed

        monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)  # slow to compile
        config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True, "gradient_clipping": 1e9}
        config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": 30000, "stage3_param_persistence_threshold": 0}
        built = optimizer = deepspeed.initialize(model=built, optimizer=optimizer, config=config)[0]
        backward = built.backward
    with ran(["Linear"], ["BloomBlock", "BloomAttention"]):
        for _ in range(3):
            backward(loss := built(**batch(tokens=21)).loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
    same_as_stock(losses)


@pytest.mark.slow
def test_evaluation_and_hidden_states_that_one_rank_reads():
    built = model("gpt_neo").eval()
    with torch.inference_mode(), ran(["GPTNeoMLP"], ["GPTNeoBlock", "GPTNeoAttention", "GPTNeoSelfAttention"]):
        outputs = built(**batch("right")), built(**batch(), output_hidden_states=True)
    if RANK == 0:
        same_as_stock(outputs[0].logits, outputs[1].hidden_states)


@pytest.mark.slow
def test_half_precision():
    built = model("bloom")
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = built(**batch()).loss
    same_as_stock(gradients(built, loss), tolerance=3e-2)


@pytest.mark.slow
def test_ranks_whose_inputs_differ_each_give_their_own_tokens():
    built, scale = llama_with(mixing), torch.ones(1, 20, 1, device=DEVICE)
    scale[:, 10:] = 2
    random.seed(RANK)
    embeddings = built.model.embed_tokens(batch(tokens=20)["input_ids"]) * (scale if IS_STOCK else 1 + RANK)
    same_as_stock(step(built, {"inputs_embeds": embeddings, "labels": batch(tokens=20)["labels"]}))


def measured(built):
    (entry,) = [entry for entry in autopatch.status()["whole"] if entry["model"] == type(built).__name__]
    return entry


def test_the_share_of_flops_is_the_formulas():
    if IS_STOCK:
        return
    built, tokens, width = model("bloom"), 48, 64
    built(**batch(tokens=tokens))
    entry, attention = measured(built), 4 * tokens * width
    assert entry["flops"] == pytest.approx(attention / (attention + 24 * width**2), abs=1e-3)
    assert (entry["tokens"], entry["parts"][0]["part"]) == (tokens, "BloomAttention")
    assert entry["parts"][0]["modules"] == [f"transformer.h.{number}.self_attention" for number in (0, 1)]
    if RANK == 0:
        warning = autopatch.status()["warnings"][-1]
        assert f"{entry['share']:.0%} of the work in the layers of BloomForCausalLM runs whole" in warning
        assert 'BloomAttention ("transformer.h.0.self_attention" and 1 more)' in warning


def scan(part, x):
    states = [x[:, 0]]
    for token in x.unbind(1)[1:]:
        states.append((0.5 * states[-1] + token).tanh().sin().cos())
    return part.mlp(torch.stack(states, 1))


def test_a_scan_without_flops_has_its_share_and_a_late_start_is_made_good():
    if IS_STOCK:
        return
    built = llama_with(scan, layers=3)
    built(**batch())
    first = measured(built)
    assert RANK or "at most" in autopatch.status()["warnings"][-1]
    built(**batch())
    least = 0.05 if torch.__version__ >= "2.9" else 0.03  # older releases take another attention kernel
    assert first["share"] > measured(built)["share"] > least
    assert measured(built)["flops"] == 0


def test_a_model_with_nothing_to_split_runs_whole():
    built = model("reformer")
    same_as_stock(step(built, batch(tokens=24)))
    assert IS_STOCK or "can split nothing in the layers of Reformer" in autopatch.status()["warnings"][-1]


@pytest.mark.slow
def test_layers_that_seed_each_rank_anew_keep_their_own_loss():
    class Reseeding(transformers.GradientCheckpointingLayer):
        def forward(self, x, **_):
            torch.manual_seed(5 + RANK)
            return x.flip(1) * torch.randn_like(x)

    built, inputs = model("llama", num_hidden_layers=1), batch(tokens=24)
    built.model.layers[0] = Reseeding()
    unsplit = gradients(built, built(**inputs, use_cache=True).loss)
    loss = step(built, inputs)[0]
    torch.testing.assert_close(loss, unsplit[0])
    torch.testing.assert_close(built.lm_head.weight.grad.flatten(), unsplit[1][-built.lm_head.weight.numel() :])


@pytest.mark.slow
def test_a_layer_that_seeds_each_rank_anew_around_split_parts_is_refused():
    def reseed(part, x):
        torch.manual_seed(5 + RANK)
        return part.mlp(x * torch.rand(()))

    if not IS_STOCK:
        with pytest.raises(autopatch.AutopatchError, match="seeds torch differently on each rank"):
            llama_with(reseed)(**batch())


@pytest.mark.slow
@pytest.mark.parametrize("is_before_the_child", [False, True])
def test_a_layer_with_a_generator_for_each_rank_is_refused(is_before_the_child):
    def noisy(part, x):
        kept = (torch.rand(x.shape, generator=torch.Generator().manual_seed(RANK)) > 0.1).to(x)
        return part.mlp(x.flip(1) * kept) if is_before_the_child else part.mlp(x.flip(1)) * kept

    if not IS_STOCK:
        with pytest.raises(autopatch.AutopatchError, match=r"layers.0.mlp.*computes other values on each"):
            llama_with(noisy)(**batch())
