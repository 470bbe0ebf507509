"""torch.compile under --cp: the layers run as compiled graphs on shards, and give stock's numbers."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from autopatch.kernels.deferred import Deferred
from autopatch.parallel.split import Split
from stock import gradients, tiny_model, token_ids, unpatched

pytestmark = [
    pytest.mark.needs("transformers>=4.57"),
    pytest.mark.patched(ranks=2, options=["--cp=2"]),
    pytest.mark.xdist_group("split in two"),
]
slow = pytest.mark.slow
LAYERS, TOKENS, SHARD = 3, 38, 19
PRODUCTS = 7 * LAYERS  # the linear layers in a forward pass of all layers


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Counting:
    """A backend that counts its graphs, and the linear layers that they run, and notes the sizes of their inputs."""

    def __init__(self, backend="aot_eager"):
        self.backend, self.graphs, self.products, self.sizes = torch._dynamo.lookup_backend(backend), 0, 0, set()

    def __call__(self, graph, inputs):
        products = sum(getattr(node.target, "__name__", "") == "linear" for node in graph.graph.nodes)
        assert not any("c10d" in str(node.target) for node in graph.graph.nodes)
        compiled, self.graphs = self.backend(graph, inputs), self.graphs + 1

        def run(*args):
            self.products += products
            self.sizes.update(size for x in args if isinstance(x, torch.Tensor) for size in x.shape)
            return compiled(*args)

        return run


def llama():
    return tiny_model(num_hidden_layers=LAYERS, use_cache=False)


def loss_of(call, tokens=TOKENS, padding=0):
    ids = token_ids(tokens=tokens)
    mask = {"attention_mask": (torch.arange(tokens) >= torch.tensor([[0], [padding]])).long()} if padding else {}
    return call(input_ids=ids, labels=ids, **mask).loss


def two_lengths(model, call):
    return gradients(model, loss_of(call) + loss_of(call, 27, padding=5))


def three_steps(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return list(model.parameters())


def other_model(kind):
    return tiny_model(kind, use_cache=False, **OTHERS[kind])


OTHERS = {
    "gpt2": {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0},
    "mixtral": {"num_local_experts": 3},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"], "num_experts": 0, "head_dim": 8,
        "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    },
}  # fmt: skip


@pytest.fixture(scope="module")
def expected(group):
    with unpatched():
        results = {
            "step": gradients(model := llama(), loss_of(model)),
            "two lengths": two_lengths(model := llama(), model),
        }
        return {**results, "three steps": three_steps(llama())}


def agree(found, wanted):
    assert_close(found, wanted, rtol=2e-4, atol=2e-5)


def in_place(modules, model, backend):
    for module in modules:
        module.compile(backend=backend)
    return model


def by_regions(model, backend):
    from accelerate.utils import compile_regions

    return compile_regions(model, backend=backend)


def checkpointed(is_reentrant, way):
    def compile_it(model, backend):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return way(model, backend)

    return compile_it


def wrapped_in_checkpoints(model, backend):
    apply_activation_checkpointing(model, check_fn=lambda part: type(part).__name__.endswith("DecoderLayer"))
    return torch.compile(model, backend=backend)


def whole_model(model, backend):
    return torch.compile(model, backend=backend)


def each_layer(model, backend):
    return in_place(model.model.layers, model, backend)


WAYS = {
    "torch.compile(model)": whole_model,
    "model.compile()": lambda model, backend: in_place([model], model, backend),
    "layer.compile()": each_layer,
    "inside the layers": lambda model, backend: in_place(
        [part for layer in model.model.layers for part in (layer.self_attn, layer.mlp)], model, backend
    ),
    "every child": lambda model, backend: in_place(
        [model.lm_head, *model.model.children(), *model.model.layers], model, backend
    ),
    "a function": lambda model, backend: torch.compile(lambda **inputs: model(**inputs), backend=backend),
    "regions": by_regions,
    "ddp": lambda model, backend: DistributedDataParallel(whole_model(model, backend)),
    "around ddp": lambda model, backend: whole_model(DistributedDataParallel(model), backend),
    "checkpoint": checkpointed(False, whole_model),
    "checkpoint, layers": checkpointed(False, each_layer),
    "checkpoint, reentrant": checkpointed(True, whole_model),
    "checkpoint_wrapper": wrapped_in_checkpoints,
}
CASES = [pytest.param(way, marks=[slow] * (way != "checkpoint")) for way in WAYS]


@pytest.mark.parametrize("way", CASES)
def test_the_layers_run_as_graphs_on_shards(expected, way, monkeypatch):
    gathers, gathered = [], Split.gathered
    monkeypatch.setattr(Split, "gathered", lambda self, x, dim: gathers.append(x.numel()) or gathered(self, x, dim))
    model, backend = llama(), Counting()
    call = WAYS[way](model, backend)
    agree(gradients(model, loss_of(call)), expected["step"])
    graphs, backend.products = backend.graphs, 0
    agree(gradients(model, loss_of(call)), expected["step"])

    assert backend.products == PRODUCTS * (2 if "checkpoint" in way else 1)
    assert SHARD in backend.sizes and TOKENS not in backend.sizes
    assert backend.graphs == graphs <= (9 if "reentrant" in way else 5)  # four for one layer, and the final norm
    assert max(gathers, default=0) <= 1


@slow
@pytest.mark.parametrize("way", ["torch.compile(model)", "checkpoint"])
def test_two_lengths_before_one_backward(expected, way):
    model, backend = llama(), Counting()
    agree(two_lengths(model, WAYS[way](model, backend)), expected["two lengths"])
    assert backend.products == 2 * PRODUCTS * (2 if "checkpoint" in way else 1)


@slow
def test_padding_builds_no_full_mask(monkeypatch):
    built, run = [], Deferred._run
    monkeypatch.setattr(Deferred, "_run", lambda self, build: built.append(self.shape) or run(self, build))
    monkeypatch.setattr("autopatch.kernels.attention.padding.SHORTEST", 0)  # so that this length counts as long
    model = llama()
    wanted = gradients(model, loss_of(model, padding=5))
    agree(gradients(model, loss_of(whole_model(model, backend := Counting("eager")), padding=5)), wanted)
    assert not built and backend.products == PRODUCTS


@slow
def test_inductor(expected):
    model, backend = llama(), Counting("inductor")
    agree(gradients(model, loss_of(whole_model(model, backend))), expected["step"])
    assert backend.products == PRODUCTS


@slow
def test_the_wrappers_of_a_compiled_model_leave_its_logits_alone():
    from accelerate.utils import convert_outputs_to_fp32

    model, ids = llama(), token_ids(tokens=TOKENS)
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    logits = whole_model(model, backend := Counting("eager"))(input_ids=ids, labels=ids).logits
    assert logits.is_pending and logits.dtype == torch.float32 and backend.products == PRODUCTS


@slow
def test_fsdp2(expected):
    model, backend = llama(), Counting()
    for part in (*each_layer(model, backend).model.layers, model):
        fully_shard(part)
    agree([weight.full_tensor() for weight in three_steps(model)], expected["three steps"])
    assert backend.products == 3 * PRODUCTS


@slow
@pytest.mark.parametrize("kind", OTHERS)
def test_other_models(kind):
    with unpatched():
        wanted = gradients(model := other_model(kind), loss_of(model))
    model, backend = other_model(kind), Counting()
    agree(gradients(model, loss_of(whole_model(model, backend))), wanted)
    assert SHARD in backend.sizes


@slow
def test_trainer(expected, tmp_path, monkeypatch):
    model, backend = llama(), Counting()
    monkeypatch.setitem(torch._dynamo.backends.registry._COMPILER_FNS, "aot_eager", backend)
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=2, max_steps=3, optim="sgd", learning_rate=0.1, max_grad_norm=0,
        lr_scheduler_type="constant", torch_compile=True, torch_compile_backend="aot_eager", save_strategy="no",
        report_to=[],
    )  # fmt: skip
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids(tokens=TOKENS)]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    agree(list(model.parameters()), expected["three steps"])
    assert backend.products == 3 * PRODUCTS and TOKENS not in backend.sizes


@slow
def test_one_graph_for_a_layer_is_refused():
    model = llama()
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="fullgraph"):
        loss_of(model)
