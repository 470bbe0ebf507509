"""Bad rule files get status 2 and one message; files as people save them work."""

import codecs

import pytest

from autopatch._gate import BUILT_IN_PACKAGES, STOOD_IN_FOR
from autopatch.base.errors import UsageError
from autopatch.table.options import Options
from autopatch.table.rule_files import read_pack
from autopatch.table.table import Table
from support import FIXES, ROOT, rule, rule_file

GOOD = rule_file(rule("a.f", why="Très bien."))
SETTING = '[[setting]]\nname = "log_every"\ndefault = 10\n'

REFUSED_EVERYWHERE = {
    "syntax": (GOOD + "device = [cpu\n", ['rule "r1"', "line 11", "device = [cpu"]),
    "unknown key": (GOOD + "optinal = true\n", ['rule "r1"', '"optinal"', 'Did you mean "optional"?']),
    "wrong type": (GOOD + 'optional = "yes"\n', ['rule "r1"', '"optional" must be true or false']),
    "unknown setting": (GOOD + SETTING + "[settings]\nlog_evry = 1\n", ['Did you mean "log_every"?']),
    "duplicate id": (rule_file(rule("a.f", id="x"), rule("a.g", id="x")), ['rule "x"', "duplicate id"]),
    "newer format": ("format = 2\nnovel = 1\n", ["format 2 is newer", "Upgrade"]),
}


@pytest.mark.parametrize("fault", REFUSED_EVERYWHERE)
def test_bad_file_gives_status_2_and_one_message(project, mode, fault):
    text, says = REFUSED_EVERYWHERE[fault]
    project.write({"rules.toml": text, "report.json": "earlier"})
    result = project.run("print('started')", mode, env={"AUTOPATCH_RULES": "rules.toml"})
    assert (result.status, result.out) == (2, "")
    assert result.err.count("autopatch:") == 1 and "Traceback" not in result.err
    for part in ["rules.toml", *says]:
        assert part in result.err
    assert (project.folder / "report.json").read_text() == "earlier"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("", '"format" is missing'),
        ("format = 0", "no format 0"),
        ("format = true", '"format" must be a whole number'),
        ("format = 1\n[[rules]]", 'Did you mean "rule"'),
        ("format = 1\n[rule]", "two brackets"),
        ("format = 1\nrule = [1]\npack.name = 'x'", "[[rule]]"),
        ("format = 1\n[[rule]]", '[pack]: "name" is missing'),
        (rule_file(pack="two words"), "not a name"),
        (rule_file(tail="[[rule]]"), 'rule number 1: "id" is missing'),
        (rule_file({"target": "a.f"}), "this rule has none"),
        (rule_file(rule("a.f", wrap="m:f", replace="m:f")), "wrap and replace"),
        (rule_file(rule("a.f", wrap="fixes.times_ten")), '"module:name"'),
        (rule_file(rule("a.f", wrap="dir/fixes.py:f")), "does not name code"),
        (rule_file(rule("a..f")), "not a target"),
        (rule_file(rule("a.T[key]")), "not a target"),
        (rule_file(rule("a:b:c")), "not a target"),
        (rule_file(rule("a")), "whole module"),
        (rule_file(rule("a:f", after_import="m:f")), "must be a module"),
        (rule_file(rule("a.f", device=["gpu"])), 'unknown device "gpu"'),
        (rule_file(rule("a.f", requires={"torch": "2.1"})), "must be a range"),
        (rule_file(rule("a.f", requires={"torch": 2})), "must be a range"),
        (rule_file(rule("a.f", override=True)), 'goes with "replace"'),
        (rule_file(rule("a.f", aliases="all")), '"aliases" must be'),
        (rule_file(rule("a.f", when={"log_evry": 1}), tail=SETTING), 'Did you mean "log_every"?'),
        (rule_file(rule("a.f", when={"log_every": "x"}), tail=SETTING), "must be of type int"),
        (rule_file({"targets": [], "wrap": "m:f"}), "empty"),
        (rule_file({"targets": ["a.f", "b.f"], "wrap": "m:f"}), "would both be called"),
        (rule_file(tail=SETTING + SETTING), "already declared"),
        (rule_file(tail='[settings]\ndevice = "tpu"'), 'unknown device "tpu"'),
        (rule_file(tail="[settings]\nstrikt = true"), 'Did you mean "strict"?'),
        (rule_file(tail='[settings]\ndisable = ["device-torhc"]'), 'Did you mean "device-torch"'),
        (rule_file(rule("a.f", id="device"), pack="device-torch"), "duplicate id"),
        (GOOD.replace('"toy"', "\u201ctoy\u201d"), "left double quotation mark"),
        ("format = 1\nx = " + "[" * 5000, "not valid TOML"),
        ("format = 1\n[settings]\n" + "a." * 3000 + "b = 1", "more than 100 dotted parts"),
    ],
    ids=lambda value: value[-30:],
)
def test_fault_is_named(tmp_path, text, says):
    path = tmp_path / "mine.toml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(UsageError) as error:
        Table(Options(rules=(str(path),)))
    assert "mine.toml" in str(error.value) and says in str(error.value)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.replace("\n", "\r").encode(),
        GOOD.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + GOOD.encode("utf-16-be"),
        GOOD.encode("utf-16-le"),
        GOOD.encode("utf-32"),
        GOOD.rstrip().encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "utf-16-be", "utf-16 without bom", "utf-32", "no last newline"],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "mine.toml").write_bytes(data)
    (only,) = read_pack(str(tmp_path / "mine.toml")).rules
    assert (only.name, only.target.text, only.why) == ("toy.r1", "a.f", "Très bien.")


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda path: path.write_bytes(GOOD.encode("cp1252")), "line 9 is not UTF-8"),
        (lambda path: path.write_bytes(b"#" * 4_000_001), "over 4 MB"),
        (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
        (lambda path: path.mkdir(), "not a regular file"),
        (lambda path: None, "No such file"),
    ],
)
def test_unreadable_file_names_the_cause(tmp_path, make, says):
    make(tmp_path / "mine.toml")
    with pytest.raises(UsageError, match=says):
        read_pack(str(tmp_path / "mine.toml"))


