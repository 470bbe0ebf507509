"""What the compatibility rules cost and save, in one process on one thread, the two sides in turns.

    python benchmarks/compat.py operators
    $(python tests/helpers/environments.py vision) benchmarks/compat.py images [FOLDER OF PHOTOGRAPHS]

Each figure is the median of the rounds' ratios.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from rows import duration, header, row

import autopatch

PHOTOGRAPHS = "astronaut chelsea coffee rocket hubble_deep_field immunohistochemistry retina"
LLAMAS = {
    "Llama step: hidden size 256, 4 layers, 512 tokens": (256, 4, 512),
    "Llama step: hidden size 64, 2 layers, 64 tokens": (64, 2, 64),
}


def compare(job, pack, rounds, repeats=1):
    """Seconds without the pack and with it, the ratios, and each side's last result."""
    seconds, results = {False: [], True: []}, {}
    for number in range(rounds):
        for is_on in (False, True)[:: 1 if number % 2 else -1]:
            autopatch.deactivate()
            if is_on:
                autopatch.activate(device="cpu", enable=pack, disable=["device*", "kernels*"], log="quiet")
            job()
            start = time.perf_counter()
            for _ in range(repeats):
                results[is_on] = job()
            seconds[is_on].append((time.perf_counter() - start) / repeats)
    ratios = [stock / patched for stock, patched in zip(seconds[False], seconds[True], strict=True)]
    return statistics.median(seconds[False]), ratios, results[False], results[True]


def spread(ratios):
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def train_step(model, optimizer, ids):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def operators(rounds):
    header("Job", "Stock", "Time with the wraps (quartiles)")
    for name, (hidden_size, layers, tokens) in LLAMAS.items():
        sizes = {"hidden_size": hidden_size, "intermediate_size": hidden_size * 11 // 4, "num_hidden_layers": layers}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, num_attention_heads=4, **sizes))
        step = partial(train_step, model, torch.optim.AdamW(model.parameters()), torch.randint(4096, (1, tokens)))
        stock, ratios, *_ = compare(step, "compat-operators", rounds, 512 // tokens)
        row(name, duration(stock), spread([1 / ratio for ratio in ratios]))
    x = torch.ones(1, 1)
    stock, ratios, *_ = compare(lambda: torch.nn.functional.linear(x, x), "compat-operators", 9, 10_000)
    added = stock * (1 / statistics.median(ratios) - 1)
    row("One call of `linear`", f"{stock * 1e6:.1f} µs", f"{added * 1e6:.1f} µs more")


def images(rounds, folder):
    import skimage.data
    from PIL import Image
    from torchvision.transforms import v2

    if folder:
        batch = [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]
    else:
        batch = [Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOGRAPHS.split()]
    kind = getattr(transformers, "Qwen2VLImageProcessor" + "Fast" * transformers.__version__.startswith("4."))
    as_released = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
    qwen3 = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    floats = [v2.functional.to_dtype(v2.functional.pil_to_tensor(image), scale=True) for image in batch]
    planar, normalize = [x.contiguous() for x in floats], v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])

    def patches(**options):
        processor = kind(**options)
        return lambda: [processor(batch, return_tensors="pt").pixel_values]

    jobs = {
        "Qwen2-VL, at most 12.8 megapixels": patches(**as_released),
        "Qwen2-VL, at most 1 megapixel": patches(size={"shortest_edge": 3136, "longest_edge": 1003520}),
        "Qwen3-VL": patches(**qwen3, image_mean=[0.5] * 3, image_std=[0.5] * 3),
        "`normalize`, on images as they are decoded": lambda: [normalize(x) for x in floats],
        "`normalize`, on contiguous images": lambda: [normalize(x) for x in planar],
    }
    header("Job", "Stock", "Speed-up (quartiles)", "Largest difference")
    for name, job in jobs.items():
        stock, ratios, expected, found = compare(job, "compat-data", rounds)
        error = max((a - b).abs().max().item() for a, b in zip(found, expected, strict=True))
        row(name, duration(stock), spread(ratios), f"{error:.1e}" if error else "0")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("subject", choices=["operators", "images"])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.subject == "operators":
        operators(arguments.rounds)
    else:
        images(arguments.rounds, arguments.folder)
