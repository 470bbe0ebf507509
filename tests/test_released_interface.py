"""What version 0.1.0 (commit ae99a1b) gave its users still holds. Names may be added, and none may go."""

import inspect
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import autopatch
from autopatch.mindspeed import MindSpeedPatchesManager
from forks import Interpreter
from support import ROOT, rule

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RELEASED = Path(__file__).parent / "released"
NAMES = tomllib.loads((RELEASED / "names.toml").read_text())
ABSENT = object()  # a default that is no part of the interface


class Functions:
    def activate(
        *, device=None, rules=None, enable=None, disable=None, cp=None, settings=None, report=None, strict=None,
        check=None, log=None,
    ): ...  # fmt: skip
    def deactivate(): ...
    def on_cpu(function): ...
    def original(target): ...
    def register(
        target, *, wrap=ABSENT, replace=ABSENT, add=ABSENT, after_import=ABSENT, id=None, pack="registered",
        requires=None, device=None, when=None, optional=False, override=False, aliases=True, check=False, why="",
    ): ...  # fmt: skip
    def status(): ...


class Manager:
    def register_patch(orig_func_name, new_func=None, force_patch=False, create_dummy=False): ...
    def apply_patches(): ...
    def remove_patches(): ...
    def remove_wrappers(orig_func_name, wrappers_name, remove_check=True): ...


FUNCTIONS = [
    pytest.param(getattr(released, name), owner, id=name)
    for released, owner in ((Functions, autopatch), (Manager, MindSpeedPatchesManager))
    for name in vars(released)
    if not name.startswith("_")
]
COMMANDS = ["exec", "doctor", "verify", "list", "explain", "path"]
FLAGS = {
    "list": [
        "--device=cpu", "--rules=rules.toml", "--enable=toy", "--disable=toy", "--cp=2", "--context-parallel-size=2",
        "--set=recompute_norm=1", "--report=report.json", "--strict", "--check", "-v", "--verbose", "-q", "--quiet",
        "--version", "-h", "--help",
    ],
    "doctor": ["--json"],
    "verify": ["--steps=1", "--nproc-per-node=1", "--keep=toy"],
}  # fmt: skip
SHOW = "import autopatch, a; print(f'f is {a.f()}.', autopatch.status())"
# variable: (its value, what the run then prints)
VARIABLES = {
    "AUTOPATCH": ("0", "f is 1."),
    "AUTOPATCH_DEVICE": ("nowhere", 'unknown device "nowhere"'),
    "AUTOPATCH_RULES": ("absent.toml", "absent.toml"),
    "AUTOPATCH_ENABLE": ("toy.r2", "f is 11."),
    "AUTOPATCH_DISABLE": ("toy.r1", "f is 1."),
    "AUTOPATCH_CP": ("2", "'cp': 2"),
    "AUTOPATCH_SET": ("recompute_norm=1", "'recompute_norm': True"),
    "AUTOPATCH_REPORT": ("fixes.py/report.json", "cannot write the report"),
    "AUTOPATCH_STRICT": ("perhaps", "AUTOPATCH_STRICT"),
    "AUTOPATCH_CHECK": ("1", "--check compared nothing"),
    "AUTOPATCH_LOG": ("verbose", "applied toy.r1"),
}
REPORT = {
    "format": int, "device": str, "rank": int | None, "versions": dict, "cp": int, "settings": dict,
    "rules": [{"id": str, "target": str, "status": str, "reason": str, "calls": int | None}],
    "layers": [{"rule": str, "layer": str, "fused": int, "stock": dict}],
    "fallbacks": [{"operator": str, "reason": str, "calls": int}],
    "checks": [
        {
            "rule": str, "calls": int, "with_gradients": int, "error": float, "tolerance": float, "mismatch": str,
            "unchecked": dict,
        }
    ],
}  # fmt: skip
DOCTOR = {
    "format": int, "ok": bool, "device": str, "versions": dict,
    "findings": [{"level": str, "subject": str, "problem": str, "advice": str}],
    "rules": [{"id": str, "target": str, "status": str, "reason": str, "fingerprints": dict}],
}  # fmt: skip
LIBRARY = """
    def wrapped(): return 1
    def replaced(): return 1
    def enabled(): return 1
    def disabled(): return 1
    class Class:
        def method(self): return 1
    TABLE = {"key": lambda: 1}
"""


def assert_has_shape(found, shape, place="the whole"):
    if isinstance(shape, dict):
        assert shape.keys() <= found.keys(), place
        for key in shape:
            assert_has_shape(found[key], shape[key], key)
    elif isinstance(shape, list):
        assert type(found) is list and found, place
        for entry in found:
            assert_has_shape(entry, shape[0], place)
    else:
        assert isinstance(found, shape), place


@pytest.fixture
def toy(project):
    return project.write({"a.py": "def f(): return 1"}).rules(
        rule("a.f"), rule("a.f", wrap="fixes:plus_one", device=[])
    )


@pytest.fixture
def every_key(project):
    shutil.copy(RELEASED / "every_key.toml", project.folder)
    hooks = "def mark(module): module.is_marked = True"
    return project.write({"lib.py": LIBRARY, "hooks.py": hooks, "never_imported.py": "def f(): pass"})


