"""Shrinks a launch script's flags by general rules. Only sizes, paths and step counts change."""

from __future__ import annotations

import math
import re

from launch_scripts.runner import Flags, Job

STEPS = 6
_SCALING_STEPS = 20  # float16's loss scale starts at 2^32, and Megatron skips each step until it has fallen far enough
MOST_RANKS = 4

AT_MOST = {
    "--hidden-size": 64, "--ffn-hidden-size": 128, "--num-attention-heads": 4, "--num-query-groups": 2,
    "--kv-channels": 16, "--seq-length": 32, "--encoder-seq-length": 32, "--decoder-seq-length": 24,
    "--max-position-embeddings": 32, "--vocab-size": 255, "--make-vocab-size-divisible-by": 128,
    "--encoder-num-layers": 2, "--decoder-num-layers": 2,
    "--q-lora-rank": 32, "--kv-lora-rank": 32, "--qk-head-dim": 16, "--qk-pos-emb-head-dim": 8, "--v-head-dim": 16,
    "--linear-key-head-dim": 16, "--linear-value-head-dim": 16,
    "--num-experts": 4, "--moe-router-topk": 2, "--moe-router-num-groups": 2, "--moe-router-group-topk": 1,
    "--moe-ffn-hidden-size": 32, "--moe-shared-expert-intermediate-size": 32,
    "--tensor-model-parallel-size": 2, "--pipeline-model-parallel-size": 2, "--context-parallel-size": 2,
    "--expert-model-parallel-size": 2, "--expert-tensor-parallel-size": 2,
    "--num-layers-per-virtual-pipeline-stage": 1, "--num-virtual-stages-per-pipeline-rank": 2,
    "--microbatch-group-size-per-virtual-pipeline-stage": 3,
    "--micro-batch-size": 2, "--num-workers": 0, "--log-interval": 1, "--eval-iters": 1,
    "--lr-warmup-iters": 1, "--lr-warmup-samples": 1,
}  # fmt: skip
PATHS = {
    "--data-path": "data/corpus", "--data-cache-path": "data/cache", "--merge-file": "data/hub/gpt2/merges.txt",
    "--tokenizer-model": "data/sentencepiece.model", "--save": "saved", "--load": "saved",
    "--tensorboard-dir": "tensorboard", "--wandb-save-dir": "wandb",
}  # fmt: skip
_TENSOR, _PIPELINE = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
_EXPERT_TENSOR, _LAYOUT = "--expert-tensor-parallel-size", "--pipeline-model-parallel-layout"
_NEEDS_STAGES = re.compile("virtual|pipeline-(num|split|model-parallel-layout)|p2p-comm|defer-embedding|layer-list")
# These would do nothing on one data-parallel rank.
_DATA_PARALLEL = (
    "--use-distributed-optimizer", "--overlap-grad-reduce", "--use-torch-fsdp2", "--use-megatron-fsdp",
    "--ddp-average-in-collective", "--check-weight-hash-across-dp-replicas-interval", "--use-tp-pp-dp-mapping",
)  # fmt: skip


def number(flags: Flags, flag: str, default: int = 1) -> int:
    return int(flags[flag][0]) if flag in flags else default


def shrink(job: Job) -> Job:
    """Shrinks a job that has upstream's flags and number of ranks."""
    flags = dict(job.flags)
    flags |= {flag: [str(min(number(flags, flag), most))] for flag, most in AT_MOST.items() if flag in flags}
    flags |= {flag: [path] for flag, path in PATHS.items() if flag in flags}
    if "--vocab-file" in flags:
        is_gpt = "--merge-file" in flags
        flags["--vocab-file"] = ["data/hub/gpt2/vocab.json" if is_gpt else "data/hub/bert-large-cased/vocab.txt"]
    if levels := flags.get("--hierarchical-context-parallel-sizes"):
        flags["--context-parallel-size"] = [str(math.prod(map(int, levels)))]
    flags, ranks = _fitted(flags, job)
    flags |= {"--num-workers": ["0"], "--log-interval": ["1"], **_layers(flags)}
    replicas, stages = ranks // _dense(flags), number(flags, _PIPELINE)
    micro_batches = max(2, stages, number(flags, "--microbatch-group-size-per-virtual-pipeline-stage"))
    batch = number(flags, "--micro-batch-size") * replicas * micro_batches
    flags["--global-batch-size"] = [str(batch)]
    if "--rampup-batch-size" in flags:
        flags["--rampup-batch-size"] = [str(batch), str(batch), str(2 * batch)]
        flags["--global-batch-size"] = [str(2 * batch)]
    steps = _steps(flags, job.program)
    steps += _SCALING_STEPS * ("--fp16" in flags and "--loss-scale" not in flags)
    return Job(job.program, with_steps(flags, steps), ranks, job.variables)


