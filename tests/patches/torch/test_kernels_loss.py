"""A plain model's output layer and cross-entropy, as scripts write them. The oracle is stock torch on the CPU."""

import copy
import io
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import beside_stock
from beside_stock import DEVICE, FUSED, gradients, same_as_stock
from patched import IS_STOCK
from plain_models import BATCH, HIDDEN, TOKENS, VOCABULARY, flat_loss, gpt, reported, token_ids

pytestmark = [pytest.mark.patched(stock=True), pytest.mark.usefixtures("target"), pytest.mark.slow(target="npu")]
WAS_READ = "needs its logits for more"


@pytest.fixture(autouse=True)
def with_nothing_learnt():
    if not IS_STOCK:
        from autopatch.patches.torch.kernels import loss

        loss._vocabularies.clear()


def labels():
    return token_ids(2).masked_fill(token_ids(3) % 5 == 0, -100)


def in_pieces(logits, y):
    pieces = zip(logits.flatten(0, 1).split(100), y.flatten().split(100), strict=True)
    return torch.cat([F.cross_entropy(a, b, reduction="none") for a, b in pieces]).sum() / (y != -100).sum()


LOSSES = {
    "flat": flat_loss,
    "shifted": lambda x, y: flat_loss(x[:, :-1, :].contiguous().float(), y[:, 1:]),
    "module": lambda x, y: nn.CrossEntropyLoss(label_smoothing=0.1)(x.view(-1, VOCABULARY), y.view(-1)),
    "keywords": lambda x, y: F.cross_entropy(input=x.flatten(0, 1), target=y.flatten(), reduction="sum"),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "permuted, then shifted": lambda x, y: F.cross_entropy(x.permute(0, 2, 1)[:, :, :-1] / 2, y[:, 1:]),
    "time first": lambda x, y: flat_loss(x.transpose(0, 1), y.t()),
    "weighted tokens": lambda x, y: (F.cross_entropy(x.mT, y, reduction="none") * (y % 3)).mean(),
    "soft-capped": lambda x, y: flat_loss(torch.tanh(x / 2) * 2, y),
    "split": in_pieces,
    "chunked": lambda x, y: sum(
        flat_loss(a.float() * 2, b) for a, b in zip(x.chunk(3, dim=1), y.chunk(3, dim=1), strict=True)
    ),
    "sliced in a loop": lambda x, y: sum(flat_loss(x[:, n : n + 32], y[:, n : n + 32]) for n in range(0, TOKENS, 32)),
    "two losses": lambda x, y: flat_loss(x, y) + flat_loss(x, y.flip(1), label_smoothing=0.2) + flat_loss(x, y.flip(0)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_first_step_never_builds_the_logits(name):
    model = gpt(tied=len(name) % 2 == 0)
    with reported("loss", FUSED):
        logits = model(token_ids())
        usage = IS_STOCK or logits.origin.usage
        result = gradients(model, LOSSES[name](logits, labels()) / 3)
    assert IS_STOCK or not usage.was_built
    same_as_stock(result)


NOT_FUSED = {
    "class weights": lambda x, y: flat_loss(x, y, weight=torch.linspace(1, 2, VOCABULARY, device=DEVICE)),
    "soft labels": lambda x, y: F.cross_entropy(x.flatten(0, 1), x.detach().flatten(0, 1).roll(1, 0).softmax(-1)),
    "fewer classes": lambda x, y: flat_loss(x[..., :-7], y.clamp(max=9)),
    "overwritten": lambda x, y: flat_loss(x.mul_(2), y),
    "tokens as classes": lambda x, y: F.cross_entropy(x, y[:, :1].clamp(0, 9).expand(-1, VOCABULARY)),
    "split classes": lambda x, y: flat_loss(x.chunk(2, -1)[1], y.clamp(max=9)),
}


@pytest.mark.parametrize("name", NOT_FUSED)
def test_other_losses_get_the_full_logits(name):
    model = gpt()
    same_as_stock(gradients(model, NOT_FUSED[name](model(token_ids()), labels())))


@pytest.mark.parametrize("hook", [lambda g: g + g, lambda g: g * 2, lambda g: g.flip(0), torch.Tensor.sign])
def test_a_hook_may_change_the_gradient_of_the_logits(hook):
    model = gpt()
    logits = model(token_ids())
    logits.register_hook(hook)
    same_as_stock(gradients(model, in_pieces(logits, labels())), tolerance=1e-3)


@pytest.mark.parametrize("loss", [flat_loss, in_pieces])
@pytest.mark.parametrize("label", [-1, VOCABULARY])
def test_a_label_out_of_range_raises(loss, label):
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        loss(gpt()(token_ids()), torch.full_like(labels(), label))


def test_hooks_and_later_readers_see_the_logits_of_the_forward_pass():
    model, seen = gpt(), []
    model.head.register_forward_hook(lambda _layer, _inputs, output: seen.append(output.detach()))
    logits = model(token_ids())
    flat_loss(logits, labels()).backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    same_as_stock(logits, seen[0], model.state_dict())


def test_a_head_without_a_module_or_an_embedding_is_learnt_from_the_first_loss():
    torch.manual_seed(0)
    weight, x = (torch.randn(rows, HIDDEN).to(DEVICE).requires_grad_() for rows in (VOCABULARY, BATCH * TOKENS))
    for outcome in ("no F.linear was seen", FUSED):
        with reported("loss", outcome):
            flat_loss(F.linear(x, weight=weight), labels()).backward()
    same_as_stock(weight.grad, x.grad)


def deferred_steps(step, count):
    model, steps = gpt(), []
    for index in range(count):
        logits = model(token_ids())
        steps += [index] * (type(logits) is not torch.Tensor)
        step(logits)
    return steps


def test_a_script_that_needs_its_logits_soon_gets_plain_ones():
    def with_accuracy(logits):
        return flat_loss(logits, labels()), logits.argmax(-1)

    assert IS_STOCK or deferred_steps(with_accuracy, 10) == [0, 1, 3, 8]


def test_generation_stops_deferring_and_leaves_training_fused():
    with torch.no_grad():
        assert IS_STOCK or deferred_steps(lambda logits: logits[:, -1].argmax(-1), 5) == [0, 1]
    with reported("loss", FUSED):
        flat_loss(gpt()(token_ids()), labels())


@pytest.mark.parametrize(("rows", "hidden", "reason"), [(64, 16, "too few logits"), (512, 600, "fewer tokens than")])
def test_it_stays_out_where_it_would_not_win(rows, hidden, reason):
    table = nn.Embedding(VOCABULARY, hidden).to(DEVICE)
    ids = token_ids().flatten()[:rows]
    with reported("loss", reason), torch.no_grad():
        F.cross_entropy(F.linear(table(ids), table.weight), ids)


def test_a_loss_in_pieces_needs_many_tokens_to_pay():
    table = nn.Embedding(VOCABULARY, 129).to(DEVICE)
    with reported("loss", "too few tokens to pay"):
        for _ in range(3):
            in_pieces(F.linear(table(token_ids()), table.weight), labels())


def test_a_small_copy_does_not_keep_the_weight_alive_but_a_piece_stays_deferred():
    model = gpt()
    with torch.no_grad():
        piece, copied = model(token_ids()).split(1, dim=1)[-1] * 2, model(token_ids())[:, -1:] * 2
    assert IS_STOCK or (piece.is_pending and type(copied) is torch.Tensor)
    same_as_stock(piece, copied)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = gpt()
    with reported("loss", FUSED if reentrant else "is checkpointed"):
        x = checkpoint(model.block, model.embedding(token_ids()), use_reentrant=reentrant)
        loss = checkpoint(lambda x: flat_loss(model.head(x), labels()), x, use_reentrant=reentrant)
        result = gradients(model, loss)
    same_as_stock(result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    model = gpt()
    with reported("loss", FUSED), torch.autocast(DEVICE, dtype):
        logits = model(token_ids())
        loss = flat_loss(logits, labels())
    same_as_stock(gradients(model, loss * 1024), logits.dtype, tolerance=2e-2)


@torch.no_grad()  # so that that pack defers nothing
def test_a_transformers_model_is_left_to_its_own_pack():
    model = beside_stock.model("llama", vocab_size=VOCABULARY)
    with reported("loss", "belongs to a model of transformers"), reported("attention"), reported("rms-norm-layers"):
        logits = model(token_ids()).logits
        flat_loss(logits, labels())
    assert type(logits) is torch.Tensor


class Seen(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (F.linear, F.scaled_dot_product_attention, F.embedding, F.rms_norm, F.cross_entropy):
            cls.names.append(function.__name__)
        return super().__torch_function__(function, types, args, kwargs)


def test_a_tensor_subclass_still_knows_the_functions_by_identity():
    Seen.names = []
    flat_loss(gpt()(token_ids().as_subclass(Seen)), labels())
    assert Seen.names == ["embedding", "linear", "scaled_dot_product_attention", "rms_norm", "linear", "cross_entropy"]


def test_a_script_that_replaces_cross_entropy_gets_plain_logits(monkeypatch):
    original = F.cross_entropy
    monkeypatch.setattr(F, "cross_entropy", lambda *args: original(*args, label_smoothing=0.5))
    logits = gpt()(token_ids())
    assert type(logits) is torch.Tensor
    same_as_stock(flat_loss(logits, labels()))


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


CONVERSIONS = {
    "compile": lambda model: torch.compile(model, backend="eager", fullgraph=True),
    "compile, with autograd": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model: torch.export.export(model, (token_ids(),)).module(),
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, token_ids()),
    "fx": torch.fx.symbolic_trace,
    "deepcopy": copy.deepcopy,
    "pickle": reloaded,
}


@pytest.mark.slow(name="compile, ")
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_converted_model(name):
    model = CONVERSIONS[name](gpt(tied=False))
    same_as_stock(gradients(model, flat_loss(model(token_ids()), labels())))


def test_torch_compile_can_still_cache_its_graphs():
    from torch._functorch._aot_autograd.autograd_cache import check_node_safe

    def backend(graph, _inputs):
        nodes.extend(graph.graph.nodes)
        return graph

    model, nodes = gpt(), []
    torch.compile(lambda ids: flat_loss(model(ids), ids), backend=backend, fullgraph=True)(token_ids())
    assert len(nodes) > 20
    for node in nodes:
        check_node_safe(node)


@pytest.mark.slow
def test_a_compiled_loss_of_an_eager_model():
    model = gpt()
    same_as_stock(gradients(model, torch.compile(flat_loss, backend="aot_eager")(model(token_ids()), labels())))


@pytest.mark.patched(ranks=2)
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_data_parallelism(wrapper):
    if not (IS_STOCK or dist.is_initialized()):
        dist.init_process_group("nccl", timeout=timedelta(seconds=120))
        torch.cuda.set_device(dist.get_rank())
    model = wrapped = gpt()
    if wrapper == "DDP" and not IS_STOCK:
        wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    elif not IS_STOCK:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model.block)
        fully_shard(model, reshard_after_forward=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for step in range(2):
        for rank in (0, 1) if IS_STOCK else [dist.get_rank()]:
            logits = wrapped(token_ids(2 * step + rank))
            (flat_loss(logits, labels()) / (1 + IS_STOCK)).backward()
            assert IS_STOCK or logits.is_pending
        optimizer.step()
        optimizer.zero_grad()
    same_as_stock([getattr(value, "full_tensor", value.detach)() for value in model.parameters()])
