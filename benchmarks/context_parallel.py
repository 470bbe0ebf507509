"""A training step on one process, and split over two: time, and the activation memory of each rank.

    python benchmarks/context_parallel.py [--device DEVICE] [--cp N] [--tokens N] [CASE ...]

Forward and backward on one sequence, in float32, under DDP. Both sides run under autopatch, with its kernels, and on
a CPU with one thread for each process. Activation memory is the peak during a step, less what was held before it:
the weights and their gradients.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rows import duration, header, mebibytes, row

LLAMA = {
    "vocab_size": 4096, "hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2,
}  # fmt: skip
CASES = {  # the model, its fields, and how many tokens are left padding
    "llama": ("llama", LLAMA, 0),
    "padded": ("llama", LLAMA, 100),
    "shallow": ("llama", {**LLAMA, "num_hidden_layers": 2}, 0),
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M", None, 0),
}
ROUNDS = 3


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def step(case, device, tokens, repeats):
    import torch
    import torch.distributed as dist
    from transformers import AutoConfig, AutoModelForCausalLM

    name, fields, padding = CASES[case]
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    if fields is None:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **fields))
    ids = torch.randint(3, model.config.vocab_size, (1, tokens)).cuda()
    model = torch.nn.parallel.DistributedDataParallel(model.cuda().train())

    def run(length):
        batch = {"input_ids": ids[:, :length], "labels": ids[:, :length]}
        if padding:
            batch["attention_mask"] = (torch.arange(length) >= padding)[None].long().cuda()
        model.zero_grad(set_to_none=False)
        dist.barrier()
        start = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        torch.cuda.synchronize()
        return loss.item(), time.perf_counter() - start

    for _ in range(2):  # DDP builds its buckets again in the second step
        run(640)
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    else:
        torch.cuda.reset_peak_memory_stats()
    before = resident("VmRSS") if device == "cpu" else torch.cuda.memory_allocated()
    losses, seconds = zip(*(run(tokens) for _ in range(repeats)), strict=True)
    peak = resident("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated()
    peaks = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, peak - before)
    norm = torch.stack([value.grad.norm() for value in model.parameters()]).norm().item()
    if dist.get_rank() == 0:
        print(json.dumps({"seconds": seconds, "memory": max(peaks), "loss": losses[0], "norm": norm}))
    dist.destroy_process_group()


def measure(case, ranks, size, device, tokens, repeats, **variables):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    options = [
        "-q",
        f"--device={device}",
        f"--cp={size}",
        *["--enable=kernels-transformers.attention,kernels-transformers.masks,kernels-transformers.loss"]
        * (device == "cuda"),
    ]
    job = json.dumps([case, device, tokens, repeats])
    command = [sys.executable, *launcher, "-m", "autopatch", *options, __file__, "--step", job]
    variables = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def compare_memory(case, size, device, tokens):
    # A run of its own, in which malloc returns each tensor at once: so the peak is of what was in use, but it is slow.
    whole, split = (measure(case, n, n, device, tokens, 1, MALLOC_MMAP_THRESHOLD_="65536") for n in (1, size))
    error = max(abs(split[name] / whole[name] - 1) for name in ("loss", "norm"))
    sizes = mebibytes(whole["memory"]), mebibytes(split["memory"])
    return *sizes, f"{split['memory'] / whole['memory']:.3f}x", f"{error:.1e}"


def compare_speed(case, size, device, tokens, rounds):
    """The third side is as many ranks with a whole sequence each. It shows how far the cores slow each other."""
    sides = [], [], []
    for _ in range(rounds):
        for layout, seconds in zip(((1, 1), (size, size), (size, 1)), sides, strict=True):
            seconds += measure(case, *layout, device, tokens, 1 if CASES[case][1] is None else 3)["seconds"]
    alone, split, busy = map(statistics.median, sides)
    return duration(alone), duration(split), f"{alone / split:.2f}x", duration(busy)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--cp", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of timing, in which the two sides take turns")
    parser.add_argument("--only", choices=["memory", "speed"])
    parser.add_argument("--step", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        return step(*arguments.step)
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    size, job = arguments.cp, (arguments.cp, arguments.device, arguments.tokens)
    if arguments.only != "speed":
        header("Model", "Tokens", "Activation memory, one process", f"Each rank of `--cp {size}`", "Ratio", "Error")
        for case in arguments.cases:
            row(case, f"{arguments.tokens:,}", *compare_memory(case, *job))
        print()
    if arguments.only != "memory":
        header("Model", "Tokens", "Step, one process", f"`--cp {size}`", "Speed-up", f"{size} unsplit ranks")
        for case in arguments.cases:
            row(case, f"{arguments.tokens:,}", *compare_speed(case, *job, arguments.rounds))


if __name__ == "__main__":
    main()
