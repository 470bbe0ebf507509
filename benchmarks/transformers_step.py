"""A training step of transformers models: stock, under torch.compile, under autopatch, and on a GPU under Liger-Kernel.

    python benchmarks/transformers_step.py [--device DEVICE] [--plot FILE] [--without SIDE] [CASE ...]

Forward and backward on one sequence, in float32, each side in a process of its own. On a CPU it uses one thread, and
memory is the peak of the whole process. It needs matplotlib for the plot.
"""

import argparse
import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import time

from rows import duration, header, mebibytes, row

SMALL = {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
    "v_head_dim": 12, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1,
}  # fmt: skip
CASES = {  # the model, what differs from SMALL, and the tokens
    "SmolLM2-135M": ("HuggingFaceTB/SmolLM2-135M", None, 2048),
    "qwen2": ("qwen2", {"hidden_size": 128, "vocab_size": 151936}, 2048),
    "gpt_oss": ("gpt_oss", dict(EXPERTS, head_dim=64, sliding_window=128), 4096),
    "deepseek_v3": ("deepseek_v3", LATENT, 4096),
}
PLOTTED = {
    "SmolLM2-135M": (512, 1024, 2048, 4096),
    "qwen2": (512, 1024, 2048, 4096, 8192),
    "gpt_oss": (1024, 2048, 4096, 8192),
    "deepseek_v3": (1024, 2048, 4096, 8192),
}
TITLES = {"qwen2": "qwen2, 152k vocabulary", "gpt_oss": "small gpt_oss", "deepseek_v3": "small deepseek_v3"}
SIDES = {"stock": "Stock", "compile": "`torch.compile`", "autopatch": "autopatch", "liger": "Liger-Kernel"}
ROUNDS = 3


def step(case, side, device, tokens, repeats):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    name, fields, _ = CASES[case]
    torch.manual_seed(0)
    if fields is None:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **{**SMALL, **fields}))
    ids = torch.randint(3, model.config.vocab_size, (1, tokens)).to(device)
    model.to(device).train()
    if side == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    run = torch.compile(model) if side == "compile" else model

    seconds = []
    for _ in range(1 + repeats):  # the first warms up, or compiles
        model.zero_grad()
        start = time.perf_counter()
        loss = run(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    if device == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    else:
        peak = torch.get_device_module(device).max_memory_allocated()
    norm = torch.stack([value.grad.norm() for value in model.parameters() if value.grad is not None]).norm()
    return {
        "seconds": statistics.median(seconds[1:] or seconds),
        "peak": peak,
        "loss": loss.item(),
        "norm": norm.item(),
    }


def measure(case, side, device, tokens, repeats):
    patched = ["-m", "autopatch", "-q", f"--device={device}"] if side == "autopatch" else []
    if patched and device == "cuda":
        patched.append("--enable=kernels-transformers")
    command = [sys.executable, *patched, __file__, "--step", json.dumps([case, side, device, tokens, repeats])]
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=3600)
    if done.returncode and side in ("stock", "autopatch"):
        sys.exit(done.stderr)
    if done.returncode:
        print(f"{case}, {side}: failed with {done.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def compare(case, sides, device, tokens, count):
    repeats, tokens = 1 if CASES[case][1] is None else 3, tokens or CASES[case][2]
    rounds = [{side: measure(case, side, device, tokens, repeats) for side in sides} for _ in range(count)]
    medians = {
        side: {name: statistics.median(results[side][name] for results in rounds) for name in rounds[0][side]}
        for side in sides
        if all(results[side] for results in rounds)
    }
    stock, ours = medians["stock"], medians["autopatch"]
    cells = {side: f"{duration(found['seconds'])}, {mebibytes(found['peak'])}" for side, found in medians.items()}
    error = max(abs(found[name] / stock[name] - 1) for found in medians.values() for name in ("loss", "norm"))
    row(
        TITLES.get(case, case), f"{tokens:,}", *(cells.get(side, "failed") for side in sides),
        f"{stock['seconds'] / ours['seconds']:.2f}x", f"{ours['peak'] / stock['peak']:.2f}x", f"{error:.1e}",
    )  # fmt: skip


def plot(cases, device, path):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "autopatch"})
    figure, rows = pyplot.subplots(1, len(cases), figsize=(2.8 * len(cases), 2.9), squeeze=False, layout="constrained")
    for axes, case in zip(rows[0], cases, strict=True):
        for side, colour in (("stock", "tab:gray"), ("autopatch", "tab:blue")):
            peaks = [measure(case, side, device, tokens, 0)["peak"] / 2**30 for tokens in PLOTTED[case]]
            axes.plot(PLOTTED[case], peaks, "o-", color=colour, label=side)
        axes.set(title=TITLES.get(case, case), xlabel="tokens", xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    rows[0][0].set_ylabel(f"peak memory on {device.upper()}, GiB")
    rows[0][0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})
    print(f"![Peak memory against sequence length, stock and under autopatch]({path})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"])
    parser.add_argument("--plot", metavar="FILE", help="draws memory against length, in place of the comparison")
    parser.add_argument("--tokens", type=int, help="the sequence length, in place of each case's own")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--without", action="append", default=[], choices=["compile", "liger"])
    parser.add_argument("--step", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        return print(json.dumps(step(*arguments.step)))
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    has_gpu = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    device = arguments.device or ("cpu" if subprocess.run(has_gpu).returncode else "cuda")
    if arguments.plot:
        return plot(arguments.cases, device, arguments.plot)
    sides = ["stock", "compile", "autopatch"]
    if device == "cuda" and importlib.util.find_spec("liger_kernel"):
        sides.append("liger")
    elif device == "cuda":
        print("Liger-Kernel is left out: pip install liger-kernel", file=sys.stderr)
    sides = [side for side in sides if side not in arguments.without]
    header("Model", "Tokens", *map(SIDES.get, sides), "Speed-up", "Memory ratio", "Error")
    for case in arguments.cases:
        compare(case, sides, device, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
