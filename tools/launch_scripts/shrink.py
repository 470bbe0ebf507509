"""Shrinks a launch script's flags by general rules. Only sizes, paths and step counts change."""

from __future__ import annotations

import math

from launch_scripts.runner import Flags, Job

STEPS = 6
_SCALING_STEPS = 20  # float16's loss scale starts at 2^32, and Megatron skips each step until it has fallen far enough
_MOST_RANKS = 8

_AT_MOST = {
    "--hidden-size": 64, "--ffn-hidden-size": 128, "--num-attention-heads": 4, "--num-query-groups": 2,
    "--kv-channels": 16, "--seq-length": 32, "--encoder-seq-length": 32, "--decoder-seq-length": 32,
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
_PATHS = {
    "--data-path": "data/corpus", "--data-cache-path": "data/cache", "--merge-file": "data/hub/gpt2/merges.txt",
    "--tokenizer-model": "data/sentencepiece.model", "--save": "saved", "--load": "saved",
    "--tensorboard-dir": "tensorboard", "--wandb-save-dir": "wandb",
}  # fmt: skip
# With one of these, the number of layers is part of a pattern, and stays.
_PER_LAYER = (
    "--pipeline-model-parallel-layout", "--moe-layer-freq", "--linear-attention-freq",
    "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers",
    "--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split",
)  # fmt: skip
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
    flags |= {flag: [str(min(number(flags, flag), most))] for flag, most in _AT_MOST.items() if flag in flags}
    flags |= {flag: [path] for flag, path in _PATHS.items() if flag in flags}
    if "--vocab-file" in flags:
        is_gpt = "--merge-file" in flags
        flags["--vocab-file"] = ["data/hub/gpt2/vocab.json" if is_gpt else "data/hub/bert-large-cased/vocab.txt"]
    if levels := flags.get("--hierarchical-context-parallel-sizes"):
        flags["--context-parallel-size"] = [str(math.prod(map(int, levels)))]
    flags |= {"--num-workers": ["0"], "--log-interval": ["1"], **_layers(flags, job.flags)}
    ranks, replicas = _ranks(flags, job)
    stages = number(flags, "--pipeline-model-parallel-size")
    micro_batches = max(2, stages, number(flags, "--microbatch-group-size-per-virtual-pipeline-stage"))
    batch = number(flags, "--micro-batch-size") * replicas * micro_batches
    flags["--global-batch-size"] = [str(batch)]
    if "--rampup-batch-size" in flags:
        flags["--rampup-batch-size"] = [str(batch), str(batch), str(2 * batch)]
        flags["--global-batch-size"] = [str(2 * batch)]
    steps = STEPS + _SCALING_STEPS * ("--fp16" in flags and "--loss-scale" not in flags)
    return Job(job.program, with_steps(flags, steps), ranks, job.variables)


def with_steps(flags: Flags, steps: int) -> Flags:
    """Sets the length of the run and of its schedule, in the units that the flags use."""
    samples = steps * number(flags, "--global-batch-size")
    lengths = {
        "--train-iters": steps, "--lr-decay-iters": 2 * steps, "--exit-interval": steps,
        "--train-samples": samples, "--lr-decay-samples": 2 * samples,
    }  # fmt: skip
    return flags | {flag: [str(length)] for flag, length in lengths.items() if flag in flags}


def _layers(flags: Flags, given: Flags) -> Flags:
    stages = "--pipeline-model-parallel-size"
    if "--num-layers" not in flags or "--pipeline-model-parallel-layout" in flags:
        return {}
    if any(flag in flags for flag in _PER_LAYER):  # they may not divide among fewer stages
        names = (stages, "--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank")
        return {flag: given[flag] for flag in names if flag in given}
    is_interleaved = any("virtual" in flag for flag in flags)
    return {"--num-layers": [str(min(number(flags, "--num-layers"), 4 if is_interleaved else 2))]}


def _ranks(flags: Flags, job: Job) -> tuple[int, int]:
    """The fewest ranks on which each kind of parallelism in the flags is at work, and their data-parallel size."""

    def product(flags: Flags, *kinds: str) -> int:
        return math.prod(number(flags, f"--{kind}-parallel-size") for kind in kinds)

    dense = product(flags, "tensor-model", "pipeline-model", "context")
    expert_tensor = "expert-tensor" if "--expert-tensor-parallel-size" in flags else "tensor-model"
    ranks = math.lcm(dense, product(flags, expert_tensor, "expert-model", "pipeline-model"))
    had_replicas = job.ranks > product(job.flags, "tensor-model", "pipeline-model", "context")
    needs_replicas = dense == 1 or any(flag in flags for flag in _DATA_PARALLEL)
    if had_replicas and needs_replicas:
        instances = number(flags, "--num-distributed-optimizer-instances")
        ranks = max(ranks, min(dense * 2 * instances, _MOST_RANKS))
    return ranks, ranks // dense
