"""The four actions, on each kind of target, and how rules combine."""

import pytest

from support import rule

F = "def f(): return 1\n"


def test_wraps_stack_in_table_order_around_the_replacement(project):
    project.write({"a.py": F})
    project.rules(rule("a.f", wrap="fixes:plus_one"), rule("a.f"), rule("a.f", replace="fixes:seven"))
    assert project.run("import a; print(a.f(), a.f())").words == ["80", "80"]
    assert [project.entry(f"toy.r{n}")["calls"] for n in (1, 2, 3)] == [2, 2, 2]


def test_table_order_holds_across_two_names_of_one_function(project):
    project.write({"pkg/__init__.py": "from pkg.impl import f", "pkg/impl.py": F})
    project.rules(rule("pkg.f", wrap="fixes:plus_one"), rule("pkg.impl.f"))
    assert project.run("import pkg; print(pkg.f(), pkg.impl.f())").words == ["20", "20"]


@pytest.mark.parametrize("winner", [1, 2])
def test_override_takes_the_place_of_a_replacement(project, winner):
    project.write({"a.py": F})
    project.rules(
        rule("a.f", replace="fixes:seven", override=winner == 1),
        rule("a.f", replace="fixes:eight", override=winner == 2),
    )
    assert project.run("import a; print(a.f())").words == [str(6 + winner)]
    loser = project.entry(f"toy.r{3 - winner}")
    assert (loser["status"], loser["reason"]) == ("skipped", f'overridden by "toy.r{winner}"')


@pytest.mark.parametrize("override", [False, True])
def test_two_replacements_conflict_under_different_names(project, override):
    project.write({"a.py": F, "b.py": "from a import f as g"})
    project.rules(
        rule("a.f", replace="fixes:seven", override=override),
        rule("b.g", replace="fixes:eight", override=override),
    )
    result = project.run("import b; print('went on')")
    assert (result.status, result.out) == (1, "")
    assert '"toy.r1"' in result.err and '"toy.r2"' in result.err


def test_replacements_for_different_versions_do_not_conflict(project):
    project.write({"a.py": F + "__version__ = '2.0.0.dev3+local'"})
    project.rules(
        rule("a.f", replace="fixes:seven", requires={"a": "<2.0.0.dev0"}),
        rule("a.f", replace="fixes:eight", requires={"a": ">=2.0.0.dev0"}),
    )
    assert project.run("import a; print(a.f())").words == ["8"]
    assert project.entry()["reason"] == "needs a<2.0.0.dev0, and found 2.0.0.dev3+local"


def test_version_is_that_of_the_imported_code(project):
    metadata = "Metadata-Version: 2.1\nName: pkg\nVersion: 1.0\n"
    project.write({"pkg/__init__.py": "import pkg.impl\n__version__ = '3.0'", "pkg/impl.py": F})
    project.write({"pkg-1.0.dist-info/METADATA": metadata}).rules(rule("pkg.impl.f", requires={"pkg": ">=3"}))
    assert project.run("import pkg; print(pkg.impl.f())").words == ["10"]
    assert project.report()["versions"]["pkg"] == "3.0"


def test_version_comes_from_metadata_when_the_module_states_none(project):
    project.write({"my_lib.py": F, "my_lib-1.5.dist-info/METADATA": "Name: my-lib\nVersion: 1.5\n"})
    project.rules(rule("my_lib.f", requires={"my-lib": "==1.5", "python": ">=3.10"}))
    assert project.run("import my_lib; print(my_lib.f())").words == ["10"]


def test_unknown_version_is_not_guessed(project):
    project.write({"a.py": F}).rules(rule("a.f", requires={"a": ">=1"}))
    result = project.run("import a")
    assert result.status == 1 and "no __version__" in result.err


def test_false_condition_excuses_a_missing_target(project):
    project.write({"a.py": "__version__ = '1'"})
    project.rules(
        rule("a.f", requires={"a": ">=2"}),
        rule("a.f", requires={"absent-package": ">=2"}),
        rule("a.f", device=["npu"]),
        rule("a.f", optional=True),
    )
    project.run("import a", env={"AUTOPATCH_DEVICE": "cpu"}).ok()
    entries = [project.entry(f"toy.r{n}") for n in (1, 2, 3, 4)]
    assert {entry["status"] for entry in entries} == {"skipped"}
    for entry, text in zip(entries, ["found 1", "not installed", "device is cpu", "optional"], strict=True):
        assert text in entry["reason"]


def test_deleted_target_is_missing_with_the_version_and_near_names(project):
    project.write({"a.py": "__version__ = '4.2'\ndef build_mask(): pass"}).rules(rule("a.build_masks"))
    assert project.run("import a").status == 1
    assert project.entry()["status"] == "missing"
    assert "a 4.2" in project.entry()["reason"] and '"build_mask"' in project.entry()["reason"]


