"""A rule on code that it was not tested on, and warnings that only some ranks have."""

import shutil
import sys

import pytest

from autopatch.engine import fingerprints
from support import ROOT, execute, rule

SCALE, HELPER = "def scale(x):\n    return x * 2\n", "def shift(x):\n    return x + 1\n"
SCRIPT = "import lib; print(lib.scale(1)); import helper; print(lib.scale(1))"


@pytest.fixture
def toy(project):
    relies_on = {"lib:scale": [fingerprints.of_source(SCALE)], "helper:shift": [fingerprints.of_source(HELPER)]}
    return project.write({"lib.py": SCALE, "helper.py": HELPER}).rules(rule("lib.scale", relies_on=relies_on))


def test_a_rule_on_the_code_that_it_was_tested_on_is_silent(toy):
    assert toy.run(SCRIPT, env={"AUTOPATCH_STRICT": 1}).words == ["20", "20"]
    assert toy.report()["warnings"] == []


@pytest.mark.parametrize(
    ("file", "source", "cause", "printed"),
    [
        ("lib.py", SCALE.replace("x * 2", "x + x"), "lib:scale, which has changed", []),
        ("helper.py", HELPER.replace("1", "2"), "helper:shift, which has changed", ["20"]),
        ("helper.py", "", "helper:shift, which is gone", ["20"]),
        ("helper.py", "shift = len", "helper:shift, whose source cannot be read", ["20"]),
    ],
)
def test_other_code_is_a_warning_as_it_loads_and_an_error_under_strict(toy, file, source, cause, printed):
    result = toy.write({file: source}).run(SCRIPT)
    assert result.words == ["20", "20"] and result.err.count(cause) == 1 and '"toy.r1"' in result.err
    assert cause in toy.report()["warnings"][0]
    strict = toy.run(SCRIPT, env={"AUTOPATCH_STRICT": 1})
    assert (strict.status, strict.out.split()) == (1, printed) and cause in strict.err


def test_a_speed_rule_steps_aside_unless_it_is_enabled(toy):
    text = (toy.folder / "rules.toml").read_text().replace("[pack]", "[pack]\nspeed_only = true")
    toy.write({"rules.toml": text, "helper.py": HELPER.replace("1", "2"), "main.py": SCRIPT})

    def run(*options):
        return toy.autopatch("--rules=rules.toml", "--report=report.json", *options, "main.py")

    result = run()
    assert result.words == ["20", "2"] and "The stock code runs instead" in result.err
    assert toy.entry("toy.r1")["status"] == "skipped"
    result = run("--enable=toy.r1")
    assert result.words == ["20", "20"] and "may give wrong results" in result.err
    toy.write({"lib.py": SCALE.replace("2", "3")})
    assert run().words == ["3", "3"]


@pytest.mark.needs("torch")
def test_a_warning_comes_from_any_rank_and_once(toy):
    script = """
        import os, lib
        if os.environ["RANK"] == "1":
            import helper
    """
    toy.write({"lib.py": SCALE.replace("2", "3"), "helper.py": ""})
    said = toy.run(script, ranks=2).ok().err
    assert said.count("lib:scale") == said.count("helper:shift") == 1 and "(rank 1)" in said
    assert [len(toy.report(name)["warnings"]) for name in ("report.json", "report.1.json")] == [1, 2]


def test_a_checkout_that_pythonpath_cannot_hold_is_an_error(project):
    folder = project.folder / "a:b"
    for name in ("autopatch", "rules", "sitecustomize_example"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    result = execute([sys.executable, "-m", "autopatch", "exec", "--", "true"], folder)
    assert result.status == 2 and 'a path with ":"' in result.err


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[ {} ]]", "x = {{ y = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", '"a.b" ', " 'a'"])
def test_a_huge_dotted_key_is_refused_before_it_is_parsed(project, form, part):
    project.write({"huge.toml": "format = 1\n" + form.format(".".join([part] * 60_000)), "main.py": ""})
    result = project.autopatch("--rules=huge.toml", "main.py", timeout=30)
    assert result.status == 2 and "line 2 has a key with more than 100 dotted parts" in result.err
