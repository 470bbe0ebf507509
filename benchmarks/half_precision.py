"""A bfloat16 training step on a CPU without bfloat16 instructions, beside stock's and beside the float32 step.

    python benchmarks/half_precision.py [--tokens N] [--native] [CASE ...]

Every side is held to AVX2, so that a newer x86 processor acts as one without them.
"""

import argparse

from rows import duration, header, row
from steps import CASES, Job, difference, medians

AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
# The sequences are short because stock takes minutes even so. Casting the weights costs least on long ones.
TOKENS = {"SmolLM2-135M": 512, "Llama-3-8B": 256, "Qwen3-30B-A3B": 256}
PRECISIONS = {"autocast": "autocast", "bfloat16": "weights"}


def compare(name, tokens, rounds, variables, sides):
    # Autocast keeps float32 weights and gradients beside its copies, which only the small model has room for.
    precisions = list(PRECISIONS) if CASES[name].config is None else ["bfloat16"]
    keys = [("autopatch", "float32"), *((side, kind) for kind in precisions for side in sides)]
    jobs = {(side, kind): Job(name, side, "cpu", tokens, 2, kind, variables=variables) for side, kind in keys}
    results = medians(jobs, rounds)
    single = results["autopatch", "float32"]["seconds"]
    for kind in precisions:
        stock, ours = results.get(("stock", kind)), results["autopatch", kind]
        against_stock = [""] * 4 if stock is None else [
            duration(stock["seconds"]), f"{stock['seconds'] / ours['seconds']:.1f}x",
            f"{ours['peak'] / stock['peak']:.2f}x", f"{difference(ours, stock):.0e}",
        ]  # fmt: skip
        own = duration(ours["seconds"]), f"{ours['seconds'] / single:.2f}x"
        row(CASES[name].title, f"{tokens:,}", PRECISIONS[kind], *own, *against_stock)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(TOKENS), metavar="CASE", help=", ".join(TOKENS))
    parser.add_argument("--tokens", type=int, help="the sequence length, in place of each case's own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--native", action="store_true", help="uses every instruction that this processor has")
    parser.add_argument("--all-stock", action="store_true", help="runs stock on the large shapes too, which is slow")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(TOKENS):
        parser.error(f"there is no case {min(unknown)}")
    header(
        "Model", "Tokens", "bfloat16 by", "autopatch", "Time against float32", "Stock", "Speed-up", "Memory ratio",
        "Error",
    )  # fmt: skip
    for name in arguments.cases:
        sides = ["stock"] * (arguments.all_stock or CASES[name].config is None) + ["autopatch"]
        compare(name, arguments.tokens or TOKENS[name], arguments.rounds, {} if arguments.native else AVX2, sides)


if __name__ == "__main__":
    main()
