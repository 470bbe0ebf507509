"""A model that is built from MindSpeed's flags computes MindSpeed's formulas, and the user is told of each flag."""

import re
from dataclasses import replace

import numpy
import pytest
import torch
import torch.distributed as dist

from megatron_cases import flag_formula
from megatron_cases.flag_cases import CASES, COMMON, LENGTH
from patched import IS_CHILD

if IS_CHILD:  # Megatron is slow to import, and parts of it need the rules
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
    from megatron.core.datasets.utils import Split
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.tokenizers import MegatronTokenizer

    from autopatch import AutopatchError
    from megatron_cases import flag_program, models

pytestmark = [pytest.mark.patched(ranks=1, library="megatron"), pytest.mark.needs("megatron-core==0.16.*")]
two_ranks = pytest.mark.patched(ranks=2)
# Transformer Engine's layers hold the norm that precedes them.
FUSED_NORMS = {
    r"self_attention\.(linear_qkv|in_proj)": "input_layernorm", r"mlp\.linear_fc1": "pre_mlp_layernorm",
    r"linear_q_up_proj": "q_layernorm", r"linear_kv_up_proj": "kv_layernorm",
}  # fmt: skip


def plain_name(name):
    for layer, norm in FUSED_NORMS.items():
        name = re.sub(rf"{layer}\.layer_norm_", f"{norm}.", name)
    return name


def whole(name, parameter, tensor, size):
    """Joins the tensor-parallel ranks' parts of a weight, or of its gradient."""
    if size == 1 or not getattr(parameter, "tensor_model_parallel", False):
        return tensor
    dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(size)], tensor.contiguous())
    if "linear_fc1" in name:  # each rank has its gates first
        parts = [part.chunk(2)[half] for half in range(2) for part in parts]
    return torch.cat(parts, parameter.partition_dim)


def assert_close(found, expected, label):
    error = (found.cpu() - expected).abs().max() / expected.abs().max().clamp(min=1e-3)
    assert error < 1e-4, f"{label} is off by {error}"


def check(name, flags="", formula=None, tensor_ranks=1, context_ranks=1, common=COMMON):
    """Compares each token's loss and the gradients, which include those of the routers' losses."""
    command_line, formula = f"{common} {CASES[name][0]} {flags}", formula or CASES[name][1]
    models.start(tensor_model_parallel_size=tensor_ranks, context_parallel_size=context_ranks)
    model, generator = flag_program.build(command_line), torch.Generator().manual_seed(3)
    biases = {name: bias for name, bias in model.named_buffers() if name.endswith("expert_bias")}
    for vector in (each.data for each in (*model.parameters(), *biases.values()) if each.dim() == 1):
        vector += 0.2 * torch.randn(vector.shape, generator=generator).cuda()  # else all norms would be alike
    size = 1 if "--micro-batch-size 1" in command_line else 2
    batch = {"tokens": models.tokens(size, LENGTH), "labels": models.tokens(size, LENGTH, 1)}
    batch["positions"] = models.positions(batch["tokens"])
    if "--reset-position-ids" in command_line:
        batch["positions"] = batch["positions"] % torch.tensor([[5], [7]], device="cuda")
    own = models.own_tokens(dict(batch))
    losses = model(own["tokens"], own["positions"], None, labels=own["labels"])
    losses.mean().backward()

    parameters = dict(model.named_parameters())
    weights = {
        plain_name(name): whole(name, each, each.detach(), tensor_ranks).cpu().double().requires_grad_()
        for name, each in (parameters | biases).items()
    }
    expected, extra = formula(weights, *(part.cpu().T for part in batch.values()))
    (expected.mean() + extra).backward()
    assert_close(losses, models.own_tokens({"losses": expected.T.detach()})["losses"].cpu(), "the loss")
    for name, parameter in parameters.items():
        wanted = weights[plain_name(name)].grad
        assert wanted is not None, f"the formula has no {name}"
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if context_ranks > 1 or (tensor_ranks > 1 and getattr(parameter, "sequence_parallel", False)):
            dist.all_reduce(gradient)
        assert_close(whole(name, parameter, gradient, tensor_ranks) / context_ranks, wanted, f"the gradient of {name}")


