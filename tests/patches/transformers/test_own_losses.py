"""A script's own loss on a model that gets no labels, and ZeRO-3. The oracle is stock transformers on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autopatch
import beside_stock
import plain_models
from beside_stock import DEVICE, FUSED, KERNELS, gradients, reported, same_as_stock
from patched import IS_STOCK
from plain_models import VOCABULARY, flat_loss, token_ids

pytestmark = [
    pytest.mark.patched(options=KERNELS, stock=True),
    pytest.mark.usefixtures("target"),
    pytest.mark.slow(target="npu"),
]
NO_LABELS, WAS_READ = "it was given no labels", "the script needs its logits for more than cross-entropy"


def model(**fields):
    return beside_stock.model("llama", vocab_size=VOCABULARY, num_hidden_layers=1, **fields).train()


def labels():
    return token_ids(2).masked_fill(token_ids(3) % 5 == 0, -100)


def smoothed(output, *args, ignore_index=-100, **kwargs):
    from transformers.trainer_pt_utils import LabelSmoother

    return LabelSmoother(0.2, ignore_index)(output, *args, **kwargs)


LOSSES = {
    "shifted": lambda out, y: flat_loss(out.logits[..., :-1, :].contiguous().float(), y[..., 1:]),
    "sliced": lambda out, y: nn.CrossEntropyLoss(label_smoothing=0.1)(
        out[0][1:, 50:].flatten(0, 1), y[1:, 50:].flatten()
    ),
    "per token": lambda out, y: (F.cross_entropy(out.logits.transpose(1, 2), y, reduction="none") * (y % 3)).mean(),
    "smoother": lambda out, y: smoothed(out, y, shift_labels=True),
    "smoother, ignoring 0": lambda out, y: smoothed(out.to_tuple(), y.masked_fill(y % 3 == 0, 0), ignore_index=0),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_scripts_loss_never_builds_the_logits(name):
    built = model(tie_word_embeddings=len(name) % 2 == 0)
    with reported("loss", FUSED):
        output = built(token_ids())
        result = gradients(built, LOSSES[name](output, labels()))
    assert IS_STOCK or output.logits.is_pending
    built.lm_head.weight.data.zero_()
    same_as_stock(result, output.logits)


def test_a_script_that_needs_its_logits_soon_gets_plain_ones():
    built, deferred = model(), []
    with reported("loss", WAS_READ):
        for step in range(8):
            logits = built(token_ids()).logits
            deferred += [step] * (type(logits) is not torch.Tensor)
            result = logits.log_softmax(-1)[..., 0].mean()
            if step == 0:
                first = gradients(built, result)
    assert IS_STOCK or deferred == [0, 1, 3]
    same_as_stock(first)


def test_evaluation_is_fused_only_after_training_was():
    built, losses = model(), []
    for mode, outcome in ((torch.no_grad, NO_LABELS), (torch.enable_grad, FUSED), (torch.inference_mode, FUSED)):
        with mode(), reported("loss", outcome):
            losses.append(flat_loss(built(token_ids()).logits, labels()))
    same_as_stock(losses)


def test_a_model_that_is_not_training_may_be_edited_while_its_logits_are_kept():
    built = model().eval()
    before = built(token_ids()).logits
    built.lm_head.weight.data.mul_(2)
    same_as_stock(before, built(token_ids()).logits)


def test_a_checkpoint_around_the_model_gets_plain_logits():
    built = model()
    with reported("loss", NO_LABELS):
        loss = checkpoint(lambda: flat_loss(built(token_ids()).logits, labels()), use_reentrant=False)
        same_as_stock(gradients(built, loss))


def in_backward(built, run):
    """An optimizer for each parameter, which steps as soon as that has its gradient."""
    for parameter in built.parameters():
        optimizer = torch.optim.SGD([parameter], lr=1)
        parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: (own.step(), own.zero_grad())[0])
    run().backward()


def with_closure(built, run):
    torch.optim.SGD(built.parameters(), lr=1).step(lambda: run().backward())


def compiled_step(built, run):
    loss = run()
    for parameter, gradient in zip(
        built.parameters(), torch.autograd.grad(loss, list(built.parameters())), strict=True
    ):
        parameter.grad = gradient
    torch.compile(torch.optim.SGD(built.parameters(), lr=1).step, backend="eager")()


def two_calls_by_hand(built, run):
    (run() - run() / 2).backward()
    for parameter in built.parameters():
        parameter.data -= parameter.grad


def with_lora(built, run):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    get_peft_model(built.cpu(), LoraConfig(r=2, target_modules=["v_proj"])).to(DEVICE)
    with_closure(built, run)


@pytest.mark.parametrize(
    "train",
    [
        in_backward,
        with_closure,
        two_calls_by_hand,
        pytest.param(compiled_step, marks=pytest.mark.slow),
        pytest.param(with_lora, marks=[pytest.mark.slow, pytest.mark.needs("peft")]),
    ],
)
def test_logits_that_are_kept_through_any_update(train):
    built, kept = model(tie_word_embeddings=train is in_backward), []

    def run():
        kept.append(built(token_ids(len(kept))).logits)
        return flat_loss(kept[-1], labels())

    with reported("loss", FUSED):
        train(built, run)
    same_as_stock(kept, built(token_ids()).logits)


@pytest.mark.parametrize("own_loss", [False, True], ids=["label smoothing", "compute_loss_func"])
def test_trainer(own_loss, tmp_path, monkeypatch):
    from transformers import Trainer, TrainingArguments

    if not IS_STOCK:
        monkeypatch.setattr("autopatch.kernels.loss.Origin.build", lambda *_: pytest.fail("computed in full"))
    built, rows = (
        model(),
        [{"input_ids": x, "labels": y} for x, y in zip(token_ids().cpu(), labels().cpu(), strict=True)],
    )
    arguments = TrainingArguments(
        tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=2, max_steps=2, optim="sgd",
        learning_rate=1, label_smoothing_factor=0.1 * (not own_loss), save_strategy="no", report_to=[],
        use_cpu=DEVICE == "cpu", disable_tqdm=True,
    )  # fmt: skip
    function = (lambda out, y, num_items_in_batch: flat_loss(out.logits, y)) if own_loss else None
    before = built.lm_head.weight.detach().clone()
    with reported("loss", FUSED):
        result = Trainer(built, arguments, train_dataset=rows * 2, compute_loss_func=function).train()
    same_as_stock(torch.tensor(result.training_loss), built.lm_head.weight - before, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.patched(options=[*KERNELS, "--check"])
@pytest.mark.parametrize("factor", [1, 1.01, torch.nan])
def test_check_covers_the_label_smoother(factor, monkeypatch):
    if not IS_STOCK:
        from autopatch.checks.check_log import CheckLog
        from autopatch.patches.transformers.kernels import smoothing
        from autopatch.runtime import current

        right = smoothing._smoothed
        monkeypatch.setattr(current.run, "checks", CheckLog())
        monkeypatch.setattr(smoothing, "_smoothed", lambda *args, **kwargs: right(*args, **kwargs) * factor)
    built = model()
    same_as_stock(gradients(built, LOSSES["smoother"](built(token_ids()), labels())))
    if not IS_STOCK:
        failed = {entry["rule"]: bool(entry["mismatch"]) for entry in autopatch.status()["checks"]}
        assert failed[smoothing.RULE] == (factor != 1)


def sharded(built, wrapper, monkeypatch):
    """Returns the wrapped model, and a function that trains it on a loss."""
    if wrapper == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        fully_shard(built.lm_head)  # which frees its weight before the loss
        fully_shard(built)
    elif wrapper == "ZeRO-3":
        import deepspeed

        # Only inference uses this operator, which takes a minute to compile.
        monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        zero |= {"reduce_bucket_size": 10**6, "stage3_prefetch_bucket_size": 0}
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, "gradient_clipping": 0}
        optimizer = torch.optim.SGD(built.parameters(), lr=1)
        engine, *_ = deepspeed.initialize(
            model=built, optimizer=optimizer, config={**config, "zero_allow_untested_optimizer": True}
        )
        assert F.linear.__name__ == "zero3_linear_wrap"
        return engine, lambda loss: (engine.backward(loss), engine.step())
    optimizer = torch.optim.SGD(built.parameters(), lr=1)
    return built, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


@pytest.mark.needs("deepspeed")
@pytest.mark.patched(ranks=2)
@pytest.mark.slow(kind="p")
@pytest.mark.parametrize(
    ("wrapper", "kind"), [("FSDP2", "labels"), ("ZeRO-3", "labels"), ("ZeRO-3", "per token"), ("ZeRO-3", "plain")]
)
def test_sharded_weights(wrapper, kind, monkeypatch):
    if not torch.distributed.is_initialized():
        beside_stock.join_the_ranks()
    built = plain_models.gpt() if kind == "plain" else model(tie_word_embeddings=kind == "per token")
    wrapped, train = sharded(built, None if IS_STOCK else wrapper, monkeypatch)

    def forward(ids):
        output = wrapped(ids, labels=labels()) if kind == "labels" else wrapped(ids)
        if kind == "plain":
            return output, flat_loss(output, labels())
        return output.logits, output.loss if kind == "labels" else LOSSES[kind](output, labels())

    kept = []
    for step in range(3):
        ranks = (0, 1) if IS_STOCK else [torch.distributed.get_rank()]
        results = [forward(token_ids(2 * step + rank)) for rank in ranks]
        train(sum(loss for _, loss in results) / len(results))
        assert IS_STOCK or results[0][0].is_pending
        kept.append([logits for logits, _ in results])
    mean = torch.stack([sum(each) for each in kept]).detach()  # each step's logits show its weights
    if not IS_STOCK:
        torch.distributed.all_reduce(mean)
    same_as_stock(mean)
