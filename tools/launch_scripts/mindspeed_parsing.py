"""Counts the pretraining scripts of MindSpeed and MindSpeed-LLM that get through argument parsing, and says why not."""

from __future__ import annotations

import hashlib
import json
import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from launch_scripts import page
from launch_scripts.mindspeed_scripts import Script
from launch_scripts.runner import HERE, Job, Runner

TARGET = 0.8


@dataclass(frozen=True)
class Row:
    name: str
    refusal: str | None
    objection: str | None  # of Megatron's own, to arguments that were parsed


def section(scripts: list[Script], runner: Runner, versions: str) -> page.Section:
    rows = _rows(scripts, runner)
    parsed = [row for row in rows if not row.refusal]
    valid = [row for row in parsed if not row.objection]
    summary = (
        f"{len(parsed)} of {len(rows)} pretraining scripts get through argument parsing with no refusal "
        f"({len(parsed) / len(rows):.1%}), and {len(valid)} also pass Megatron's own checks "
        f"({len(valid) / len(rows):.1%})."
    )
    counts = [Counter("/".join(row.name.split("/")[:2]) for row in group) for group in (rows, parsed, valid)]
    folders = ((f"`{folder}`", *(count[folder] for count in counts)) for folder in sorted(counts[0]))
    body = f"The scripts are those of {versions}.\n\n"
    body += page.table(("Folder", "Scripts", "Parsed", "Pass Megatron's checks"), folders)
    if len(parsed) < len(rows):
        body += "\nA script that is refused for several causes is counted under each.\n\n"
        body += _by_cause("Refused", {row.name: causes(row.refusal) for row in rows if row.refusal})
    if objections := {row.name: [_cut(row.objection)] for row in parsed if row.objection}:
        body += "\n" + _by_cause("Stopped by Megatron's checks", objections)
    return page.Section("mindspeed parsing", summary, body, len(parsed) >= TARGET * len(rows))


def _rows(scripts: list[Script], runner: Runner) -> list[Row]:
    text = json.dumps([(job.arguments(), job.ranks, job.variables) for script in scripts for job in script.jobs])
    # The run ends well whatever it finds, so its name keeps that of older code from being reused.
    file = runner.results / f"jobs-{hashlib.sha256((text + runner.code).encode()).hexdigest()[:12]}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    outcome = runner.run(Job(str(HERE / "parse_jobs.py"), {"--jobs": [str(file)]}))
    if outcome.error:
        sys.exit(f"The scripts could not be parsed: {outcome.error}\nSee {outcome.folder}/log.")
    results, rows = iter(json.loads(Path(outcome.folder, "parsed.json").read_text())), []
    for script in scripts:
        errors = [next(results) for _ in script.jobs]
        refusal, objection = (next((pair[kind] for pair in errors if pair[kind]), None) for kind in (0, 1))
        rows.append(Row(script.name, script.fault or refusal, objection))
        if error := rows[-1].refusal or objection:
            print(f"{script.name}: {error}", flush=True)
    return rows


def causes(error: str) -> list[str]:
    """autopatch's refusals have an indented line for each cause. Values are left out, so that equal causes meet."""
    found = []
    for line in re.findall(r"(?m)^  (--.*)", error):
        given, _, why = line.partition(": ")
        flag = re.match(r"--[\w-]+", given)
        found.append(f"`{flag[0]}`: {why}" if why and flag else line)
    return found or [_cut(error)]


def _cut(error: str) -> str:
    return " ".join(error.split())[:200]


def _by_cause(title: str, causes_of: dict[str, list[str]]) -> str:
    scripts = defaultdict(list)
    for name, found in causes_of.items():
        for cause in dict.fromkeys(found):
            scripts[cause].append(Path(name).name)
    ordered = sorted(scripts.items(), key=lambda item: (-len(item[1]), item[0]))
    return page.table((title, "Scripts", "Such as"), ((cause, len(names), f"`{names[0]}`") for cause, names in ordered))
