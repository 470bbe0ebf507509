"""What autopatch costs, as ratios to plain Python measured side by side.

    python tests/benchmarks/overhead.py [idle] [imports] [nested] [step] [--instructions]

The two sides take turns, and each figure is the median of the ratios of such pairs, with a 95% interval.
With --instructions, valgrind counts one run of each side of idle and imports instead: slow, but without noise.
"""

import argparse
import compileall
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PLAIN = {name: value for name, value in os.environ.items() if "AUTOPATCH" not in name and name != "PYTHONPATH"}
PLAIN.update(OMP_NUM_THREADS="1", PYTHONHASHSEED="0")
PATCHED = {**PLAIN, "PYTHONPATH": str(ROOT / "sitecustomize_example")}
CODE = {"idle": "pass", "imports": "import torch, transformers, megatron.core"}

# A model this small is the hard case: its step is mostly Python, which is where the patches are.
STEP = """
import sys, time, torch, transformers
device = sys.argv[1]
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
model = transformers.LlamaForCausalLM(config).to(device)
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randint(256, (2, 64))
for _ in sys.stdin:
    start = time.perf_counter()
    tokens = batch.to(device, non_blocking=True)
    model(tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(time.perf_counter() - start, flush=True)
"""


def seconds(arguments, environment):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def instructions(arguments, environment):
    with tempfile.TemporaryDirectory() as folder:
        valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={folder}/out"]
        command = [*valgrind, sys.executable, *arguments]
        log = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    return int(re.findall(r"I\s+refs:\s+([\d,]+)", log.stderr)[-1].replace(",", ""))


def pairs(count, plain, patched):
    for number in range(count):
        order = [plain, patched][:: 1 if number % 2 else -1]
        times = {side: side() for side in order}
        yield times[plain], times[patched]


def process_pairs(count, code, runner=()):
    return list(
        pairs(
            count,
            lambda: seconds(["-c", code], PLAIN),
            lambda: seconds([*runner, "-c", code], PLAIN if runner else PATCHED),
        )
    )


def nested_pairs():
    """The imports again, from 30 depths of the call stack.

    CPython maps and unmaps a block of its frame stack whenever a call crosses the block's edge. Which loops
    sit on an edge changes with every extra frame, such as the hook's, and that costs or saves page faults.
    One rule is off: it spares Megatron the import of torch's compiler, which would hide what the hook costs.
    """
    sides = (PLAIN, {**PATCHED, "AUTOPATCH_DISABLE": "device-megatron.no-compile"})
    samples = []
    for number, depth in enumerate(range(0, 150, 5)):
        code = f"def f(n):\n    if n: return f(n - 1)\n    {CODE['imports']}\nf({depth})"
        times = {side: seconds(["-c", code], sides[side]) for side in (number % 2, 1 - number % 2)}
        samples.append((times[0], times[1]))
    return samples


def step_pairs(**variables):
    """One process is a little faster than the next for life, so several of each are sampled."""
    samples = []
    for _ in range(10):
        with worker("cpu", PLAIN) as plain, worker("cuda", {**PATCHED, **variables}) as patched:
            timed = list(pairs(110, lambda: take_step(plain), lambda: take_step(patched)))[10:]
        samples.append(tuple(map(statistics.median, zip(*timed, strict=True))))
    return samples


def worker(device, environment):
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-c", STEP, device], env=environment, text=True, **streams)


def take_step(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def show_times(name, samples):
    ratios = [patched / plain for plain, patched in samples]
    rng = random.Random(0)
    medians = sorted(statistics.median(rng.choices(ratios, k=len(ratios))) for _ in range(1000))
    plain = statistics.median(plain for plain, _ in samples)
    interval = f"{medians[25]:.3f} to {medians[974]:.3f}"
    print(f"{name:8} {statistics.median(ratios):.3f}x ({interval}) of {plain * 1000:.1f} ms, {len(ratios)} pairs")


def count_instructions(name):
    plain, patched = (instructions(["-c", CODE[name]], environment) for environment in (PLAIN, PATCHED))
    print(f"{name:8} {patched / plain:.3f}x of {plain / 1e6:.1f} million instructions")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["idle", "imports", "nested", "step"])
    parser.add_argument("--instructions", action="store_true")
    arguments = parser.parse_args()
    for folder in ("autopatch", "sitecustomize_example"):
        compileall.compile_dir(ROOT / folder, quiet=1)  # as pip does
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in arguments.names:
        if arguments.instructions and name in CODE:
            count_instructions(name)
        elif name == "idle":
            show_times(name, process_pairs(500, CODE[name]))
            show_times("runner", process_pairs(50, CODE[name], ["-m", "autopatch"]))
        elif name == "imports":
            show_times(name, process_pairs(40, CODE[name]))
        elif name == "step":
            show_times(name, step_pairs(AUTOPATCH_DISABLE="kernels*"))
            show_times("kernels", step_pairs())
        elif name == "nested":
            show_times(name, nested_pairs())
        else:
            parser.error(f"there is no benchmark {name}")


if __name__ == "__main__":
    main()