def test_new_keyword_is_passed_on_and_the_signature_kept(project):
    project.write({"a.py": "def f(x, *, added=0):\n    'Doc.'\n    return x + added\nf.mark = 5"}).rules(rule("a.f"))
    script = "import a, inspect; print(a.f(1, added=2), inspect.signature(a.f), a.f.__doc__, a.f.mark)"
    assert project.run(script).ok().out == "30 (x, *, added=0) Doc. 5\n"


KINDS = """
import functools, types
class C:
    def __new__(cls): return super().__new__(cls)
    def __len__(self): return 1
    @functools.cached_property
    def cached(self): return 1
    def add(self, x): return x
    partial = functools.partialmethod(add, 1)
    @functools.singledispatchmethod
    def dispatch(self, x): return x
    class Inner:
        def m(self): return 1
    @staticmethod
    def s(): return 1
    @classmethod
    def c(cls): return len(cls.__name__)
    @property
    def p(self): return 1
class Sub(C): pass
class Slotted:
    __slots__ = ("x",)
    def __init__(self): self.x = 1
class Text(str): pass
instance = C()
@functools.lru_cache
def memo(): return 1
"""


@pytest.mark.parametrize(
    ("target", "use", "expected"),
    [
        ("C.__len__", "len(a.C())", "10"),
        ("C.cached", "(x := a.C()).cached, vars(x)", "10 {'cached': 10}"),
        ("C.partial", "a.C().partial()", "10"),
        ("C.dispatch", "a.C().dispatch(1)", "10"),
        ("C.Inner.m", "a.C.Inner().m()", "10"),
        ("Sub.s", "a.Sub().s(), a.C.s()", "10 1"),
        ("Sub.c", "a.Sub.c(), a.C.c()", "30 1"),
        ("Sub.p", "a.Sub().p, a.C().p", "10 1"),
        ("Slotted.x", "a.Slotted().x", "10"),
        ("Text.count", "a.Text('aa').count('a'), 'aa'.count('a')", "20 2"),
        ("instance.add", "a.instance.add(1), a.C().add(1)", "10 1"),
        ("memo", "a.memo(), a.memo.cache_info().misses", "10 1"),
    ],
)
def test_every_kind_of_method(project, target, use, expected):
    project.write({"a.py": KINDS}).rules(rule(f"a.{target}"))
    assert project.run(f"import a; print({use})").ok().out.strip() == expected


@pytest.mark.parametrize(
    ("target", "use"), [("s", "a.C().s()"), ("c", "a.C.c()"), ("p", "a.C().p"), ("__new__", "a.C()")]
)
def test_replacement_binds_as_the_original_did(project, target, use):
    own = "def s(): return 7\ndef c(cls): return 7\ndef p(self): return 7\ndef __new__(cls): return 7"
    project.write({"a.py": KINDS, "own.py": own}).rules(rule(f"a.C.{target}", replace=f"own:{target}"))
    assert project.run(f"import a; print({use})").words == ["7"]


def test_inherited_method_goes_through_mixins_and_a_patched_base(project):
    library = """
        class Base:
            def m(self): return 1
        class Sub(Base): pass
        class Mixin(Base):
            def m(self): return super().m() + 100
        class Both(Sub, Mixin): pass
    """
    project.write({"a.py": library}).rules(rule("a.Sub.m"), rule("a.Base.m", wrap="fixes:plus_one"))
    assert project.run("import a; print(a.Sub().m(), a.Both().m())").words == ["20", "1020"]


def test_generators_and_coroutines_stay_what_they_are(project):
    source = "def gen(): yield {0}\nasync def wait(): return {0}"
    project.write({"a.py": source.format(1), "own.py": source.format(2)})
    project.rules(rule("a.gen", replace="own:gen"), rule("a.wait", replace="own:wait"))
    script = """
        import a, asyncio, inspect
        print(*a.gen(), asyncio.run(a.wait()), inspect.isgeneratorfunction(a.gen), inspect.iscoroutinefunction(a.wait))
    """
    assert project.run(script).words == ["2", "2", "True", "True"]


def test_registry_entry(project):
    project.write({"a.py": "import collections\nTABLE = collections.UserDict({'x.y': lambda: 1, 'z': lambda: 1})"})
    project.rules(rule('a.TABLE["x.y"]'), rule("a:TABLE['new']", add="fixes:seven"))
    assert project.run("import a; print(*(f() for f in a.TABLE.values()))").words == ["10", "1", "7"]


def test_missing_registry_entry_names_the_nearest(project):
    project.write({"a.py": "import collections; TABLE = collections.defaultdict(list, sdpa=1)"})
    project.rules(rule('a.TABLE["spda"]'))
    assert 'Did you mean "sdpa"?' in project.run("import a").err