def test_path_with_spaces_and_accents_holds_after_chdir(project, mode):
    project.write({"a.py": "def f(): return 1", "mes règles/à moi.toml": GOOD.replace("fixes:", "beside:")})
    project.write({"mes règles/beside.py": FIXES, "child.py": "import a; print(a.f())"})
    script = """
        import os, subprocess, sys
        child = os.path.abspath("child.py")
        os.chdir("/")
        subprocess.run([sys.executable, child], check=True)
    """
    assert project.run(script, mode, env={"AUTOPATCH_RULES": "mes règles/à moi.toml"}).words == ["10"]


@pytest.mark.slow
def test_work_grows_linearly_to_ten_thousand_rules(project):
    """Counts function calls, which unlike time do not depend on the machine's load."""

    def calls(count):
        functions = "".join(f"def f{n}(): return 1\n" for n in range(count))
        project.write({"a.py": functions + "ALL = [value for value in list(globals().values()) if callable(value)]"})
        project.rules(*(rule(f"a.f{n}") for n in range(count)))
        script = """
            import cProfile, pstats, autopatch
            autopatch.status()
            with cProfile.Profile() as profile:
                autopatch.activate(rules="rules.toml")
                import a
            print(sum(f() for f in a.ALL), pstats.Stats(profile).total_calls)
        """
        total, made = map(int, project.plain(script).words)
        assert total == 10 * count
        return made

    assert calls(10_000) < 4.4 * calls(2_500)


def test_gate_watches_the_packages_that_the_built_in_rules_patch():
    assert {rule.target.parts[0] for rule in Table(Options()).rules.values()} == set(BUILT_IN_PACKAGES)
    assert {rule.target.path for rule in Table(Options()).rules.values() if rule.finder} == set(STOOD_IN_FOR)


def test_the_rule_reference_is_up_to_date(project):
    assert project.python(ROOT / "tools/rule_reference.py").ok().out == (ROOT / "docs/rules.md").read_text()


def test_every_built_in_rule_says_why_and_is_in_a_family():
    assert all(rule.why and rule.traits.order < 100 for rule in Table(Options()).rules.values())


def test_reading_the_rules_imports_no_library(project):
    script = """
        import sys
        from autopatch.table.options import Options
        from autopatch.table.table import Table

        print(len(Table(Options()).rules) > 0, "torch" in sys.modules)
    """
    assert project.plain(script).words == ["True", "False"]
