"""Options, variables and settings; the report; and the Python interface."""

import json
import os
import random

import pytest

from autopatch.table.options import Options
from support import rule, rule_file

F = "def f(): return 1\n"
SHOW = "import a; print(a.f())"
SETTINGS = """
    [[setting]]
    name = "toy.scale"
    default = 1
    [[setting]]
    name = "layers"
    default = ""
"""


def test_options_beat_variables_which_beat_the_file(project):
    project.rules(tail=SETTINGS + '    [settings]\n    toy.scale = 2\n    layers = "file"')
    code = "import autopatch; s = autopatch.status()['settings']; print(s['toy.scale'], s['layers'])"
    variables = {"AUTOPATCH_SET": "toy.scale=3,layers=0,1"}
    assert project.start("runner", "-c", code).words == ["2", "file"]
    assert project.start("runner", "-c", code, env=variables).words == ["3", "0,1"]
    assert project.start("runner", "--set", "toy.scale=4", "-c", code, env=variables).words == ["4", "0,1"]


def test_rule_file_may_hold_options(project):
    project.write({"a.py": F}).rules(rule("a.f"), tail='[settings]\ndisable = ["toy"]\nreport = "out/r.json"')
    assert project.autopatch("--rules", "rules.toml", "-c", SHOW).words == ["1"]
    assert project.report("out/r.json")["format"] == 1
    assert project.autopatch("--rules", "rules.toml", "--enable", "toy", "-c", SHOW).words == ["10"]


def test_choices_survive_the_environment(monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        values = {f"k{n}": "".join(rng.choices("ab,= .\\é", k=rng.randint(0, 8))) for n in range(rng.randint(1, 3))}
        options = Options(settings=values, rules=("/a b/é.toml", "/c,d.toml"), disable=("x*", "y"), strict=False)
        monkeypatch.setattr(os, "environ", options.as_environment())
        assert Options.from_environment() == options


def test_condition_on_a_setting(project):
    project.write({"a.py": F}).rules(rule("a.f", when={"toy.scale": 10}), tail=SETTINGS)
    assert project.run(SHOW).words == ["1"]
    assert project.entry()["reason"] == "needs the setting toy.scale = 10, and it is 1"
    assert project.run(SHOW, env={"AUTOPATCH_SET": "toy.scale=10"}).words == ["10"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "10"),
        (["--disable", "toy"], "1"),
        (["--disable", "t*"], "1"),
        (["--disable", "kernels*"], "10"),
        (["--enable", "toy.r2"], "11"),
        (["--enable", "toy"], "11"),
        (["--disable", "toy", "--enable", "toy.r2"], "2"),
        (["--enable", "toy", "--disable", "toy.r1"], "2"),
        (["--enable", "toy.r1", "--disable", "toy.r1"], "1"),
    ],
)
def test_enable_overrides_the_device_and_never_requires(project, flags, expected):
    project.write({"a.py": F}).rules(
        rule("a.f"),
        rule("a.f", wrap="fixes:plus_one", device=["npu"]),
        rule("a.f", requires={"python": "<3"}),
    )
    assert project.start("runner", "--device", "cpu", *flags, "-c", SHOW).words == [expected]


def test_report(project, mode):
    project.write({"a.py": F + "def g(): pass\n__version__ = '1.2'", "b.py": F})
    project.rules(rule("a.f"), rule("a.g"), rule("b.f"), rule("a.f", device=["npu"]))
    project.run("import a; a.f(); a.f()", mode, env={"AUTOPATCH_DEVICE": "cpu"}).ok()
    report = project.report()
    assert (report["format"], report["device"], report["versions"]["a"]) == (1, "cpu", "1.2")
    assert [tuple(entry.values()) for entry in report["rules"] if entry["id"].startswith("toy")] == [
        ("toy.r1", "a.f", "applied", "", 2),
        ("toy.r2", "a.g", "applied", "", 0),
        ("toy.r3", "b.f", "waiting", "b was never imported", 0),
        ("toy.r4", "a.f", "skipped", "for npu, and the device is cpu", 0),
    ]
    assert list(report["rules"][0]) == ["id", "target", "status", "reason", "calls"]


def test_report_that_cannot_be_written_loses_nothing(project):
    project.write({"a.py": F, "report.json": "earlier"}).rules(rule("a.f"))
    script = "import a, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); print('out'); sys.exit(3)"
    result = project.run(script)
    assert (result.status, result.out) == (3, "out\n") and "cannot write the report" in result.err
    assert [path.read_text() for path in project.folder.glob("report*")] == ["earlier"]


def test_report_is_not_overwritten_by_helpers_or_bystanders(project):
    project.write({"a.py": F}).rules(rule("a.f"))
    project.run("import a, subprocess, sys; a.f(); subprocess.run([sys.executable, '-c', 'import a'])").ok()
    project.run("pass").ok()
    assert project.entry()["calls"] == 1


def test_ranks_write_their_own_reports_and_their_parent_leaves_them(project):
    project.write({"a.py": F}).rules(rule("a.f"))
    script = """
        import a, os, subprocess, sys
        for rank in range(2):
            code = "import a" + "; a.f()" * (rank + 1)
            subprocess.run([sys.executable, "-c", code], env={**os.environ, "RANK": str(rank)})
    """
    assert project.run(script).ok().err.count("autopatch:") == 1
    reports = [project.report(name) for name in ("report.json", "report.1.json")]
    assert [(report["rank"], report["rules"][-1]["calls"]) for report in reports] == [(0, 1), (1, 2)]


