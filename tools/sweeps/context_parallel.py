"""Loss and gradients of a tiny model of each causal-LM type, split over the ranks and stock on one.

    torchrun --nproc-per-node 2 tools/sweeps/context_parallel.py [--device DEVICE] [--table FILE] [TYPE ...]

Writes split_sweep.json, and exits 1 if a type neither matches nor is refused. On an older transformers than that
of docs/context-parallel-models.md, it prints what share of that table's split types are split, and exits 1 below 90%.
"""

import argparse
import json
import os
import re
import sys
from collections import Counter
from datetime import timedelta
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # or kernels.py would hide the package of that name

import torch
import torch.distributed as dist
import transformers

import autopatch
from autopatch.parallel import work
from autopatch.patches.transformers import versions
from sweeps import common, published, tiny

# Attention, batch and tokens. "recomputed" is right-padded, with checkpointing and the routers' loss.
CASES = [
    (None, "plain", 40),
    (None, "left", 41),
    ("eager", "left", 41),
    ("eager", "packed", 133),
    (None, "recomputed", 64),
]
VARIANT = (None, "variant", 64)  # a plain batch for the second model of a type that needs one
SPLIT = ("matches", "partly")  # "partly" matches too, with some parts run whole
FINE = (*SPLIT, "whole", "refused")  # "whole" matches with nothing split
RULE = "context-parallel-transformers.split"
TABLE = published.DOCS / "context-parallel-models.md"


