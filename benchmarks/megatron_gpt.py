"""Megatron with autopatch's kernels, beside ``--disable 'kernels*'``. It takes no arguments, and 15 minutes.

Two layers, hidden size 512, 8 heads in 2 groups, rotary positions, 1,024 words, fp32, one sequence, one thread.
The rest is Megatron's default (LayerNorm, a GELU MLP of width 2,048), but for dropout where the table says so.
"""

import json
import os
import statistics
import subprocess
import sys
import time

LAYERS, HIDDEN, VOCABULARY = 2, 512, 1024
ROUNDS, MIB = 3, 2**20


def build(length, dropout=0.0):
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
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, length, position_embedding_type="rope").cuda()
    return model, torch.randint(VOCABULARY, (1, length), device="cuda"), torch.arange(length, device="cuda")[None]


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


def decode(length, new_tokens=24, chunk=1024):
    import torch
    from megatron.core.inference.contexts import StaticInferenceContext

    model, tokens, positions = build(length + new_tokens)
    model.eval()
    context, seconds = StaticInferenceContext(1, length + new_tokens), []
    sizes = [chunk] * (length // chunk) + [1] * new_tokens
    with torch.no_grad():
        for piece, places in zip(tokens.split(sizes, 1), positions.split(sizes, 1), strict=True):
            start = time.perf_counter()
            logits = model(piece, places, None, inference_context=context, runtime_gather_output=True)
            seconds.append(time.perf_counter() - start)
            context.sequence_len_offset += piece.size(1)
    return {"seconds": statistics.median(seconds[-new_tokens:]), "loss": logits.logsumexp(-1).item()}


def measure(task, *arguments, options=()):
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")}
    if task == "memory":
        variables["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the process
    command = [sys.executable, "-m", "autopatch", "-q", *options, __file__, task, json.dumps(arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def both(task, *arguments):
    return measure(task, *arguments, options=["--disable", "kernels*"]), measure(task, *arguments)


def compare_time(label, task, *arguments, rounds=ROUNDS):
    pairs = [both(task, *arguments) for _ in range(rounds)]
    stock, ours = (statistics.median(pair[side]["seconds"] for pair in pairs) for side in (0, 1))
    ratios = " ".join(f"{one['seconds'] / other['seconds']:.2f}" for one, other in pairs)
    results = " and ".join(f"{side['loss']:.6f}" for side in pairs[0])
    print(
        f"{label}: {stock * 1000:,.1f} ms to {ours * 1000:,.1f} ms, {stock / ours:.2f}x ({ratios}); results {results}"
    )


def main():
    compare_time("training step, 4,096 tokens", "train", 4096)
    compare_time("the same with dropout 0.1", "train", 4096, 0.1, rounds=1)
    compare_time("one token after 16,384", "decode", 16384)
    for dropout in (0.0, 0.1):
        stock, ours = both("memory", 4096, dropout)
        for kind in ("kept", "peak"):
            sizes = f"{stock[kind] / MIB:,.0f} MiB to {ours[kind] / MIB:,.0f} MiB"
            print(f"{kind}, 4,096 tokens, dropout {dropout}: {sizes}, {ours[kind] / stock[kind]:.3f}x")
    for length in (4096, 10240, 20480, 40960):
        found = measure("memory", length)
        print(f"bytes a token at {length:,}: {found['kept'] / length:,.0f} kept, {found['peak'] / length:,.0f} at peak")
    saving = measure("memory", 4096)["kept"] - measure("memory", 4096, options=["--set", "recompute_norm=1"])["kept"]
    formula = 2 * LAYERS * 4096 * (HIDDEN + 2) * 4
    print(f"norm recompute saves {saving:,} bytes; 2 x layers x tokens x (hidden + 2) x 4 is {formula:,}")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
