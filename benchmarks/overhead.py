"""What autopatch costs, as ratios to plain Python measured side by side.

    python benchmarks/overhead.py [idle] [runner] [imports] [nested] [step] [kernels] [--instructions]

The two sides take turns, and each figure is the median of the ratios of such pairs, with a 95% interval.
Where valgrind is installed it also counts the instructions of idle, and with --instructions those of imports: that
is slow, but has no noise.
"""

import argparse
import compileall
import importlib.util
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from rows import duration, header, row

ROOT = Path(__file__).resolve().parents[1]
PLAIN = {name: value for name, value in os.environ.items() if "AUTOPATCH" not in name and name != "PYTHONPATH"}
PLAIN.update(OMP_NUM_THREADS="1", PYTHONHASHSEED="0")
PATCHED = {**PLAIN, "PYTHONPATH": str(ROOT / "sitecustomize_example")}
CODE = {"idle": "pass", "imports": "import torch, transformers, megatron.core"}
LABELS = {
    "idle": "A process that imports no watched package, with the hook on `PYTHONPATH`",
    "runner": "A process that imports no watched package, started by `python -m autopatch`",
    "imports": "`import torch, transformers, megatron.core`",
    "nested": "Those imports, with the rule `device-megatron.no-compile` off",
    "step": "A training step, with the kernels off",
    "kernels": "A training step, with the kernels on",
}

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


def bare_python(folder):
    """An environment with only autopatch's dependencies. Others' .pth files would slow plain Python and flatter us."""
    venv.create(folder, symlinks=True)
    packages = next(Path(folder).glob("lib/*/site-packages"))
    for spec in filter(None, map(importlib.util.find_spec, ("wrapt", "packaging", "tomli"))):
        (packages / spec.name).symlink_to(Path(spec.origin).parent)
    return f"{folder}/bin/python"


def seconds(arguments, environment, python=sys.executable):
    start = time.perf_counter()
    subprocess.run([python, *arguments], env=environment, cwd=ROOT, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def instructions(arguments, environment, python):
    with tempfile.TemporaryDirectory() as folder:
        valgrind = ["valgrind", "--tool=cachegrind", "--cache-sim=no", f"--cachegrind-out-file={folder}/out"]
        command = [*valgrind, python, *arguments]
        log = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    return int(re.findall(r"I\s+refs:\s+([\d,]+)", log.stderr)[-1].replace(",", ""))


def pairs(count, plain, patched):
    for number in range(count):
        order = [plain, patched][:: 1 if number % 2 else -1]
        times = {side: side() for side in order}
        yield times[plain], times[patched]


def process_pairs(count, code, python, runner=()):
    return list(
        pairs(
            count,
            lambda: seconds(["-c", code], PLAIN, python),
            lambda: seconds([*runner, "-c", code], PLAIN if runner else PATCHED, python),
        )
    )


def nested_pairs(count):
    """The imports again, from many depths of the call stack.

    CPython maps and unmaps a block of its frame stack whenever a call crosses the block's edge. Which loops
    sit on an edge changes with every extra frame, such as the hook's, and that costs or saves page faults.
    One rule is off: it spares Megatron the import of torch's compiler, which would hide what the hook costs.
    """
    sides = (PLAIN, {**PATCHED, "AUTOPATCH_DISABLE": "device-megatron.no-compile"})
    samples = []
    for number, depth in enumerate(range(0, 5 * count, 5)):
        code = f"def f(n):\n    if n: return f(n - 1)\n    {CODE['imports']}\nf({depth})"
        times = {side: seconds(["-c", code], sides[side]) for side in (number % 2, 1 - number % 2)}
        samples.append((times[0], times[1]))
    return samples


def step_pairs(count, **variables):
    """One process is a little faster than the next for life, so several of each are sampled."""
    samples = []
    for _ in range(count):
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


def time_cells(samples):
    ratios = [patched / plain for plain, patched in samples]
    rng = random.Random(0)
    medians = sorted(statistics.median(rng.choices(ratios, k=len(ratios))) for _ in range(1000))
    plain = statistics.median(plain for plain, _ in samples)
    return duration(plain), f"{statistics.median(ratios):.3f}x ({medians[25]:.3f} to {medians[974]:.3f})"


def instruction_ratio(name, python):
    plain, patched = (instructions(["-c", CODE[name]], environment, python) for environment in (PLAIN, PATCHED))
    return f"{patched / plain:.3f}x"


def sample(name, python, count):
    if name == "idle":
        return process_pairs(count or 500, CODE["idle"], python)
    if name == "runner":
        return process_pairs(count or 50, CODE["idle"], python, ["-m", "autopatch"])
    if name == "imports":
        return process_pairs(count or 40, CODE["imports"], python)
    if name == "nested":
        return nested_pairs(count or 30)
    return step_pairs(count or 10, **({"AUTOPATCH_DISABLE": "kernels*"} if name == "step" else {}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(LABELS))
    parser.add_argument("--instructions", action="store_true")
    parser.add_argument("--pairs", type=int, help="how many pairs of processes to time, in place of each one's own")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(LABELS):
        parser.error(f"there is no benchmark {min(unknown)}")
    for folder in ("autopatch", "sitecustomize_example"):
        compileall.compile_dir(ROOT / folder, quiet=1)  # as pip does
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    counted = set(CODE) if arguments.instructions else {"idle"} if shutil.which("valgrind") else set()
    has_counts = not counted.isdisjoint(arguments.names)
    header("Job", "Plain Python", "Time with autopatch (95% interval)", *["Instructions"] * has_counts)
    with tempfile.TemporaryDirectory() as folder:
        bare = bare_python(folder)
        for name in arguments.names:
            python = bare if name in ("idle", "runner") else sys.executable
            ratio = instruction_ratio(name, python) if name in counted else ""
            row(LABELS[name], *time_cells(sample(name, python, arguments.pairs)), *[ratio] * has_counts)


if __name__ == "__main__":
    main()
