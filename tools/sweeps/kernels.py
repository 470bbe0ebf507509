"""Loss and gradients of a tiny model of each causal-LM type, with the kernels on a device and without on the CPU.

    python tools/sweeps/kernels.py [--device DEVICE] [--recompute LEVEL] [--table FILE] [TYPE ...]

Writes sweep.json, and exits 1 if a type differs or cannot be built. On an older transformers than that of
docs/models.md, it prints what share of that table's fused types are fused, and exits 1 below 90%.
"""

import argparse
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # or kernels.py would hide the package of that name

import torch
import transformers

from sweeps import common, published, tiny
from sweeps.common import TOLERANCE, error_between

CASES = [(None, "plain", 40), (None, "left", 40), ("eager", "left", 40), ("eager", "packed", 132)]
TABLE = published.DOCS / "models.md"
COLUMNS = {"attention": "Attention", "loss": "Loss", "rms-norm": "RMSNorm", "rotary": "Rotary", "swiglu": "SwiGLU"}


def step(model_type, case, device):
    attention, kind, tokens = case
    model = tiny.model(model_type, attention).to(device)
    loss = tiny.loss_of(model, tiny.batch(kind, tokens=tokens))
    loss.backward()
    gradients = {name: value.grad.cpu() for name, value in model.named_parameters() if value.grad is not None}
    return loss.item(), gradients


def compare(model_type, expected, device):
    before, errors = common.outcomes(), []
    for case, result in expected.items():
        try:
            errors.append(error_between(step(model_type, case, device), result))
        except Exception as error:
            print(f"{model_type} {case} raised {error!r}", file=sys.stderr)
            errors.append(float("inf"))
    kernels = {}
    for (rule, reason), calls in (common.outcomes() - before).items():
        kernels.setdefault(rule, {})[reason] = calls
    return {"cases": len(errors), "error": max(errors, default=float("inf")), "kernels": kernels}


def is_fused(row, rule):
    return list(row["kernels"].get(rule, ())) == [""]


def summary(rows):
    fused = {title: sum(is_fused(row, rule) for row in rows.values()) for rule, title in COLUMNS.items()}
    both = sum(is_fused(row, "attention") and is_fused(row, "loss") for row in rows.values())
    errors = [row["error"] for row in rows.values()]
    return (
        f"{len(rows)} types, in {sum(row['cases'] for row in rows.values())} cases. "
        f"{sum(error > TOLERANCE for error in errors)} differ; the largest error is {max(errors):.1e}.\n"
        f"**{both} get both fused attention and the fused loss** in every call. "
        f"For each kernel: {', '.join(f'{title} {count}' for title, count in fused.items())}."
    )


def table(rows, command):
    reasons = {}

    def cell(counts):
        notes = ", ".join(str(reasons.setdefault(reason, len(reasons) + 1)) for reason in counts if reason)
        return "" if not counts else "yes" if not notes else f"{'part' if '' in counts else 'no'} ({notes})"

    lines = [f"| Type | {' | '.join(COLUMNS.values())} | Error |", "|---" * (len(COLUMNS) + 2) + "|"]
    for name, row in rows.items():
        cells = [cell(row["kernels"].get(rule, {})) for rule in COLUMNS]
        lines.append(f"| {name} | {' | '.join(cells)} | {row['error']:.0e} |")
    paragraphs = [
        "# Kernels for each model type",
        f"Generated with transformers {transformers.__version__} and torch {torch.__version__} by:",
        f"```sh\n{command}\n```",
        summary(rows),
        "[Testing](testing.md#the-sweeps) gives the method. An empty cell means that the type has no such layer, or, "
        "for\nattention, that it does not use the attention interface. A number is a reason for stock code:",
        "\n".join(f"{number}. {reason}" for reason, number in reasons.items()),
        "\n".join(lines),
    ]
    return "\n\n".join(paragraphs) + "\n"


def keeps_enough(rows, table=TABLE):
    def of(*rules):
        titles = [COLUMNS[rule] for rule in rules]
        here = {name: all(is_fused(row, rule) for rule in rules) for name, row in rows.items()}
        return published.keeps_enough(
            table, " and ".join(titles), lambda row: {row[t] for t in titles} == {"yes"}, here
        )

    return not published.is_newer(table) or [of("attention", "loss"), *map(of, COLUMNS)][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=list(tiny.TYPES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--recompute", help="a level of that setting. By default, these models are too small for it")
    parser.add_argument("--table", type=Path, help="a Markdown file to write")
    arguments = parser.parse_args()
    published.refuse_to_overwrite(parser, arguments.table)
    common.quietly()
    torch.set_num_threads(1)

    expected = {name: common.stock_results(name, CASES, step) for name in arguments.types}
    common.start(arguments.device, settings={"recompute": arguments.recompute} if arguments.recompute else None)
    if arguments.recompute:
        from autopatch.patches.memory import mlps

        mlps.FEWEST_TOKENS = 4  # or no MLP would run in tiles
    rows = {name: compare(name, expected.pop(name), arguments.device) for name in arguments.types}

    Path("sweep.json").write_text(json.dumps(rows, indent=1))
    if arguments.table:
        command = " ".join(["python tools/sweeps/kernels.py", *sys.argv[1:]])
        arguments.table.write_text(table(rows, command))
    ran = published.runnable(rows, TABLE)
    differing = {name: row["error"] for name, row in ran.items() if row["error"] > TOLERANCE}
    print(summary(ran), *(f"{name} differs by {error:.1e}" for name, error in differing.items()), sep="\n")
    return not keeps_enough(rows) or bool(differing)


if __name__ == "__main__":
    sys.exit(main())
