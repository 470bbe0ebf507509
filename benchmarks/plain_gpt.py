"""A training step of a GPT in plain PyTorch, with GPT-2 small's shapes: stock, and under autopatch.

    python benchmarks/plain_gpt.py [--device DEVICE] [--layers N] [--batch N] [--rounds N] [CASE ...]

Forward and backward in float32, each side in a process of its own. On a CPU it uses one thread, the time is the
process's CPU time, and memory is the peak of the whole process.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time

from rows import duration, header, mebibytes, row

VOCABULARY, HIDDEN, HEADS, TOKENS = 50257, 768, 12, 1024
CASES = {
    "gpt2": "LayerNorm, `is_causal`, one loss",
    "rms": "RMSNorm, a causal mask, one loss",
    "pieces": "RMSNorm, a causal mask, a loss for every 128 tokens",  # fused from --batch 3 on
}


def build(case, layers):
    import torch
    import torch.nn.functional as F
    from torch import nn

    norm = nn.LayerNorm if case == "gpt2" else nn.RMSNorm

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Sequential(norm(HIDDEN), nn.Linear(HIDDEN, 3 * HIDDEN))
            self.out = nn.Linear(HIDDEN, HIDDEN)
            self.mlp = nn.Sequential(
                norm(HIDDEN), nn.Linear(HIDDEN, 4 * HIDDEN), nn.GELU(), nn.Linear(4 * HIDDEN, HIDDEN)
            )

        def forward(self, x, mask):
            query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding.from_pretrained(torch.randn(VOCABULARY, HIDDEN).mul_(0.02), freeze=False)
            self.positions = nn.Parameter(torch.randn(TOKENS, HIDDEN).mul_(0.02))
            self.blocks, self.norm = nn.ModuleList(Block() for _ in range(layers)), norm(HIDDEN)
            self.register_buffer("mask", None if case == "gpt2" else torch.ones(TOKENS, TOKENS).tril().bool())

        def forward(self, ids, labels):
            x = self.tokens(ids) + self.positions
            for block in self.blocks:
                x = block(x, self.mask)
            logits, labels = F.linear(self.norm(x), self.tokens.weight).flatten(0, 1), labels.flatten()
            if case != "pieces":
                return F.cross_entropy(logits, labels)
            pieces = zip(logits.split(128), labels.split(128), strict=True)
            return torch.cat([F.cross_entropy(*piece, reduction="none") for piece in pieces]).mean()

    return GPT()


def step(case, device, layers, batch):
    import torch

    torch.manual_seed(0)
    model, ids = build(case, layers).to(device), torch.randint(VOCABULARY, (batch, TOKENS + 1)).to(device)
    runtime, clock = torch.get_device_module(device), time.process_time if device == "cpu" else time.perf_counter
    for _ in range(2):  # the first warms up
        model.zero_grad()
        start = clock()
        loss = model(ids[:, :-1], ids[:, 1:])
        loss.backward()
        runtime.synchronize()
        seconds = clock() - start
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = on_host if device == "cpu" else runtime.max_memory_allocated()
    norm = torch.stack([value.grad.norm() for value in model.parameters()]).norm()
    return {"seconds": seconds, "peak": peak, "loss": loss.item(), "norm": norm.item()}


def measure(is_patched, case, arguments):
    options = ["-m", "autopatch", "-q", f"--device={arguments.device}"] if is_patched else []
    if is_patched and arguments.device == "cuda":
        options.append("--enable=kernels-torch")
    job = json.dumps([case, arguments.device, arguments.layers, arguments.batch])
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *options, __file__, "--step", job]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=3600)
    return sys.exit(done.stderr) if done.returncode else json.loads(done.stdout.splitlines()[-1])


def compare(case, arguments):
    rounds = [[measure(is_patched, case, arguments) for is_patched in (False, True)] for _ in range(arguments.rounds)]
    stock, ours = (
        {name: statistics.median(result[name] for result in side) for name in side[0]}
        for side in zip(*rounds, strict=True)
    )
    error = max(abs(ours[name] / stock[name] - 1) for name in ("loss", "norm"))
    row(
        CASES[case], str(arguments.layers), f"{arguments.batch * TOKENS:,}",
        *(f"{duration(side['seconds'])}, {mebibytes(side['peak'])}" for side in (stock, ours)),
        f"{stock['seconds'] / ours['seconds']:.2f}x", f"{ours['peak'] / stock['peak']:.2f}x", f"{error:.1e}",
    )  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["gpt2", "rms"], metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--layers", type=int, default=2, help="GPT-2 small has 12")
    parser.add_argument("--batch", type=int, default=1, help=f"how many sequences of {TOKENS} tokens")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--step", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        return print(json.dumps(step(*arguments.step)))
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    header("Model", "Layers", "Tokens", "Stock", "autopatch", "Speed-up", "Memory ratio", "Error")
    for case in arguments.cases:
        compare(case, arguments)


if __name__ == "__main__":
    main()