@pytest.mark.parametrize("layers", ["local", "transformer_engine"])
@pytest.mark.parametrize("name", CASES)
def test_formula(name, layers):
    check(name, f"--transformer-impl {layers}")


@pytest.mark.parametrize(
    "name", ["gemma2", "longcat", "restarting-positions", "further-token", "deepseek-v2", "glm-5.2"]
)
def test_formula_under_recompute(name):
    check(
        name,
        "--transformer-impl local --recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    )


def test_experts_with_biases():
    check("gshard", "--transformer-impl local", common=COMMON.replace("--disable-bias-linear", ""))


def test_sparse_attention_in_blocks_of_queries(monkeypatch):
    monkeypatch.setattr("autopatch.patches.megatron.mindspeed.sparse._QUERIES_AT_ONCE", 5)
    check("deepseek-v3.2")


@pytest.mark.slow
@pytest.mark.parametrize(
    "level",
    [
        pytest.param(level, marks=pytest.mark.patched(options=[f"--set=recompute={level}"]))
        for level in ("mlp", "layer")
    ],
)
@pytest.mark.parametrize("name", ["gemma2", "longcat", "further-token", "deepseek-v2", "glm-5.2"])
def test_formula_under_the_setting_recompute(name, level):
    check(name, "--transformer-impl local")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "longcat", "restarting-positions", "gshard", "deepseek-v2", "glm-5.2"])
def test_formula_on_the_npu(npu, name):
    check(name, "--transformer-impl local")


@two_ranks
@pytest.mark.parametrize("name", ["capacity", "gshard", "grok", "longcat", "restarting-positions", "glm-5.2"])
def test_formula_with_tensor_parallelism(name):
    formula = replace(CASES[name][1], router=flag_formula.gshard_router(0.75, ranks=2)) if name == "gshard" else None
    check(name, "--transformer-impl local --tensor-model-parallel-size 2 --sequence-parallel", formula, tensor_ranks=2)


@two_ranks
@pytest.mark.parametrize("name", ["yarn", "restarting-positions", "longcat"])
def test_a_ring_gives_the_same_numbers(name):
    ring = "--context-parallel-size 2 --context-parallel-algo megatron_cp_algo --use-cp-send-recv-overlap"
    check(name, f"--transformer-impl transformer_engine {ring}", context_ranks=2)


@pytest.mark.slow
@pytest.mark.patched(ranks=2, options=["--cp=2"])
@pytest.mark.parametrize(
    "name", ["restarting-positions", "gshard", "longcat", "gemma2", "glm-5.2", "further-token", "qwen3-next"]
)
def test_formula_under_cp(name):
    check(name, "--transformer-impl local")


@pytest.mark.slow
@pytest.mark.patched(ranks=2, options=["--cp=2"])
@pytest.mark.parametrize(
    ("flags", "method", "sizes"),
    [
        ("", [None], None),
        ("--cp-comm-type p2p", ["p2p"], None),
        ("--context-parallel-size 2", ["p2p"], None),
        ("--context-parallel-algo megatron_cp_algo", ["p2p"], None),
        ("--context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 1", ["a2a+p2p"], [1, 2]),
    ],
)
def test_under_cp_only_a_flag_that_is_given_chooses_the_method(flags, method, sizes):
    args = flag_program.parse(f"{COMMON} {flags}")
    assert (args.cp_comm_type, args.hierarchical_context_parallel_sizes) == (method, sizes)


def test_norms_with_an_offset_start_as_in_mindspeed():
    models.start()
    model = flag_program.build(f"{COMMON} {CASES['qwen3-next'][0]}")
    starts = {name: each.unique().tolist() for name, each in model.named_parameters() if "norm" in name}
    assert len(starts) == 8 and starts == {name: [0 if "out_norm" in name else 1] for name in starts}