def step(model_type, case, device):
    attention, kind, tokens = case
    model = tiny.model(model_type, attention, **tiny.VARIANTS[model_type] if case == VARIANT else {}).to(device)
    inputs = tiny.batch("right" if kind == "recomputed" else kind, tokens=tokens)
    if kind == "recomputed":
        model.gradient_checkpointing_enable()
        if hasattr(model.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = True
    loss = tiny.loss_of(model, inputs)
    loss.backward()
    return loss.item(), {name: value.grad.cpu() for name, value in model.named_parameters() if value.grad is not None}


def cases_of(model_type):
    return CASES + [VARIANT] * (model_type in tiny.VARIANTS)


def lacking_kinds(model_type, cases):
    settings = [{}, tiny.VARIANTS[model_type]] if VARIANT in cases else [{}]
    return sorted(set.intersection(*(set(tiny.lacking_kinds(tiny.model(model_type, **one))) for one in settings)))


def calls_in(report):
    """By class, and by the reason not to split it."""
    entries = [entry for entry in report["layers"] if entry["rule"] == RULE]
    return Counter({(x["layer"], why): n for x in entries for why, n in {"": x["fused"], **x["stock"]}.items()})


def compare(model_type, cases, expected, device):
    """``expected`` is empty on all ranks but one."""
    errors, refusals, shares, is_always_split = [], set(), [], True
    split, whole, unsplit = set(), {}, {}
    for case in cases:
        before = autopatch.status()
        try:
            found = step(model_type, case, device)
            errors.append(common.error_between(found, expected[case]) if expected else 0.0)
        except autopatch.AutopatchError as error:
            refusals.add(re.sub(r"(?s).*model type .*?: ([^(\n]*\w).*", r"\1", str(error)))
            continue
        except Exception as error:
            print(f"{model_type} {case} raised {error!r}", file=sys.stderr)
            errors.append(float("inf"))
            continue
        report = autopatch.status()
        measured = [entry for entry in report["whole"] if entry not in before["whole"]]
        calls = calls_in(report) - calls_in(before)
        split |= (here := {name for name, why in calls if not why})
        is_more_than_a_norm = any("Norm" not in name or name.endswith("Layer") for name in here)
        is_always_split &= is_more_than_a_norm and all(entry["flops"] < 1 for entry in measured)
        shares += [entry["share"] for entry in measured]
        whole = {part["part"]: part["why"] for entry in measured for part in work.main_parts(entry)} | whole
        unsplit |= {name: why for name, why in calls if why}
    whole = whole or unsplit
    error = max(errors, default=0.0 if refusals else float("inf"))
    verdict = "refused" if refusals else "whole" if not is_always_split else "partly" if whole else "matches"
    if verdict in SPLIT and expected and (lacking := lacking_kinds(model_type, cases)):
        verdict, refusals = "untested", {f"its tiny configuration has no {' or '.join(lacking)}"}
    return {
        "verdict": verdict if error <= common.TOLERANCE else "WRONG",
        "cases": len(errors),
        "error": error,
        "causes": sorted(refusals or set(whole.values())),
        "split": sorted(split),
        "whole": whole,
        "share": max(shares, default=0.0),
    }


def summary(rows):
    of = {verdict: [row for row in rows.values() if row["verdict"] == verdict] for verdict in FINE}
    split = of["matches"] + of["partly"]
    return (
        f"{len(rows)} types: **{len(split)} are split and match stock**, in {sum(row['cases'] for row in split)} cases "
        f"with a largest error of {max((row['error'] for row in split), default=0):.1e}. In {len(of['matches'])} of "
        f"them all layers are split, and in {len(of['partly'])} some parts run whole on every rank. "
        f"Another {len(of['whole'])} match with nothing split, {len(of['refused'])} are refused, and "
        f"{len(rows) - sum(map(len, of.values()))} do none of these."
    )


def cells(row):
    """What is split, and what runs whole."""
    if row["verdict"] == "matches":
        return "all layers", ""
    if row["verdict"] not in ("partly", "whole"):
        return "", "; ".join(row["causes"])
    parts = "; ".join(f"{part}: {why}" for part, why in row["whole"].items())
    return ", ".join(row["split"]), f"{row['share']:.0%}. " * bool(row["share"]) + parts


def table(rows, command):
    def lines(is_split):
        chosen = {name: row for name, row in rows.items() if (row["verdict"] in SPLIT) == is_split}
        return [
            f"| {name} | {x['verdict']} | {x['error']:.0e} | {' | '.join(cells(x))} |" for name, x in chosen.items()
        ]

    titles = ["| Type | Result | Error | Split | Whole on every rank |", "|---|---|---|---|---|"]
    paragraphs = [
        "# Context parallelism for each model type",
        f"Generated with transformers {transformers.__version__} and torch {torch.__version__} by:",
        f"```sh\n{command}\n```",
        summary(rows),
        "[Testing](testing.md#the-sweeps) gives the method. A percentage is the share of the layers' work that runs "
        "whole, at most, in the tiny model on up to 133 tokens. It differs at real sizes, and "
        "[each run reports its own](context-parallel.md).",
        "## Types that are split",
        "\n".join(titles + lines(True)),
        *["## Types that are not split", "\n".join(titles + lines(False))] * bool(lines(False)),
    ]
    return "\n\n".join(paragraphs) + "\n"


def from_all_ranks(own):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    return {name: value for part in parts for name, value in part.items()}


def is_gathered_by_design(model_type, row):
    """Before transformers 5.20, a hybrid's mixers run whole. Each of them has a short convolution."""
    if not versions.is_before(5, 20) or row["verdict"] != "partly":
        return False
    return any(isinstance(part, torch.nn.Conv1d) for part in tiny.model(model_type).modules())


def keeps_enough(rows, table=TABLE):
    here = {name: row["verdict"] == "matches" for name, row in rows.items() if not is_gathered_by_design(name, row)}
    return not published.is_newer(table) or published.keeps_enough(
        table, "Split", lambda row: row["Result"] == "matches", here
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=list(tiny.TYPES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--table", type=Path, help="a Markdown file to write")
    arguments = parser.parse_args()
    published.refuse_to_overwrite(parser, arguments.table)
    common.quietly()
    rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))

    expected = {name: common.stock_results(name, cases_of(name), step) for name in arguments.types[rank::size]}
    common.start(arguments.device, cp=size)
    dist.init_process_group("nccl", timeout=timedelta(minutes=10))
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    cases = from_all_ranks({name: list(results) for name, results in expected.items()})
    rows = {name: compare(name, cases[name], expected.get(name), arguments.device) for name in arguments.types}
    judged = from_all_ranks({name: rows[name] for name in expected})
    rows = {name: judged[name] for name in arguments.types}
    dist.destroy_process_group()

    ran = published.runnable(rows, TABLE)
    failed = {name: row for name, row in ran.items() if row["verdict"] not in FINE}
    if rank == 0:
        Path("split_sweep.json").write_text(json.dumps(rows, indent=1))
        if arguments.table:
            script = "tools/sweeps/context_parallel.py"
            arguments.table.write_text(
                table(rows, " ".join([f"torchrun --nproc-per-node {size}", script, *sys.argv[1:]]))
            )
        print(summary(ran), *(f"{name}: {row}" for name, row in failed.items()), sep="\n")
        return not keeps_enough(rows) or bool(failed)
    return False


if __name__ == "__main__":
    sys.exit(main())