@pytest.mark.parametrize(("released", "owner"), FUNCTIONS)
def test_a_function_takes_the_calls_that_it_took(released, owner):
    old, new = (inspect.signature(one).parameters for one in (released, getattr(owner, released.__name__)))
    positional = [name for name in old if old[name].kind == inspect.Parameter.POSITIONAL_OR_KEYWORD]
    assert list(new)[: len(positional)] == positional
    for name, parameter in old.items():
        assert new[name].kind == parameter.kind
        assert parameter.default in (ABSENT, new[name].default), name
    required = [{name for name in one if one[name].default is inspect.Parameter.empty} for one in (old, new)]
    assert required[1] <= required[0]


def test_the_other_public_names():
    assert {"AutopatchError", *(name for name in vars(Functions) if name[0] != "_")} <= set(autopatch.__all__)
    assert issubclass(autopatch.AutopatchError, RuntimeError) and isinstance(autopatch.__version__, str)
    assert isinstance(MindSpeedPatchesManager.patches_info, dict)
    assert "autopatch" in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]


@pytest.mark.parametrize("command", COMMANDS)
def test_command(project, command):
    """A word that is no command would be taken for a script, and get --help for itself."""
    assert f"autopatch {command}" in project.autopatch(command, "--help").ok().out


@pytest.mark.parametrize(("command", "flag"), [(command, flag) for command in FLAGS for flag in FLAGS[command]])
def test_flag(toy, command, flag):
    toy.autopatch(command, flag, "--help", env={"AUTOPATCH_RULES": "rules.toml"}).ok()  # an unknown one is an error


@pytest.mark.parametrize("variable", VARIABLES)
def test_variable(toy, variable):
    value, words = VARIABLES[variable]
    results = toy.run(SHOW), toy.run(SHOW, env={variable: value})
    assert [words in one.out + one.err for one in results] == [False, True], results[1]


def test_packs_rules_and_settings(project):
    lines = [line.split() for line in project.autopatch("list", "--device=cpu").ok().out.splitlines() if line]
    packs, rules = {words[0] for words in lines}, {words[1] for words in lines if words[0] in ("on", "off")}
    assert NAMES["packs"].keys() - packs == set()
    assert {f"{pack}.{name}" for pack, names in NAMES["packs"].items() for name in names} - rules == set()
    settings = json.loads(project.run("import autopatch, json; print(json.dumps(autopatch.status()['settings']))").out)
    assert {name: settings.get(name) for name in NAMES["settings"]} == NAMES["settings"]


def test_a_rule_file_of_format_1(every_key):
    script = """
        import lib
        print(lib.wrapped(), lib.Class().method(), lib.TABLE["key"](), lib.replaced(), lib.added(), lib.is_marked)
        print(lib.enabled(), lib.disabled())
    """
    result = every_key.write({"main.py": script}).autopatch("--rules=every_key.toml", "main.py")
    assert (result.words, result.err) == (["10", "2", "2", "8", "7", "True", "10", "1"], "")
    entries = every_key.report("from_the_file.json")["rules"]
    statuses = {entry["id"].partition(".")[2]: entry["status"] for entry in entries if "released" in entry["id"]}
    assert statuses == {
        **dict.fromkeys(["wrapped", "several.method", "several.key", "overriding", "added", "after"], "applied"),
        **dict.fromkeys(["overridden", "absent", "disabled"], "skipped"),
        "enabled": "applied",
        "waiting": "waiting",
    }


def test_a_report_of_format_1(project, fake_npu):
    script = """
        import llama
        llama.train(llama.build(head_dim=6).half(), 1)  # a head that the rotary operator does not take
    """
    project.write({"main.py": script}).fork(Interpreter(fake_npu, ("--check",)), "main.py").ok()
    assert_has_shape(project.report(), REPORT)
    assert project.report()["format"] == 1


def test_doctors_json_of_format_1(every_key):
    every_key.rules(rule("lib.misspelt"))
    options = ["--rules=every_key.toml", "--rules=rules.toml", "--disable=device*,megatron*,kernels*,context*,compat*"]
    result = every_key.autopatch("doctor", "--json", *options)
    assert_has_shape(report := json.loads(result.out), DOCTOR)
    assert (result.status, report["format"], report["ok"]) == (1, 1, False)
    said = {item["subject"]: item["level"] for item in report["findings"]}
    assert said["toy.r1"] == "fault" and "released.wrapped" not in said  # whose fingerprint is still the same
    statuses = {entry["id"]: entry["status"] for entry in report["rules"]}
    assert [statuses[name] for name in ("released.wrapped", "toy.r1")] == ["fits", "misfit"]


@pytest.mark.parametrize("has_rules", [False, True])
def test_a_copy_of_the_released_sitecustomize(project, has_rules):
    """Images have it among their packages. With no option, the engine starts only as a watched package loads."""
    project.write({"site/sitecustomize.py": (RELEASED / "sitecustomize.py").read_text(), "a.py": "def f(): return 1"})
    project.rules(rule("a.f"))
    variables = {"PYTHONPATH": os.pathsep.join(["site", str(ROOT)]), "AUTOPATCH_RULES": "rules.toml" * has_rules}
    script = "import a; print(a.f())" if has_rules else "import torch; print(torch.ones(1).cuda().is_cuda)"
    assert project.plain(script, env=variables).words == ["10" if has_rules else "True"]
