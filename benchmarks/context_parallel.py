"""A training step in one process, and split over ranks: how far each process grows, and its CPU time.

    python benchmarks/context_parallel.py [--device DEVICE] [--cp N ...] [--tokens N] [CASE ...]

Forward and backward on one sequence, in float32, under the library's DDP. Every side runs under autopatch with its
defaults, and on a CPU with one thread for each process. A figure for several ranks is that of the worst rank.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from rows import duration, header, mebibytes, row
from steps import difference

LLAMA = {  # AMD-Llama-135m
    "vocab_size": 32000, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12,
    "num_attention_heads": 12, "num_key_value_heads": 12,
}  # fmt: skip
ONE_HEAD = {**LLAMA, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 256}
QWEN3_NEXT = {  # a quarter of Qwen3-Next-80B-A3B's widths, heads and vocabulary, with its head sizes
    "vocab_size": 37984, "hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 4,
    "num_key_value_heads": 1, "head_dim": 256, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_experts": 32, "num_experts_per_tok": 10,
    "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
}  # fmt: skip
GPT = {"vocab_size": 50304, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}  # GPT-3 125M


@dataclass(frozen=True)
class Case:
    source: str  # "megatron", a model type, or without ``config`` a name on the hub
    config: dict | None
    methods: dict = field(default_factory=lambda: {"default": None})  # the value of cp_ring for N ranks


CASES = {
    "Llama": Case("llama", LLAMA, {"Ulysses": lambda ranks: 1, "ring": lambda ranks: ranks}),
    "one-head": Case("llama", ONE_HEAD),
    "Qwen3-Next": Case("qwen3_next", QWEN3_NEXT),
    "Megatron-GPT": Case("megatron", GPT),
    "SmolLM2-135M": Case("HuggingFaceTB/SmolLM2-135M", None),
}


def measure(name, ranks, size, arguments, ring=None):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    options = ["-q", f"--device={arguments.device}", f"--cp={size}"]
    options += ["--enable=kernels*"] * (arguments.device == "cuda") + [f"--set=cp_ring={ring}"] * (ring is not None)
    job = json.dumps([CASES[name].source, CASES[name].config, arguments.layers, arguments.device, arguments.tokens])
    command = [sys.executable, *launcher, "-m", "autopatch", *options, Path(__file__).with_name("split_step.py"), job]
    variables = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(done.stderr)
    print(name, ranks, size, ring, done.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def compare(name, arguments):
    sides = {"one process": (1, 1, None)}
    for size in arguments.cp:
        for method, ring in CASES[name].methods.items():
            sides[f"`--cp {size}`" + (f", {method}" if ring else "")] = size, size, ring and ring(size)
    if arguments.control:
        sides[f"{arguments.cp[0]} unsplit ranks"] = arguments.cp[0], 1, None
    runs = {side: [] for side in sides}
    for _ in range(arguments.rounds):
        for side, (ranks, size, ring) in sides.items():
            runs[side].append(measure(name, ranks, size, arguments, ring))
    found = {side: {key: statistics.median(run[key] for run in runs[side]) for key in runs[side][0]} for side in sides}
    one = found["one process"]
    for side, figures in found.items():
        ratios = [f"{figures[key] / one[key]:.3f}x" for key in ("growth", "seconds")]
        sizes = mebibytes(figures["peak"]), mebibytes(figures["growth"]), duration(figures["seconds"])
        if figures is one:
            row(name, side, *sizes, "", "", "")
        else:
            row("", side, *sizes, *ratios, f"{difference(figures, one):.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--cp", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--rounds", type=int, default=3, help="in which the sides take turns")
    parser.add_argument("--control", action="store_true", help="adds unsplit ranks, to show how cores slow each other")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    header("Model", "Run", "Peak memory", "Growth", "Step", "Growth ratio", "Time ratio", "Error")
    for name in arguments.cases:
        compare(name, arguments)


if __name__ == "__main__":
    main()