def with_steps(flags: Flags, steps: int) -> Flags:
    """Sets the length of the run and of its schedule, in the units that the flags use."""
    samples = steps * number(flags, "--global-batch-size")
    lengths = {
        "--train-iters": steps, "--lr-decay-iters": 2 * steps, "--exit-interval": steps,
        "--save-interval": steps, "--save-retain-interval": steps, "--eval-interval": 2 * steps,
        "--train-samples": samples, "--lr-decay-samples": 2 * samples,
    }  # fmt: skip
    return flags | {flag: [str(length)] for flag, length in lengths.items() if flag in flags}


def _steps(flags: Flags, program: str) -> int:
    """Enough for the loss to fall clear of its noise."""
    if float(flags.get("--lr", ["1"])[0]) < 1e-4:
        return 10 * STEPS
    # BERT predicts few tokens, mock data has no common ones, and Muon's steps shrink with the width of the layers.
    is_slow = program == "pretrain_bert.py" or "--mock-data" in flags or "muon" in flags.get("--optimizer", [""])[0]
    return 4 * STEPS if is_slow else STEPS


def _layers(flags: Flags) -> Flags:
    """The fewest layers that fill the pipeline, and the flags that describe them one by one."""
    if "--num-layers" not in flags:
        return {}
    changed, layers = {}, 4 if any("virtual" in flag for flag in flags) else 2
    if _LAYOUT in flags:  # two chunks on each rank; the last keeps its kinds of layer
        last = re.sub(r"t(t|\*\d+)*", "t", re.split(r"\|\)\*\d+|\|", flags[_LAYOUT][0])[-1])
        changed[_LAYOUT] = [f"Et|t|t|{last}"]
        layers = changed[_LAYOUT][0].count("t")
    elif uneven := [flag for flag in flags if re.search("(first|last)-pipeline-num-layers", flag)]:
        changed = {flag: [str(count)] for count, flag in enumerate(uneven, 1)}
        layers = 3
    elif counted := sum(flag.startswith("--account-for-") for flag in flags):  # each takes the place of a layer
        layers = 2 * layers - counted
    elif "--linear-attention-freq" in flags:
        layers = max(layers, 2 * math.ceil(number(flags, "--linear-attention-freq") / 2))
    if not flags.get("--moe-layer-freq", ["1"])[0].isdigit():  # a list, of dense layers and then expert layers
        changed["--moe-layer-freq"] = [f"[0]+[1]*{layers - 1}"]
    return changed | {"--num-layers": [str(layers)]}


def _fitted(flags: Flags, job: Job) -> tuple[Flags, int]:
    """Keeps as many kinds of parallelism at work as ``MOST_RANKS`` allows. Returns the flags and the ranks."""
    replicas = instances = number(flags, "--num-distributed-optimizer-instances")
    if job.ranks > _dense(job.flags) and (_dense(flags) == 1 or any(flag in flags for flag in _DATA_PARALLEL)):
        replicas *= 2

    def ranks() -> int:
        expert_tensor = number(flags, _EXPERT_TENSOR, number(flags, _TENSOR))
        experts = expert_tensor * number(flags, "--expert-model-parallel-size") * number(flags, _PIPELINE)
        return math.lcm(_dense(flags) * replicas, experts * instances)

    def given_up(*sizes: str) -> Flags:
        return flags | {size: ["1"] for size in sizes if size in flags}

    if ranks() > MOST_RANKS and not any(map(_NEEDS_STAGES.search, flags)):
        flags = given_up(_PIPELINE)
    if ranks() > MOST_RANKS and instances == 1:
        replicas = 1
    if ranks() > MOST_RANKS:
        flags = given_up(_TENSOR, _EXPERT_TENSOR)
    return flags, ranks()


def _dense(flags: Flags) -> int:
    """The ranks that hold one replica of a dense layer."""
    return math.prod(number(flags, size) for size in (_TENSOR, _PIPELINE, "--context-parallel-size"))


def layout(job: Job) -> str:
    """Names the parallel sizes above 1, as in "TP2 DP2 EP2"."""
    names = {"TP": _TENSOR, "PP": _PIPELINE, "CP": "--context-parallel-size"}
    sizes = {name: number(job.flags, flag) for name, flag in names.items()} | {"DP": job.ranks // _dense(job.flags)}
    sizes |= {"EP": number(job.flags, "--expert-model-parallel-size"), "ETP": number(job.flags, _EXPERT_TENSOR)}
    return " ".join(f"{name}{size}" for name, size in sizes.items() if size > 1) or "one rank"
