"""What scripts do with a model's loss and logits."""

import copy
import gc
import io
from unittest import SkipTest

import beside_stock
import numpy
import pytest
import tiny
import torch
import torch.nn.functional as F
from beside_stock import FUSED, batch, gradients, is_patched, model, reported, within
from torch.utils.checkpoint import checkpoint


def fused(model_type="llama", inputs=None, **fields):
    built = model(model_type, **fields)
    with reported("loss", FUSED):
        output = built(**inputs or batch("right"))
    assert not is_patched() or output.logits.is_pending
    return built, output


def check_tied_weights_and_soft_capping_never_build_the_logits():
    built, output = fused("gemma2", tie_word_embeddings=True, final_logit_softcapping=2.0)
    assert built.lm_head.weight is built.model.embed_tokens.weight
    result = gradients(built, output.loss * 3)
    assert not is_patched() or output.logits.is_pending
    return result, output.logits


def check_logits_read_after_the_optimizer_are_those_of_the_forward_pass():
    built, output = fused()
    output.loss.backward()
    torch.optim.SGD(built.parameters(), lr=10).step()
    return output.logits


def check_logits_leave_torch_in_every_way():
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
    return [way(fused()[1].logits) for way in ways]


def check_a_loss_of_the_scripts_own_beside_the_models():
    built, output = fused()
    return gradients(built, output.loss + output.logits.logsumexp(-1).square().mean())


def check_a_loss_of_the_scripts_own_without_labels():
    built, inputs = model("llama"), batch()
    labels = inputs.pop("labels")
    with reported("loss", "it was given no labels"):
        logits = built(**inputs).logits
    return gradients(built, F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1))


def check_label_smoothing_on_the_logits_is_fused_too():
    built, output = fused()
    criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    result = gradients(built, criterion(output.logits[:, :-1].flatten(0, 1), batch()["labels"][:, 1:].flatten()))
    assert not is_patched() or output.logits.is_pending
    return result


def check_class_weights_and_soft_targets():
    labels, weights = batch()["labels"].flatten(), beside_stock.noise(tiny.VOCABULARY).abs()
    results = []
    for options in ({"target": labels, "weight": weights}, {"target": weights.softmax(0).expand(len(labels), -1)}):
        built, output = fused()
        results.append(gradients(built, F.cross_entropy(output.logits.flatten(0, 1), **options)))
    return results


def check_a_loss_function_set_on_the_model():
    built = model("llama")
    built.loss_function = lambda logits, **_: logits.square().mean()
    with reported("loss", "it does more to its logits than scale or cap them"):
        return gradients(built, built(**batch()).loss)


def check_trainers_label_smoother():
    from transformers.trainer_pt_utils import LabelSmoother

    built, output = fused()
    return gradients(built, LabelSmoother()(output, batch()["labels"], shift_labels=True))


def check_the_gradient_of_the_logits():
    built, output = fused("gemma2", final_logit_softcapping=2.0)
    (asked,) = torch.autograd.grad(output.loss, output.logits, retain_graph=True)
    output.logits.retain_grad()
    return asked, gradients(built, output.loss), output.logits.grad


def check_a_hook_that_changes_the_gradient_of_the_logits():
    results = []
    for hook in (lambda gradient: gradient * 2, lambda gradient: gradient.clamp(min=0), lambda gradient: None):
        built, output = fused("granite", logits_scaling=4.0)
        output.logits.register_hook(hook)
        results.append(gradients(built, output.loss))
    return results


def check_writing_to_the_logits_before_backward():
    built, output = fused()
    earlier = output.logits.clone()
    output.logits[..., :5].mul_(0)
    return earlier, output.logits, gradients(built, output.loss + output.logits.square().mean())


def check_hooks_on_the_output_layer():
    built, seen = model("llama"), []
    built.lm_head.register_forward_hook(lambda _layer, _inputs, logits: seen.append(logits) or logits / 3)
    with reported("loss", FUSED):
        return gradients(built, built(**batch()).loss), seen


def check_backward_twice():
    built, output = fused()
    output.loss.backward(retain_graph=True)
    return gradients(built, output.loss * 2)


def check_a_frozen_output_layer_and_a_frozen_body():
    results = []
    for part in ("lm_head", "model"):
        built = model("llama")
        getattr(built, part).requires_grad_(False)
        results.append(gradients(built, built(**batch()).loss))
    return results


def check_no_label_counts():
    inputs = batch()
    built, output = fused(inputs={**inputs, "labels": torch.full_like(inputs["labels"], -100)})
    return gradients(built, output.loss)


def check_a_count_of_labels_from_outside():
    built, output = fused(inputs={**batch("left"), "num_items_in_batch": torch.tensor(300)})
    return gradients(built, output.loss)


def check_a_label_outside_the_vocabulary_is_an_error():
    if beside_stock.DEVICE == "cuda":
        raise SkipTest("it would end the CUDA context")
    built, inputs = model("llama"), batch()
    for label in (tiny.VOCABULARY, -1):
        inputs["labels"][0, 3] = label
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            built(**inputs)
    assert "forward" not in vars(built.lm_head)


def check_evaluation():
    results = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            _, output = fused()
        results.append((output.loss, output.logits.argmax(-1), output.logits[:, -1].clone()))
    return results


def check_a_checkpoint_around_the_whole_model():
    built = model("llama")
    return gradients(built, checkpoint(lambda: built(**batch()).loss, use_reentrant=False))


def check_backward_frees_the_copy_of_the_weight():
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


@within(0.03)
def check_half_precision():
    results = []
    for dtype in (torch.bfloat16, torch.float16):
        built = model("llama")
        with torch.autocast(beside_stock.device(), dtype), reported("loss", FUSED):
            output = built(**batch("right"))
        results += [gradients(built, output.loss * 1024), output.logits]
        built, output = fused(dtype=dtype)
        results += [gradients(built, output.loss * 64), output.logits]
    return results


def check_compiled_code_takes_the_logits():
    built, output = fused()
    penalty = torch.compile(lambda logits: logits.logsumexp(-1).square().mean(), backend="aot_eager", fullgraph=True)
    return gradients(built, output.loss + penalty(output.logits))


if __name__ == "__main__":
    beside_stock.run(globals())