def test_o2_optimizer_rounds_the_moments():
    models.start()
    model = flag_program.build(f"{COMMON} --transformer-impl local --o2-optimizer")
    model = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, weight_decay=0, clip_grad=0), [model])
    weight = model.module.output_layer.weight
    expected, first, second = weight.detach().cpu().double(), 0, 0
    for step in (1, 2, 3):
        weight.main_grad.copy_(gradient := torch.randn(weight.shape))
        optimizer.step()
        first, second = 0.9 * first + 0.1 * gradient.double(), 0.999 * second + 0.001 * gradient.double().square()
        expected -= 0.1 * first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
        first, second = first.bfloat16().double(), second.bfloat16().double()
    # A moment that lies halfway between two numbers may round either way.
    assert (weight.detach().cpu() - expected).abs().quantile(0.99) < 1e-6


@pytest.mark.parametrize(("pad", "masked"), [(None, "end"), ("end", "end"), ("pad", "pad")])
def test_the_pad_token_has_no_loss(pad, masked, tmp_path):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    vocabulary = {"a": 0, "b": 1, "end": 2, "pad": 3}
    words = Tokenizer(WordLevel(vocabulary, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token=pad).save_pretrained(tmp_path)
    args = flag_program.parse(f"{COMMON} --tokenizer-type PretrainedFromHF --tokenizer-name-or-path {tmp_path}")
    tokenizer = MegatronTokenizer.from_pretrained(args.tokenizer_model, {"library": "huggingface"}, use_fast=True)
    config = GPTDatasetConfig(
        1, 8, tokenizer=tokenizer, reset_position_ids=False, reset_attention_mask=False, eod_mask_loss=False,
        allow_ambiguous_pad_tokens=args.allow_ambiguous_pad_tokens,
    )  # fmt: skip
    builder = IndexedDatasetBuilder(f"{tmp_path}/text.bin")
    builder.add_document(text := torch.tensor([1, 1, 2, 1, 3, 1, 2, 3, 1]), [9])
    builder.finalize(f"{tmp_path}/text.idx")
    data = IndexedDataset(f"{tmp_path}/text")
    sample = GPTDataset(data, f"{tmp_path}/text", numpy.zeros(1, numpy.int32), None, Split.train, config)[0]
    kept = text != vocabulary[masked]
    assert (
        sample["loss_mask"].tolist() == kept[1:].tolist() and sample["tokens"].tolist() == (text * kept)[:-1].tolist()
    )


def test_all_refusals_come_in_one_error():
    with pytest.raises(
        AutopatchError, match=r"(?s)megatron-flags\.parse.*--scale-depth 2: MiniCPM.*--lora-r 4: .*LoRA"
    ):
        flag_program.parse(f"{COMMON} --lora-r 4 --scale-depth 2 --use-ascend-mc2")


def test_ignored_flags_come_in_one_warning(capfd):
    flag_program.parse(f"{COMMON} --use-ascend-coc --reuse-fp32-param --context-parallel-algo megatron_cp_algo")
    before, warning = capfd.readouterr().err.split("are ignored")
    assert "translated 4" in before and "megatron_cp_algo -> --cp-comm-type p2p" in before
    assert "--use-ascend-coc: It changes only speed" in warning and "--reuse-fp32-param: It only saves" in warning


def test_an_unknown_flag_is_still_an_error(capfd):
    with pytest.raises(SystemExit):
        flag_program.parse(f"{COMMON} --use-fused-nothing")
    assert "unrecognized arguments: --use-fused-nothing" in capfd.readouterr().err


def test_a_flag_of_the_program_keeps_its_meaning():
    def provider(parser):
        parser.add_argument("--stage", type=int)
        return parser

    assert flag_program.parse(f"{COMMON} --stage 3", provider).stage == 3


def test_another_model_is_refused():
    models.start()
    flag_program.parse(f"{COMMON} --output-multiplier-scale 2")
    with pytest.raises(AutopatchError, match="logit_scale, which is not built for BertModel"):
        BertModel(models.make_config(), 0, None, 32, 32)
