"""A float32 training step of transformers models: stock, with checkpointing, compiled, and under autopatch.

    python benchmarks/transformers_step.py [--device DEVICE] [--without SIDE] [CASE ...]

On a GPU it also runs Liger-Kernel, if that is installed.
"""

import argparse
import importlib.util
import sys

from rows import duration, header, mebibytes, row
from steps import CASES, SIDES, Job, default_device, difference, medians


def compare(name, sides, device, tokens, rounds):
    """Prints a row for each side, and returns each side's rate for a large matrix product."""
    case = CASES[name]
    tokens = tokens or case.tokens
    warm_up = {side: tokens if side == "compile" else case.warm_up or tokens for side in sides}
    results = medians({side: Job(name, side, device, tokens, warm_up[side]) for side in sides}, rounds)
    stock = results["stock"]
    for side, found in results.items():
        cells = ["failed", *[""] * 5] if found is None else [
            duration(found["seconds"]), mebibytes(found["peak"]), f"{stock['seconds'] / found['seconds']:.2f}x",
            f"{found['peak'] / stock['peak']:.2f}x", f"{found['operations'] / found['seconds'] / 1e9:,.0f}",
            f"{difference(found, stock):.0e}" * (side != "stock"),
        ]  # fmt: skip
        row(f"{case.title}, {tokens:,} tokens" * (side == "stock"), SIDES[side], *cells)
    return {side: found["product_rate"] for side, found in results.items() if found}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"])
    parser.add_argument("--tokens", type=int, help="the sequence length, in place of each case's own")
    parser.add_argument("--rounds", type=int, default=3)
    optional = [side for side in SIDES if side not in ("stock", "autopatch")]
    parser.add_argument("--without", action="extend", nargs="+", default=[], choices=optional)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    device = arguments.device or default_device()
    sides = [side for side in SIDES if side not in arguments.without and (side != "liger" or device == "cuda")]
    if "liger" in sides and not importlib.util.find_spec("liger_kernel"):
        print("Liger-Kernel is left out: pip install liger-kernel", file=sys.stderr)
        sides.remove("liger")
    header("Model", "Variant", "Step", "Peak memory", "Speed-up", "Memory ratio", "GFLOP/s", "Error")
    rates = [compare(name, sides, device, arguments.tokens, arguments.rounds) for name in arguments.cases]
    stock, ours = (max(found[side] for found in rates) / 1e9 for side in ("stock", "autopatch"))
    print(f"\nOne large matrix product ran at {stock:,.0f} GFLOP/s on stock torch, and {ours:,.0f} under autopatch.")


if __name__ == "__main__":
    main()