def test_add_to_a_registry_that_makes_up_entries(project):
    project.write({"a.py": "import collections; TABLE = collections.defaultdict(list)"})
    project.rules(rule('a.TABLE["new"]', add="fixes:seven"))
    script = "import a, autopatch; print(a.TABLE['new']()); autopatch.deactivate(); print(len(a.TABLE))"
    assert project.run(script).words == ["7", "0"]


def test_add_leaves_what_exists_and_can_be_wrapped(project):
    project.write({"a.py": F}).rules(rule("a.g"), rule("a.g", add="fixes:seven"), rule("a.f", add="fixes:seven"))
    assert project.run("import a; print(a.f(), a.g())").words == ["1", "70"]
    assert project.entry("toy.r3")["status"] == "skipped"


def test_add_gives_absent_modules(project):
    project.write({"stub.py": F, "part.py": "def f(): return 2", "real.py": "def f(): return 3"})
    project.write({"pkg/__init__.py": "from pkg.absent import f"})
    project.rules(
        rule("absent", add="stub"),
        rule("absent.inner", add="part"),
        rule("pkg.absent", add="part"),
        rule("real", add="stub"),
        rule("for_npu", add="stub", device=["npu"]),
    )
    script = """
        import importlib.util, sys, autopatch
        print("stub" in sys.modules, importlib.util.find_spec("for_npu"))
        from absent.inner import f
        import absent, pkg, real
        print(absent.f(), f(), pkg.f(), real.f())
        print(*(rule["status"] for rule in autopatch.status()["rules"] if rule["id"].startswith("toy")))
        autopatch.deactivate()
        print("absent" in sys.modules)
    """
    lines = project.run(script, env={"AUTOPATCH_DEVICE": "cpu"}).ok().out.splitlines()
    assert lines == ["False None", "1 2 2 3", "applied applied applied skipped skipped", "False"]


def test_after_import_runs_once_for_each_load(project):
    project.write({"pkg/__init__.py": "import pkg.a", "pkg/a.py": F, "own.py": "def hook(m): print(m.f())"})
    project.rules(rule("pkg.a", after_import="own:hook"), rule("pkg.a.f"))
    assert project.run("import pkg, importlib; importlib.reload(pkg); importlib.reload(pkg.a)").words == [
        "10",
        "10",
    ]
    assert project.entry()["calls"] == 2


def test_wrap_that_forgets_to_return_is_an_error(project):
    project.write({"a.py": F, "own.py": "def wrap(f): pass"}).rules(rule("a.f", wrap="own:wrap"))
    result = project.run("import a")
    assert result.status == 1 and "returned None" in result.err


def test_target_that_cannot_be_changed_is_an_error(project):
    project.write({"a.py": "TEXT = str"}).rules(rule("a.TEXT.upper"))
    result = project.run("import a")
    assert result.status == 1 and "cannot be changed" in result.err


def test_targets_makes_one_rule_for_each(project):
    project.write({"a.py": F + "def g(): return 2"})
    project.rules({"targets": ["a.f", "a.g"], "wrap": "fixes:times_ten"})
    assert project.run("import a; print(a.f(), a.g())", env={"AUTOPATCH_DISABLE": "toy.r1.g"}).words == [
        "10",
        "2",
    ]
    assert project.entry("toy.r1.f")["target"] == "a.f"


def test_code_beside_a_rule_file_does_not_hide_the_scripts_module(project):
    project.write({"a.py": F, "utils.py": "WHO = 'script'", "elsewhere/helper.py": "N = 5"})
    project.write({"elsewhere/utils.py": "import helper\ndef new(): return helper.N"})
    project.rules(rule("a.f", replace="utils:new"))
    (project.folder / "rules.toml").rename(project.folder / "elsewhere/rules.toml")
    script = "import a, utils, sys; print(a.f(), utils.WHO, any('elsewhere' in p for p in sys.path))"
    assert project.run(script, env={"AUTOPATCH_RULES": "elsewhere/rules.toml"}).words == [
        "5",
        "script",
        "False",
    ]


@pytest.mark.parametrize("start", ["import a", "import a; autopatch.deactivate(); autopatch.activate()"])
def test_a_wrap_that_skips_leaves_the_rules_beside_it_on(project, start):
    own = "from autopatch.patches import context\ndef idle(original): context.skip('nothing to do')"
    project.write({"a.py": F + "def g(): return 2", "own.py": own})
    project.rules(rule("a.f", wrap="own:idle"), rule("a.f"), rule("a.g"))
    assert project.run(f"import autopatch; {start}; print(a.f(), a.g())").words == ["10", "20"]
    assert [project.entry(f"toy.r{n}")["status"] for n in (1, 2, 3)] == ["skipped", "applied", "applied"]