@pytest.mark.parametrize("strict", [False, True])
def test_typo_in_a_package_name_is_told_at_exit(project, strict):
    project.write({"layers.py": F}).rules(rule("layres.f"))
    result = project.autopatch("--rules", "rules.toml", *["--strict"] * strict, "-c", "import layers")
    assert result.status == int(strict) and 'Did you mean "layers"' in result.err


def test_enabled_pack_that_never_runs_is_told_at_exit(project):
    project.write({"a.py": F}).rules(rule("a.f", device=[]))
    assert "none of its rules ran" in project.run("import a", env={"AUTOPATCH_ENABLE": "toy"}).ok().err
    assert "warning" not in project.run(SHOW, env={"AUTOPATCH_ENABLE": "toy"}).ok().err


def test_a_speed_rule_warns_and_leaves_the_stock_code(project):
    rules = rule_file(rule("a.f", wrap="fixes:broken"), rule("a.gone"), rule("a.g"))
    project.write({"a.py": F + "def g(): return 1", "r.toml": rules.replace("[pack]", "[pack]\nspeed_only = true")})
    code = "import autopatch; autopatch.activate(rules='r.toml', strict={}); import a; print(a.f(), a.g())"
    result = project.python("-c", code.format(False))
    assert result.words == ["1", "10"] and result.err.count("The stock code runs instead") == 2
    assert project.python("-c", code.format(True)).status == 1


def test_script_that_sets_its_options_in_python(project):
    project.write({"a.py": F}).rules(rule("a.f"))
    script = """
        import argparse, subprocess, sys, autopatch
        class Untouchable(list):
            __getitem__ = __iter__ = __len__ = __setitem__ = __delitem__ = None
        arguments, sys.argv = sys.argv, Untouchable()
        autopatch.activate(device="cpu", rules=["rules.toml"], strict=True)
        import a
        sys.argv = arguments
        parser = argparse.ArgumentParser(); parser.add_argument("--device")
        print(parser.parse_args().device, autopatch.status()["device"], a.f(), flush=True)
        subprocess.run([sys.executable, "-c", "import a; print(a.f())"])
    """
    project.write({"main.py": script})
    assert project.python("main.py", "--device", "theirs").words == ["theirs", "cpu", "10", "10"]


def test_activate_under_the_runner_adds_to_it(project):
    project.write({"a.py": F, "more.toml": rule_file(rule("a.f", wrap="fixes:plus_one"), pack="more")})
    project.rules(rule("a.f"))
    script = (
        "import a, autopatch; autopatch.activate(); print(a.f()); autopatch.activate(rules='more.toml'); print(a.f())"
    )
    assert project.run(script, "runner").words == ["10", "11"]


def test_register_and_original(project):
    project.write({"a.py": F + "class C:\n    @classmethod\n    def c(cls): return cls.__name__\nN = 1"})
    script = """
        import autopatch, fixes
        print(autopatch.register("a.f", wrap=fixes.times_ten, id="ten"))
        import a
        from a import f as alias
        autopatch.register("a.f", replace="fixes:seven")
        autopatch.register("a.C.c", replace=lambda cls: "new")
        autopatch.register("a.N", replace=None)
        print(alias(), a.C.c(), a.N)
        print(autopatch.original("a.f")(), autopatch.original("a:C.c")(), autopatch.original("a.N"))
        print(autopatch.original("colorsys.ONE_SIXTH") == 1 / 6)
    """
    assert project.plain(script).words == ["registered.ten", "70", "new", "None", "1", "C", "1", "True"]


def test_failed_call_raises_and_changes_nothing(project):
    project.write({"a.py": F + "def g(): return 1"}).rules(rule("a.g"), rule("a.gone"))
    script = """
        import a, autopatch, fixes, json
        def refused(function, *args, **kwargs):
            try: function(*args, **kwargs)
            except autopatch.AutopatchError as error: print(json.dumps([str(error), a.f(), a.g()]))
        refused(autopatch.activate, rules="rules.toml")
        autopatch.register("a.f", replace=fixes.seven)
        refused(autopatch.activate, rules="rules.toml")
        refused(autopatch.activate, device="tpu")
        refused(autopatch.register, "a.f", replace=fixes.eight)
        refused(autopatch.register, "a.f", wrap=fixes.broken)
        refused(autopatch.register, "a.f", wrap=5)
        refused(autopatch.original, "a.ff")
        autopatch.register("a.f", wrap=fixes.times_ten)
        print(json.dumps(["", a.f(), a.g()]))
    """
    results = [json.loads(line) for line in project.plain(script).ok().out.splitlines()]
    expected = [
        "gone",
        "gone",
        "tpu",
        "both replace",
        "no good",
        "must be a function",
        'Did you mean "f"',
        "",
    ]
    assert all(text in message for text, (message, _, _) in zip(expected, results, strict=True))
    assert [values for _, *values in results] == [[1, 1], *[[7, 1]] * 6, [70, 1]]
