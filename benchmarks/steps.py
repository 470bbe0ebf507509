"""Runs a training step of a transformers model in a process of its own, and returns its time, memory and numbers."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from functools import cache

SMALL = {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8,
    "v_head_dim": 12, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1,
    "topk_group": 1, "first_k_dense_replace": 1,
}  # fmt: skip
SINKS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "sliding_window": 128}
LLAMA_3_8B = {
    "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 2,
    "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
QWEN3_30B_A3B = {
    "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 2, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    title: str
    source: str  # a name on the hub, or with ``config`` a model type
    tokens: int
    config: dict | None = None
    repeats: int = 1
    warm_up: int | None = None  # the tokens of the first step, where a whole one would take minutes


CASES = {
    "SmolLM2-135M": Case("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M", 2048),
    "Llama-3-8B": Case("Llama-3-8B, 2 layers", "llama", 1024, LLAMA_3_8B, warm_up=8),
    "Qwen3-30B-A3B": Case("Qwen3-30B-A3B, 2 layers", "qwen3_moe", 1024, QWEN3_30B_A3B, warm_up=8),
    "qwen2": Case("qwen2, 152k vocabulary", "qwen2", 2048, {**SMALL, "hidden_size": 128, "vocab_size": 151936}),
    "gpt_oss": Case("small gpt_oss", "gpt_oss", 4096, {**SMALL, **SINKS}, repeats=3),
    "deepseek_v3": Case("small deepseek_v3", "deepseek_v3", 4096, {**SMALL, **LATENT}, repeats=3),
}
SIDES = {
    "stock": "Stock",
    "checkpointing": "Stock with checkpointing",
    "compile": "`torch.compile`",
    "liger": "Liger-Kernel",
    "autopatch": "autopatch",
    "mlp": "autopatch, `recompute=mlp`",
    "layer": "autopatch, `recompute=layer`",
}
OUR_OPTIONS = {"autopatch": [], "mlp": ["--set=recompute=mlp"], "layer": ["--set=recompute=layer"]}


@dataclass(frozen=True)
class Job:
    case: str
    side: str
    device: str
    tokens: int
    warm_up: int  # the tokens of the first step, which is not timed
    precision: str = "float32"  # or "bfloat16" for the weights, or "autocast"
    layers: int | None = None
    optimizer: bool = False  # whether AdamW's state and the gradients are there throughout, as in accumulation
    variables: dict = field(default_factory=dict)


def measure(job):
    """Returns what ``step`` found. If a side that is only there for comparison fails, it returns None."""
    patched = []
    if job.side in OUR_OPTIONS:
        patched = ["-m", "autopatch", "-q", f"--device={job.device}", *OUR_OPTIONS[job.side]]
        patched += ["--enable=kernels*"] * (job.device == "cuda")
    case = CASES[job.case]
    source = _random_weights(job.case).name if case.config else case.source
    command = [sys.executable, *patched, __file__, source, json.dumps(asdict(job))]
    variables = {**os.environ, "OMP_NUM_THREADS": "1", **job.variables}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=3600)
    if done.returncode and job.side not in ("compile", "liger"):
        sys.exit(f"{job} ended with status {done.returncode}.\n{done.stderr}")
    if done.returncode:
        print(f"{job.case}, {job.side}: failed with {done.stderr.strip().splitlines()[-1:]}", file=sys.stderr)
        return None
    print(job, done.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def medians(jobs, count):
    """Runs the jobs of a dictionary in turns, and returns each one's median figures, or None if it failed."""
    rounds = [{key: measure(job) for key, job in jobs.items()} for _ in range(count)]
    runs = {key: [results[key] for results in rounds] for key in jobs}
    return {
        key: {name: statistics.median(run[name] for run in found) for name in found[0]} if all(found) else None
        for key, found in runs.items()
    }


def difference(found, reference):
    """The larger relative difference of the loss and the gradient norm. It is NaN if either is."""
    first, second = (abs(found[name] / reference[name] - 1) for name in ("loss", "norm"))
    return first if first > second or first != first else second


def default_device():
    has_gpu = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    return "cpu" if subprocess.run(has_gpu).returncode else "cuda"


@cache
def _random_weights(name):
    """Draws a case's weights once, so that every side loads the same ones."""
    folder = tempfile.TemporaryDirectory()
    subprocess.run([sys.executable, __file__, folder.name, name], check=True, stdout=subprocess.DEVNULL)
    return folder


def save_random_weights(folder, case):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(case.source, **case.config)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="1GB")


def load(source, job):
    import torch
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if job.precision == "bfloat16" else torch.float32
    changes = {"num_hidden_layers": job.layers} if job.layers else {}
    model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, **changes)
    model = (model if job.device == "cpu" else model.to(job.device)).train()
    if job.side == "checkpointing":
        model.gradient_checkpointing_enable()
    if job.side == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=model)
    return model


def timed(job, action):
    """CPU time on a CPU, page faults included, and time by the clock on an accelerator."""
    import torch

    clock = time.process_time if job.device == "cpu" else time.perf_counter
    start = clock()
    result = action()
    torch.get_device_module(job.device).synchronize()
    return clock() - start, result


def product_rate(job):
    """The best rate of a large float32 matrix product in this process, in FLOP/s."""
    import torch

    matrix = torch.randn(2048, 2048, device=job.device)
    return 2 * len(matrix) ** 3 / min(timed(job, lambda: matrix @ matrix.T)[0] for _ in range(3))


def operations(model, tokens):
    """The FLOPs that forward and backward need for matrix products and causal attention, with nothing rebuilt."""
    config, weights = model.config, model.get_output_embeddings().weight.numel()
    for weight in model.base_model.layers.parameters():
        if weight.ndim > 1:  # a token passes through only some of a stack of experts
            weights += weight.numel() * (config.num_experts_per_tok / len(weight) if weight.ndim == 3 else 1)
    width = config.num_attention_heads * getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return 6 * tokens * (weights + config.num_hidden_layers * width * tokens)


def step(source, job):
    import torch

    model = load(source, job)
    run = torch.compile(model) if job.side == "compile" else model
    ids = torch.randint(3, model.config.vocab_size, (1, job.tokens), generator=torch.Generator().manual_seed(0))

    def forward_and_backward(tokens):
        batch = ids[:, :tokens].to(job.device)
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "autocast"):
            loss = run(input_ids=batch, labels=batch).loss
        loss.backward()
        return loss.item()

    forward_and_backward(job.warm_up)
    if job.optimizer:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        optimizer.step()
    runs = []
    for _ in range(CASES[job.case].repeats):
        model.zero_grad(set_to_none=not job.optimizer)
        runs.append(timed(job, lambda: forward_and_backward(job.tokens)))
    if job.device == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    else:
        peak = torch.get_device_module(job.device).max_memory_allocated()
    # In pieces, as a float32 sum over a whole weight loses digits.
    pieces = (
        piece for value in model.parameters() if value.grad is not None for piece in value.grad.flatten().split(2**16)
    )
    return {
        "seconds": statistics.median(seconds for seconds, _ in runs),
        "peak": peak,
        "loss": runs[-1][1],
        "norm": sum(piece.float().square().sum().item() for piece in pieces) ** 0.5,
        "operations": operations(model, job.tokens),
        "product_rate": product_rate(job),
    }


if __name__ == "__main__":
    source, task = sys.argv[1:]
    if task in CASES:
        save_random_weights(source, CASES[task])
    else:
        print(json.dumps(step(source, Job(**json.loads(task)))))
