"""Seeded property test: any import graph, order and rule set gives what a plain formula says."""

import json
import random

import pytest

from support import rule

CAPTURES = [
    "from {source} import f as alias{n}\nUSES.append(({source!r}, lambda: alias{n}()))",
    "import {source}\ntable{n} = {{'f': {source}.f}}\nUSES.append(({source!r}, lambda: table{n}['f']()))",
    "import {source}\nUSES.append(({source!r}, lambda g={source}.f: g()))",
    "import {source}\nUSES.append(({source!r}, functools.partial({source}.f)))",
    "import {source}\nUSES.append(({source!r}, {source}.f))",
    "import {source}\nclass C{n}: g = staticmethod({source}.f)\nUSES.append(({source!r}, lambda: C{n}.g()))",
]
WRAPS = {"fixes:times_ten": lambda x: x * 10, "fixes:plus_one": lambda x: x + 1}

SCRIPT = """
import importlib, json, sys, autopatch
def values():
    return [[source, use()] for name in sorted(modules) for source, use in sys.modules[name].USES]
steps = sys.argv[1:]
modules = [step for step in steps if step != "activate"]
for step in steps:
    if step == "activate":
        autopatch.activate(rules="rules.toml", strict=True, device="cpu")
    else:
        importlib.import_module(step)
patched = values()
rules = [entry for entry in autopatch.status()["rules"] if entry["id"].startswith("toy")]
autopatch.deactivate()
print(json.dumps([patched, rules, values()]))
"""


def random_project(project, rng):
    stock = {f"m{n}": 100 + n for n in range(rng.randint(2, 6))}
    names = {module: [f"{module}.f"] for module in stock}
    for module, value in stock.items():
        lines = [f"import functools\ndef f(): return {value}\nUSES = [({module!r}, lambda: f())]"]
        for n in range(rng.randint(0, 4)):  # any module may import any other, so cycles are common
            source, capture = rng.choice(list(stock)), rng.choice(CAPTURES)
            lines.append(capture.format(source=source, n=n))
            if capture is CAPTURES[0]:
                names[source].append(f"{module}.alias{n}")
        project.write({f"{module}.py": "\n".join(lines)})

    rules, expected = [], dict(stock)
    for module in stock:
        rules += [
            (module, rule(rng.choice(names[module]), wrap=wrap))
            for wrap in rng.choices(list(WRAPS), k=rng.randint(0, 3))
        ]
        if rng.random() < 0.4:
            rules.append((module, rule(rng.choice(names[module]), replace="fixes:seven")))
            expected[module] = 7
    rng.shuffle(rules)
    for module, fields in rules:
        if "wrap" in fields:
            expected[module] = WRAPS[fields["wrap"]](expected[module])
    project.rules(*(fields for _, fields in rules)).write({"main.py": SCRIPT})
    return stock, expected


@pytest.mark.parametrize("seed", range(25))
def test_any_order_gives_the_same_numbers_and_report(project, seed):
    rng = random.Random(seed)
    stock, expected = random_project(project, rng)
    reports = []
    for position in (0, rng.randint(1, len(stock) - 1), len(stock)):
        steps = rng.sample(list(stock), len(stock))
        steps.insert(position, "activate")
        patched, report, undone = json.loads(project.python("main.py", *steps).ok().out)
        assert patched == [[source, expected[source]] for source, _ in patched], steps
        assert undone == [[source, stock[source]] for source, _ in undone], steps
        assert all(entry["status"] == "applied" and entry["calls"] for entry in report)
        reports.append(report)
    assert reports[0] == reports[1] == reports[2]
