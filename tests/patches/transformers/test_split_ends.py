"""Under --cp, the embeddings, the rotary tables and the last hidden state are split, and the numbers stay stock's."""

import inspect
import random
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import towers
from autopatch.kernels.deferred import Deferred
from autopatch.parallel import shelf
from autopatch.patches import cp_group
from stock import gradients, tiny_model, token_ids, unpatched
from sweeps.common import FUSED, outcomes

pytestmark = [
    pytest.mark.needs("transformers>=4.57"),
    pytest.mark.patched(ranks=2, options=["--cp=2"]),
    pytest.mark.xdist_group("split in two"),
]
TOKENS = 37  # no other size is a multiple of it
NO_DROPOUT = {"embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0}


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))


class Watching(TorchDispatchMode):
    """Records the shapes of the plain floating-point tensors that operators return, and counts the broadcasts."""

    def __init__(self):
        super().__init__()
        self.shapes, self.largest, self.broadcasts = set(), 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(issubclass(kind, Deferred) for kind in types):
            return NotImplemented  # so that what the subclass does is seen too
        output = operator(*args, **kwargs or {})
        self.broadcasts += operator.overloadpacket is torch.ops.c10d.broadcast_ and args[0][0].numel() > 1
        for tensor in tree_leaves(output):
            if type(tensor) is torch.Tensor and tensor.is_floating_point() and not (tensor.is_meta or tensor.is_sparse):
                self.shapes.add(tuple(tensor.shape))
                self.largest = max(self.largest, tensor.untyped_storage().nbytes() // tensor.element_size())
        return output


def step(model, call=None, tokens=TOKENS):
    ids = token_ids(tokens=tokens)
    return gradients(model, (call or model)(input_ids=ids, labels=ids).loss)


@pytest.mark.needs("torch>=2.9")  # before, the scores of 128 queries at a time are larger than the bound
@pytest.mark.parametrize("wrap", [lambda model: model, DistributedDataParallel], ids=["alone", "ddp"])
def test_a_plain_step_holds_nothing_whole(wrap):
    rows, tokens, width, head_width = 2, 1201, 96, 12
    model = wrap(tiny_model(hidden_size=width, num_attention_heads=8, intermediate_size=width))
    optimizer, ids = torch.optim.SGD(model.parameters(), 0.1), token_ids(rows, tokens)
    model(input_ids=ids[:, :9], labels=ids[:, :9]).loss.backward()  # the dry run
    with Watching() as watching:
        for _ in range(2):
            output = model(input_ids=ids, labels=ids)
            output.loss.backward()
            optimizer.step()
    assert watching.broadcasts == 0 or isinstance(model, DistributedDataParallel)  # which sends its buffers
    assert 0.4 * rows * tokens * width < watching.largest < 0.8 * rows * tokens * width
    assert not {(1, tokens, head_width), (rows, tokens, width)} & watching.shapes


def with_embedding(**options):
    model = tiny_model()
    vars(model.model.embed_tokens).update(options)
    return model


def frozen(is_reentrant):
    model = tiny_model()
    model.model.embed_tokens.requires_grad_(False)
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def with_noise():
    from transformers import trainer

    model = tiny_model()
    module = transformers.integrations if hasattr(trainer, "activate_neftune") else trainer
    model.model.embed_tokens.neftune_noise_alpha = 5.0
    model.model.embed_tokens.register_forward_hook(module.neftune_post_forward_hook)
    return model


def recomputed():
    model = tiny_model("gpt2", **NO_DROPOUT, use_cache=False)
    apply_activation_checkpointing(model, check_fn=lambda part: type(part).__name__ in ("Embedding", "GPT2Block"))
    return model


def encoder():
    config = tiny_model("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0).config
    return transformers.AutoModelForMaskedLM.from_config(config).train()


def with_lora():
    import peft

    config = peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny_model(), config)


SPLIT = {
    "tied, with a padding row": partial(tiny_model, tie_word_embeddings=True, pad_token_id=7),
    "learned positions": partial(tiny_model, "gpt2", **NO_DROPOUT),
    "projected": partial(tiny_model, "opt", dropout=0.0, ffn_dim=48, word_embed_proj_dim=16),
    "scaled": partial(tiny_model, "gemma2", "eager", head_dim=8),
    "dynamic rotary": partial(
        tiny_model, max_position_embeddings=30, rope_scaling={"rope_type": "dynamic", "factor": 2.0}
    ),
    "normed": encoder,
    "frozen": partial(frozen, False),
    "frozen, reentrant": partial(frozen, True),
    "neftune": with_noise,
    "recomputed": recomputed,
    "lora": with_lora,
}
WHOLE = {
    "sparse": partial(with_embedding, sparse=True),
    "max_norm": partial(with_embedding, max_norm=0.3),
    "by frequency": partial(with_embedding, scale_grad_by_freq=True),
}


def trained(name):
    model = {**SPLIT, **WHOLE}[name]()
    return [result.to_dense() for result in step(model)], list(model.parameters())


def with_images():
    model, inputs = towers.qwen2_vl()
    return gradients(model, model(**inputs).loss)


def hooked():
    model, seen = tiny_model(), []

    def hook(_module, _args, output):
        output.register_hook(seen.append)
        seen.append(output)

    model.model.embed_tokens.register_forward_hook(hook)
    return step(model), seen


class Keeping(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        self.embedded = self.model.embed_tokens(input_ids) * 2
        self.hidden = self.model(input_ids=input_ids).last_hidden_state.tanh()
        return transformers.modeling_outputs.CausalLMOutput(loss=self.lm_head(self.hidden).square().mean())


def subclassed():
    model = Keeping(tiny_model().config).train()
    return step(model), model.embedded, model.hidden


def gradient_of_logits():
    config, ids = tiny_model(num_labels=3, classifier_dropout=0.0).config, token_ids(tokens=TOKENS)
    output = transformers.AutoModelForTokenClassification.from_config(config).train()(input_ids=ids, labels=ids % 3)
    return torch.autograd.grad(output.loss, output.logits)


def logits_of_two_steps():
    model, outputs = tiny_model(), []
    for ids in token_ids(4, TOKENS).chunk(2):
        outputs.append(model(input_ids=ids, labels=ids))
        outputs[-1].loss.backward()
    return [output.logits for output in outputs]


@pytest.fixture(scope="module")
def expected(group):
    with unpatched():
        results = {
            name: trained(name) for name in (*SPLIT, *WHOLE) if name != "lora" or transformers.utils.is_peft_available()
        }
        return {
            **results,
            **{run: run() for run in (with_images, hooked, subclassed, gradient_of_logits, logits_of_two_steps)},
        }


@contextmanager
def embeddings_were(*, split):
    before = outcomes()
    yield
    assert {reason == FUSED for rule, reason in outcomes() - before if rule == "embedding"} == {split}


@pytest.mark.parametrize("name", [*SPLIT, *WHOLE])
def test_embeddings(expected, name):
    if name not in expected:
        pytest.skip("needs peft")
    with embeddings_were(split=name in SPLIT), Watching() as watching:
        found = trained(name)
    assert_close(found, expected[name], rtol=2e-4, atol=2e-5)
    assert (watching.broadcasts == 0) == (name in SPLIT)


@pytest.mark.parametrize("python_seed", [lambda: 0, dist.get_rank], ids=["one seed", "a seed for each rank"])
def test_image_features_are_merged(expected, python_seed):
    transformers.set_seed(0)
    random.seed(python_seed())
    with embeddings_were(split=True), Watching() as watching:
        assert_close(with_images(), expected[with_images], rtol=2e-4, atol=2e-5)
    # Where the ranks may have computed different features, they must be compared whole.
    reads_all = "inputs_embeds[special_image_mask]" in inspect.getsource(transformers.Qwen2VLModel)  # as 5.2 does
    assert (watching.broadcasts > 0) == (python_seed is dist.get_rank or reads_all)


@pytest.mark.parametrize("run", [hooked, subclassed])
def test_the_scripts_own_code_gets_plain_tensors(expected, run):
    with embeddings_were(split=False):
        found = run()
    assert {type(tensor) for tensor in tree_leaves(found)} == {torch.Tensor}
    assert_close(found, expected[run], rtol=2e-4, atol=2e-5)


def test_the_logits_of_a_narrow_head_are_those_that_the_loss_read(expected):
    assert_close(gradient_of_logits(), expected[gradient_of_logits])


def test_an_embedding_that_fsdp2_shards_by_itself(expected):
    model = SPLIT["learned positions"]()
    for part in (model.transformer.wpe, *model.transformer.h, model):
        fully_shard(part)
    with embeddings_were(split=True):
        loss, *found = step(model)
    assert_close([loss, *(x.full_tensor() for x in found)], expected["learned positions"][0], rtol=2e-4, atol=2e-5)


def test_embedding_dropout_is_recomputed_alike():
    results = []
    for is_reentrant in (None, False, True):
        model = tiny_model("bert", hidden_dropout_prob=0.5, use_cache=False)
        if is_reentrant is not None:
            drop = model.bert.embeddings.dropout
            drop.forward = partial(torch.utils.checkpoint.checkpoint, drop.forward, use_reentrant=is_reentrant)
        with embeddings_were(split=True):
            results.append(step(model))
    assert_close(results[1:], results[:1] * 2)


def test_an_embedding_can_still_be_scripted():
    embedding = torch.nn.Embedding(61, 4)
    assert_close(torch.jit.script(embedding)(token_ids()), embedding(token_ids()))


def test_every_rank_reads_the_logits_by_one_gather(expected):
    logits = logits_of_two_steps()
    with Watching() as watching:
        found = [part.plain() for part in logits]
    assert watching.broadcasts == 2 * 2
    assert_close(found, expected[logits_of_two_steps])


@pytest.mark.parametrize("reader", [0, 1])
def test_one_rank_reads_logits_that_the_other_has_dropped(expected, reader, monkeypatch):
    monkeypatch.setattr(shelf, "_MEETING_SECONDS", 0.1)
    monkeypatch.setattr(shelf, "_CHUNK_BYTES", 1000)
    dist.barrier()
    logits = logits_of_two_steps() if dist.get_rank() == reader else logits_of_two_steps()[:0]
    step(tiny_model())
    if logits:
        assert_close(logits, expected[logits_of_two_steps])
    dist.barrier()  # where the other rank waits meanwhile


def test_after_one_rank_has_read_before_backward_later_steps_gather(expected, monkeypatch):
    monkeypatch.setattr(shelf, "_MEETING_SECONDS", 0.1)
    model, broadcasts = tiny_model(), []
    for ids, logits in zip(token_ids(4, TOKENS).chunk(2), expected[logits_of_two_steps], strict=True):
        with Watching() as watching:
            output = model(input_ids=ids, labels=ids)
        if dist.get_rank() == 0:
            assert_close(output.logits, logits)
        output.loss.backward()
        broadcasts.append(watching.broadcasts)
    assert broadcasts == [0, 2]


def test_shards_are_freed_with_the_logits():
    model = tiny_model()
    for _ in range(4):
        step(model)
        time.sleep(0.01)
    assert len(shelf.of(cp_group.group())._items) == 1
