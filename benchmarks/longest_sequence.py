"""The longest sequence on which SmolLM2-135M trains in 8 GiB, with AdamW, in float32.

    python benchmarks/longest_sequence.py [--device DEVICE] [--plot FILE]

Each limit is where a line through the peaks at shorter lengths reaches 8 GiB. The plot needs matplotlib.
"""

import argparse
import statistics

from rows import header, mebibytes, row
from steps import CASES, SIDES, Job, default_device, measure

CASE, LAYERS, BUDGET = "SmolLM2-135M", 30, 8 * 2**30
LENGTHS = {"stock": (1024, 2048), "autopatch": (2048, 4096), "checkpointing": (2048, 4096), "layer": (4096, 8192)}
COLOURS = {"stock": "tab:gray", "autopatch": "tab:cyan", "checkpointing": "black", "layer": "tab:blue"}
BASELINES = {"autopatch": "stock", "layer": "checkpointing"}


def peak(side, device, tokens, layers=None):
    return measure(Job(CASE, side, device, tokens, warm_up=2, layers=layers, optimizer=True))["peak"]


def limit(lengths, peaks):
    line = statistics.linear_regression(lengths, peaks)
    return int((BUDGET - line.intercept) / line.slope) // 100 * 100


def held_by_other_layers(tokens):
    """The bytes of all layers but one under ``recompute=layer``: their inputs, weights, gradients and AdamW state."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(CASES[CASE].source)
    hidden, key_width = config.hidden_size, config.num_key_value_heads * config.head_dim
    weights = hidden * (2 * hidden + 2 * key_width + 3 * config.intermediate_size + 2)
    return (LAYERS - 1) * 4 * (4 * weights + tokens * hidden)


def plot(peaks, limits, path):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "autopatch"})
    figure, axes = pyplot.subplots(figsize=(8, 3.2), layout="constrained")
    top = BUDGET / 2**30
    for side, colour in COLOURS.items():
        sizes, label = [size / 2**30 for size in peaks[side]], f"{SIDES[side].replace('`', '')}: {limits[side]:,}"
        axes.plot(LENGTHS[side], sizes, "o-", color=colour, label=label)
        axes.plot([LENGTHS[side][-1], limits[side]], [sizes[-1], top], "--", color=colour)
    axes.axhline(top, color="tab:red", linewidth=0.8)
    axes.set(xlabel="tokens (dashed lines are extrapolated)", ylabel="peak memory, GiB", xlim=(0, None), ylim=(0, None))
    axes.set_title(f"The longest sequence that {CASE} trains in {top:.0f} GiB")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None})
    print(f"![Peak memory against sequence length, stock and under autopatch]({path})\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"])
    parser.add_argument("--plot", metavar="FILE")
    arguments = parser.parse_args()
    device = arguments.device or default_device()
    peaks = {side: [peak(side, device, tokens) for tokens in lengths] for side, lengths in LENGTHS.items()}
    limits = {side: limit(LENGTHS[side], peaks[side]) for side in LENGTHS}
    # The longest limit lies far beyond its measurements, so one layer runs at that length and corrects it.
    tried = limits["layer"]
    one_layer = peak("layer", device, tried, layers=1)
    whole = one_layer + held_by_other_layers(tried)
    limits["layer"] = min(tried, limit([LENGTHS["layer"][-1], tried], [peaks["layer"][-1], whole]))
    if arguments.plot:
        plot(peaks, limits, arguments.plot)
    header("Variant", "Measured peaks, by tokens", "Longest sequence", "Ratio")
    for side, lengths in LENGTHS.items():
        points = "; ".join(f"{tokens:,}: {mebibytes(size)}" for tokens, size in zip(lengths, peaks[side], strict=True))
        base = BASELINES.get(side)
        ratio = f"{limits[side] / limits[base]:.2f}x {SIDES[base].lower()}" if base else ""
        row(SIDES[side], points, f"{limits[side]:,}", ratio)
    print(
        f"\nFor `recompute=layer` the line gave {tried:,} tokens. One layer peaked at {mebibytes(one_layer)} there, "
        f"which is {whole / 2**30:.2f} GiB with the inputs, weights, gradients and AdamW state of the other "
        f"{LAYERS - 1}. The table's limit is corrected by that."
    )


if __name__ == "__main__":
    main()
