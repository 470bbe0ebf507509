"""What scripts do with a model's loss and logits. The oracle is stock transformers on the CPU."""

import copy
import gc
import io

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import beside_stock
from beside_stock import DEVICE, FUSED, KERNELS, batch, gradients, model, reported, same_as_stock
from patched import IS_STOCK
from sweeps import tiny

pytestmark = [
    pytest.mark.patched(options=KERNELS, stock=True),
    pytest.mark.usefixtures("target"),
    pytest.mark.slow(target="npu"),
]


def fused(model_type="llama", inputs=None, **fields):
    built = model(model_type, **fields)
    with reported("loss", FUSED):
        output = built(**inputs or batch("right"))
    assert IS_STOCK or output.logits.is_pending
    return built, output


def test_tied_weights_and_soft_capping_never_build_the_logits():
    built, output = fused("gemma2", tie_word_embeddings=True, final_logit_softcapping=2.0)
    assert built.lm_head.weight is built.model.embed_tokens.weight
    result = gradients(built, output.loss * 3)
    assert IS_STOCK or output.logits.is_pending
    same_as_stock(result, output.logits)


def test_logits_read_after_the_optimizer_are_those_of_the_forward_pass():
    built, output = fused()
    output.loss.backward()
    torch.optim.SGD(built.parameters(), lr=10).step()
    same_as_stock(output.logits)


def test_logits_leave_torch_in_every_way():
    def saved(logits):
        torch.save(logits, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    ways = [
        lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
        lambda logits: torch.from_numpy(numpy.asarray(logits.detach().cpu())),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: copy.deepcopy(logits.detach()),
        lambda logits: torch.from_dlpack(logits.detach().cpu()),
        lambda logits: repr(logits).startswith("tensor([[["),
        lambda logits: logits.data_ptr() == logits.untyped_storage().data_ptr() != 0,
        lambda logits: (logits.shape, logits.stride(), logits.dtype, logits.requires_grad, torch.is_tensor(logits)),
        lambda logits: logits.detach().unsqueeze_(0).sum(1),
        lambda logits: torch.cat([logits, logits[:1, :, :]]),
        saved,
    ]
    same_as_stock([way(fused()[1].logits) for way in ways])


def test_a_loss_of_the_scripts_own_beside_the_models():
    built, output = fused()
    same_as_stock(gradients(built, output.loss + output.logits.logsumexp(-1).square().mean()))


def test_a_loss_of_the_scripts_own_without_labels():
    built, inputs = model("llama"), batch()
    labels = inputs.pop("labels")
    with reported("loss", "it was given no labels"):
        logits = built(**inputs).logits
    same_as_stock(gradients(built, F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)))


def test_label_smoothing_on_the_logits_is_fused_too():
    built, output = fused()
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    result = gradients(built, criterion(output.logits[:, :-1].flatten(0, 1), batch()["labels"][:, 1:].flatten()))
    assert IS_STOCK or output.logits.is_pending
    same_as_stock(result)


def test_class_weights_and_soft_targets():
    labels, weights = batch()["labels"].flatten(), beside_stock.noise(tiny.VOCABULARY).abs()
    results = []
    for options in ({"target": labels, "weight": weights}, {"target": weights.softmax(0).expand(len(labels), -1)}):
        built, output = fused()
        results.append(gradients(built, F.cross_entropy(output.logits.flatten(0, 1), **options)))
    same_as_stock(results)


def test_a_loss_function_set_on_the_model():
    built = model("llama")
    built.loss_function = lambda logits, **_: logits.square().mean()
    with reported("loss", "it does more to its logits than scale or cap them"):
        same_as_stock(gradients(built, built(**batch()).loss))


def test_trainers_label_smoother():
    from transformers.trainer_pt_utils import LabelSmoother

    built, output = fused()
    same_as_stock(gradients(built, LabelSmoother()(output, batch()["labels"], shift_labels=True)))


def test_the_gradient_of_the_logits():
    built, output = fused("gemma2", final_logit_softcapping=2.0)
    (asked,) = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
    output.logits.retain_grad()
    same_as_stock(asked, gradients(built, output.loss), output.logits.grad)


def test_a_hook_that_changes_the_gradient_of_the_logits():
    results = []
    for hook in (lambda gradient: gradient * 2, lambda gradient: gradient.clamp(min=0), lambda gradient: None):
        built, output = fused("granite", logits_scaling=4.0)
        output.logits.register_hook(hook)
        results.append(gradients(built, output.loss))
    same_as_stock(results)


def test_writing_to_the_logits_before_backward():
    built, output = fused()
    earlier = output.logits.clone()
    output.logits[..., :5].mul_(0)
    same_as_stock(earlier, output.logits, gradients(built, output.loss + output.logits.square().mean()))


def test_hooks_on_the_output_layer():
    built, seen = model("llama"), []
    built.lm_head.register_forward_hook(lambda _layer, _inputs, logits: seen.append(logits) or logits / 3)
    with reported("loss", FUSED):
        same_as_stock(gradients(built, built(**batch()).loss), seen)


def test_backward_twice():
    built, output = fused()
    output.loss.backward(retain_graph=True)
    same_as_stock(gradients(built, output.loss * 2))


def test_a_frozen_output_layer_and_a_frozen_body():
    results = []
    for part in ("lm_head", "model"):
        built = model("llama")
        getattr(built, part).requires_grad_(False)
        results.append(gradients(built, built(**batch()).loss))
    same_as_stock(results)


def test_no_label_counts():
    inputs = batch()
    built, output = fused(inputs={**inputs, "labels": torch.full_like(inputs["labels"], -100)})
    same_as_stock(gradients(built, output.loss))


def test_a_count_of_labels_from_outside():
    built, output = fused(inputs={**batch("left"), "num_items_in_batch": torch.tensor(300)})
    same_as_stock(gradients(built, output.loss))


def test_a_label_outside_the_vocabulary_is_an_error():
    if DEVICE == "cuda":
        pytest.skip("it would end the CUDA context")
    built, inputs = model("llama"), batch()
    for label in (tiny.VOCABULARY, -1):
        inputs["labels"][0, 3] = label
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            built(**inputs)
    assert "forward" not in vars(built.lm_head)


def test_evaluation():
    results = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            _, output = fused()
        results.append((output.loss, output.logits.argmax(-1), output.logits[:, -1].clone()))
    same_as_stock(results)


def test_a_checkpoint_around_the_whole_model():
    built = model("llama")
    same_as_stock(gradients(built, checkpoint(lambda: built(**batch()).loss, use_reentrant=False)))


def test_backward_frees_the_copy_of_the_weight():
    gc.disable()  # nothing may wait for a collection
    try:
        built, output = fused(vocab_size=171)
        loss = output.loss
        del output
        loss.backward()
        built.zero_grad()
        assert not [part for part in gc.get_objects() if type(part) is torch.Tensor and part.shape == (171, 64)]
    finally:
        gc.enable()


def test_half_precision():
    results = []
    for dtype in (torch.bfloat16, torch.float16):
        built = model("llama")
        with torch.autocast(DEVICE, dtype), reported("loss", FUSED):
            output = built(**batch("right"))
        results += [gradients(built, output.loss * 1024), output.logits]
        built, output = fused(dtype=dtype)
        results += [gradients(built, output.loss * 64), output.logits]
    same_as_stock(results, tolerance=0.03)


def test_compiled_code_takes_the_logits():
    built, output = fused()
    penalty = torch.compile(lambda logits: logits.logsumexp(-1).square().mean(), backend="aot_eager", fullgraph=True)
    same_as_stock(gradients(built, output.loss + penalty(output.logits)))
