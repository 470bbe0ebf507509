"""Loss and gradients of a tiny model of each causal-LM type, with the kernels on a device and without on the CPU.

    python sweep.py [--device DEVICE] [--table FILE] [TYPE ...]

Writes sweep.json, and exits 1 if a type differs or cannot be built. On an older transformers than that of
docs/models.md, it prints what share of that table's fused types are fused, and exits 1 below 90%.
"""

import argparse
import json
import sys
from pathlib import Path

import beside_stock
import published
import tiny
import torch
import transformers

CASES = [(None, "plain", 40), (None, "left", 40), ("eager", "left", 40), ("eager", "packed", 132)]
TOLERANCE = 1e-4
TABLE = published.DOCS / "models.md"
COLUMNS = {"attention": "Attention", "loss": "Loss", "rms-norm": "RMSNorm", "rotary": "Rotary", "swiglu": "SwiGLU"}


def step(model_type, case, device):
    attention, kind, tokens = case
    model = tiny.model(model_type, attention).to(device)
    loss = tiny.loss_of(model, tiny.batch(kind, tokens=tokens))
    loss.backward()
    gradients = {name: value.grad.cpu() for name, value in model.named_parameters() if value.grad is not None}
    return loss.item(), gradients


def error_between(found, expected):
    """The largest relative error. A gradient that is zero but for rounding is measured against the others."""
    (loss, gradients), (exact_loss, exact) = found, expected
    if gradients.keys() != exact.keys():
        return float("inf")
    floor = 1e-2 * max(value.norm() for value in exact.values())
    errors = [(gradients[name] - value).norm() / value.norm().clamp(min=floor) for name, value in exact.items()]
    return torch.tensor([abs(loss / exact_loss - 1), *errors]).max().nan_to_num(float("inf")).item()


def stock_results(model_type, cases=CASES, step=step):
    """Only the cases that stock can run: some types take no positions, or give NaN for left padding."""
    results, failure = {}, None
    for case in cases:
        try:
            result = step(model_type, case, "cpu")
        except Exception as error:
            failure = error
            continue
        if error_between(result, result) == 0:
            results[case] = result
    if not results:
        print(f"{model_type} cannot be built: {failure!r}", file=sys.stderr)
    return results


def compare(model_type, expected, device):
    before, errors = beside_stock.outcomes(), []
    for case, result in expected.items():
        try:
            errors.append(error_between(step(model_type, case, device), result))
        except Exception as error:
            print(f"{model_type} {case} raised {error!r}", file=sys.stderr)
            errors.append(float("inf"))
    kernels = {}
    for (rule, reason), calls in (beside_stock.outcomes() - before).items():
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
    parser.add_argument("--table", type=Path, help="a Markdown file to write")
    arguments = parser.parse_args()
    published.refuse_to_overwrite(parser, arguments.table)
    beside_stock.quietly()
    torch.set_num_threads(1)

    expected = {name: stock_results(name) for name in arguments.types}
    beside_stock.start(arguments.device)
    rows = {name: compare(name, expected.pop(name), arguments.device) for name in arguments.types}

    Path("sweep.json").write_text(json.dumps(rows, indent=1))
    if arguments.table:
        command = " ".join(["python tests/patches/transformers/scripts/sweep.py", *sys.argv[1:]])
        arguments.table.write_text(table(rows, command))
    ran = published.runnable(rows, TABLE)
    differing = {name: row["error"] for name, row in ran.items() if row["error"] > TOLERANCE}
    print(summary(ran), *(f"{name} differs by {error:.1e}" for name, error in differing.items()), sep="\n")
    return not keeps_enough(rows) or bool(differing)


if __name__ == "__main__":
    sys.exit(main())
