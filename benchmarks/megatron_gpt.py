"""Megatron with autopatch's kernels, beside ``--disable 'kernels*'``. It takes 15 minutes.

Two layers, hidden size 512, 8 heads in 2 groups, rotary positions, vocabulary size 1,024, fp32, one sequence, one
thread. The rest is Megatron's default (LayerNorm, a GELU MLP of size 2,048), but for dropout where the table says so.
The last table has a vocabulary of 152,000, and turns off only the fused loss. It needs 5 GiB.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial

from rows import duration, header, mebibytes, row

LAYERS, HIDDEN, VOCABULARY = 2, 512, 1024
LARGE_VOCABULARY, LOSS_RULE = 152_000, "kernels-megatron.loss"
ROUNDS = 3


def build(length, dropout=0.0, vocabulary=VOCABULARY):
    import torch
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=LAYERS, hidden_size=HIDDEN, num_attention_heads=8, num_query_groups=2, hidden_dropout=dropout,
        attention_dropout=dropout,
    )  # fmt: skip
    model = GPTModel(config, get_gpt_layer_local_spec(), vocabulary, length, position_embedding_type="rope").cuda()
    return model, torch.randint(vocabulary, (1, length), device="cuda"), torch.arange(length, device="cuda")[None]


def train(length, dropout=0.0):
    model, tokens, positions = build(length, dropout)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        loss = model(tokens, positions, None, labels=tokens).mean()
        loss.backward()
        seconds.append(time.perf_counter() - start)
    return {"seconds": min(seconds[1:]), "loss": loss.item()}


def memory(length, dropout=0.0):
    """What autograd holds after the forward pass, and how far the process grows during a step."""
    import torch

    model, tokens, positions = build(length, dropout)
    model(tokens[:, :8], positions[:, :8], None, labels=tokens[:, :8]).mean().backward()
    torch.cuda.reset_peak_memory_stats()
    before, saved = torch.cuda.memory_allocated(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = model(tokens, positions, None, labels=tokens).mean()
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved.clear()
    loss.backward()
    kept = sum(size for address, size in sizes.items() if address not in weights)
    return {"kept": kept, "peak": torch.cuda.max_memory_allocated() - before}


def large_vocabulary(length):
    """One step with a masked loss, as pretrain_gpt.py takes it: how far the process grows, and its CPU time."""
    import torch

    model, tokens, positions = build(length, vocabulary=LARGE_VOCABULARY)
    mask = (tokens % 10 > 0).float()

    def step(count):
        losses = model(
            tokens[:, :count], positions[:, :count], None, labels=tokens[:, :count], loss_mask=mask[:, :count]
        )
        loss = (losses * mask[:, :count]).sum() / mask.sum()
        loss.backward()
        return loss.item()

    step(8)  # so that the parameters have their gradients, as under Megatron's DDP
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.process_time()
    loss = step(length)
    seconds, peak = time.process_time() - start, torch.cuda.max_memory_allocated()
    return {"seconds": seconds, "growth": peak - before, "process": peak, "loss": loss}


def decode(length, new_tokens=24, chunk=1024):
    import torch
    from megatron.core.inference.contexts import StaticInferenceContext

    model, tokens, positions = build(length + new_tokens)
    model.eval()
    context, seconds = StaticInferenceContext(1, length + new_tokens), []
    sizes = [min(chunk, length - start) for start in range(0, length, chunk)] + [1] * new_tokens
    with torch.no_grad():
        for piece, places in zip(tokens.split(sizes, 1), positions.split(sizes, 1), strict=True):
            start = time.perf_counter()
            logits = model(piece, places, None, inference_context=context, runtime_gather_output=True)
            seconds.append(time.perf_counter() - start)
            context.sequence_len_offset += piece.size(1)
    return {"seconds": statistics.median(seconds[-new_tokens:]), "loss": logits.logsumexp(-1).item()}


def measure(task, *arguments, options=()):
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
    if task in ("memory", "large_vocabulary"):
        variables["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the process
    command = [sys.executable, "-m", "autopatch", "-q", *options, __file__, "--task", json.dumps([task, *arguments])]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def both(task, *arguments):
    return measure(task, *arguments, options=["--disable", "kernels*"]), measure(task, *arguments)


def error_of(stock, ours):
    return f"{abs(ours['loss'] / stock['loss'] - 1):.1e}"


def compare_time(label, rounds, task, *arguments):
    pairs = [both(task, *arguments) for _ in range(rounds)]
    stock, ours = (statistics.median(pair[side]["seconds"] for pair in pairs) for side in (0, 1))
    ratios = [one["seconds"] / other["seconds"] for one, other in pairs]
    spread = f" ({min(ratios):.1f}x to {max(ratios):.1f}x)" if rounds > 1 else ""
    print(f"{label}: the results differ by {error_of(*pairs[0])}", file=sys.stderr)
    row(label, duration(stock), duration(ours), f"{stock / ours:.1f}x as fast{spread}")


def compare_kernels(tokens, rounds):
    header("Measurement", "`--disable 'kernels*'`", "With the kernels", "Ratio")
    for dropout in (0.0, 0.1):
        case = f"{tokens:,} tokens" + f", dropout {dropout}" * bool(dropout)
        compare_time(f"Training step, {case}", 1 if dropout else rounds, "train", tokens, dropout)
        stock, ours = both("memory", tokens, dropout)
        for kind, label in (("peak", "Peak memory"), ("kept", "Saved activations")):
            row(f"{label}, {case}", mebibytes(stock[kind]), mebibytes(ours[kind]), f"{ours[kind] / stock[kind]:.3f}x")
    compare_time(f"Decoding one token, {4 * tokens:,} tokens in the KV cache", rounds, "decode", 4 * tokens)


def show_growth(tokens):
    header("Measurement, with the kernels", "Bytes")
    memory_at = partial(measure, "memory", options=["--set=recompute=none"])
    found = {length: memory_at(length) for length in (tokens, tokens * 5 // 2, tokens * 5, tokens * 10)}
    for kind, label in (("kept", "Saved activations"), ("peak", "Peak memory")):
        sizes = [round(sizes[kind] / length) for length, sizes in found.items()]
        span = " to ".join(f"{size:,}" for size in sorted({min(sizes), max(sizes)}))
        row(f"{label} per token, from {tokens:,} to {tokens * 10:,} tokens", span)
    without_norms = memory_at(tokens, options=["--set=recompute=none", "--set=recompute_norm=1"])
    saving = found[tokens]["kept"] - without_norms["kept"]
    row(f"Activations freed by `recompute_norm` at {tokens:,} tokens, measured", f"{saving:,}")
    formula = 2 * LAYERS * tokens * (HIDDEN * 4 + 8)
    row(f"Activations freed by `recompute_norm` at {tokens:,} tokens, by the formula", f"{formula:,}")


def compare_loss(tokens):
    header("Measurement", f"`--disable {LOSS_RULE}`", "With the fused loss", "Ratio")
    stock, ours = (
        measure("large_vocabulary", tokens, options=["--disable", LOSS_RULE]),
        measure("large_vocabulary", tokens),
    )
    case = f"vocabulary of {LARGE_VOCABULARY:,}, {tokens:,} tokens"
    print(f"{case}: the losses differ by {error_of(stock, ours)}", file=sys.stderr)
    for kind, label in (
        ("growth", "Peak memory"),
        ("process", "Peak memory with the weights, gradients and libraries"),
    ):
        row(f"{label}, {case}", mebibytes(stock[kind]), mebibytes(ours[kind]), f"{ours[kind] / stock[kind]:.3f}x")
    ratio = f"{stock['seconds'] / ours['seconds']:.2f}x as fast"
    row(f"Training step, {case}", duration(stock["seconds"]), duration(ours["seconds"]), ratio)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4096, help="of the training step; other lengths scale with it")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--only", choices=["kernels", "growth", "loss"], help="one of the three tables")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        task, *values = arguments.task
        tasks = {"train": train, "memory": memory, "decode": decode, "large_vocabulary": large_vocabulary}
        return print(json.dumps(tasks[task](*values)))
    tables = {"kernels": partial(compare_kernels, rounds=arguments.rounds), "growth": show_growth, "loss": compare_loss}
    for index, name in enumerate([arguments.only] if arguments.only else tables):
        print(end="\n" * bool(index))
        tables[name](arguments.tokens)


if __name__ == "__main__":
    main()
