"""MindSpeed's interface on our engine."""

import textwrap

import pytest

from support import rule

LIBRARY = """
    def f(): return "f"
    def g(): return "g"
    LIMIT = 1

    class Base:
        def method(self): return "method"
        @staticmethod
        def static(): return "static"

    class Child(Base): ...
"""
HEAD = """
import sys
import autopatch
from autopatch.mindspeed import MindSpeedPatchesManager as table

def new(*args): return "new"
def newer(*args): return "newer"
def star_wrapper(function): return lambda *args: function(*args) + "*"
def plus_decorator(function): return lambda *args: function(*args) + "+"
def patch(*args, **kwargs): table.register_patch(*args, **kwargs); table.apply_patches()
"""


@pytest.fixture
def run(project):
    project.write({"lib.py": LIBRARY, "user.py": "from lib import f as alias"})
    return lambda script, **options: project.run(HEAD + textwrap.dedent(script), **options)


def test_patches_are_lazy_and_reported(run, project):
    script = """
        for function in (star_wrapper, new, plus_decorator, star_wrapper):
            table.register_patch("lib.f", function)
        print(table.patches_info["lib.f"].orig_func)
        table.apply_patches()
        print("lib" in sys.modules)
        import user
        print(user.alias(), table.patches_info["lib.f"].orig_func())
    """
    assert run(script).words == ["None", "False", "new*+", "f"]
    for name in ("replacement", "star_wrapper", "plus_decorator"):
        entry = project.entry(f"mindspeed.lib-f.{name}")
        assert (entry["target"], entry["status"], entry["calls"]) == ("lib.f", "applied", 1)


def test_changes_wait_for_apply(run):
    script = """
        import lib, user
        def show(): print(lib.f(), user.alias())
        patch("lib.f", new); patch("lib.f", star_wrapper); show()
        try:
            table.register_patch("lib.f", newer)
        except RuntimeError as error:
            assert "the patch of f exist !" in str(error)
            table.register_patch("lib.f", newer, force_patch=True); show()
        table.apply_patches(); table.apply_patches(); show()
        table.remove_wrappers("lib.f", "star_wrapper"); table.apply_patches(); show()
    """
    assert run(script).words == ["new*"] * 4 + ["newer*"] * 2 + ["newer"] * 2


def test_remove_patches_restores_each_object_and_keeps_other_rules(run, project):
    project.rules(rule("lib.g"))
    script = """
        import lib
        def state(): return [lib.f, lib.g, lib.LIMIT, dict(vars(lib.Base)), dict(vars(lib.Child))]
        before = state()
        for _ in range(2):
            for name in ("f", "g", "Child.method", "Base.static"):
                patch(f"lib.{name}", new)
            patch("lib.LIMIT", "text")
            import user
            print(user.alias(), lib.g()[:6], lib.Child().method(), lib.Base().method(), lib.Base().static(), lib.LIMIT)
            table.remove_patches()
            table.apply_patches()
            print(state() == before, user.alias is lib.f)
    """
    assert run(script).words == ["new", "newnew", "new", "method", "new", "text", "True", "True"] * 2
    assert not any(entry["id"].endswith(".replacement") for entry in project.report()["rules"])


def test_a_random_history_gives_what_the_table_says(run):
    script = """
        import random, lib, user
        rng, base, wraps = random.Random(0), "f", []
        for _ in range(200):
            choice = rng.choice([new, newer, star_wrapper, plus_decorator, "unwrap", "remove"])
            if choice == "remove":
                table.remove_patches(); base, wraps = "f", []
            elif choice == "unwrap" and wraps:
                table.remove_wrappers("lib.f", [wraps.pop(rng.randrange(len(wraps))).__name__])
            elif choice in (new, newer):
                table.register_patch("lib.f", choice, True); base = choice()
            elif choice != "unwrap":
                table.register_patch("lib.f", choice); wraps += [choice] * (choice not in wraps)
            table.apply_patches()
            assert lib.f() == user.alias() == base + "".join(wrap(str)() for wrap in wraps)
    """
    run(script, env={"AUTOPATCH_STRICT": 1}).ok()


def test_dummies(run):
    script = """
        table.register_patch("absent.deep.function", create_dummy=True)
        table.register_patch("absent.deep.other", new, create_dummy=True)
        table.register_patch("lib.Base.extra", new, create_dummy=True)
        table.register_patch("lib.f", star_wrapper, create_dummy=True)
        table.register_patch("unused.function", create_dummy=True)
        patch("alone", create_dummy=True)
        import alone, lib
        from absent.deep import function, other
        print(other(), lib.Child().extra(), lib.f(), table.patches_info["absent.deep.other"].orig_func)
        function()
    """
    result = run(script, env={"AUTOPATCH_STRICT": 1})
    assert result.out.split() == ["new", "new", "f*", "None"]
    assert "function absent.deep.function no exist" in result.err and "unused" not in result.err


def test_a_name_that_is_absent_is_made_with_a_warning(run):
    result = run("patch('lib.LIMITS', 2); import lib; print(lib.LIMITS)")
    assert result.words == ["2"] and 'give create_dummy=True. Did you mean "LIMIT"?' in result.err


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import lib; patch('lib.ff', star_wrapper)", 'lib has no attribute "ff"'),
        ("patch('lib.ff', star_wrapper); import lib", 'lib has no attribute "ff"'),
        ("patch('lib..f', new)", "is not a target"),
        ("patch(new, new)", "must be a dotted path"),
        ("table.remove_wrappers('lib.f', 'x')", "ValueError: no patch is registered for lib.f"),
        ("patch('lib.f', new); table.remove_wrappers('lib.f', 'x')", "RuntimeError: lib.f has no wrapper called 'x'"),
    ],
)
def test_mistakes(run, script, message):
    result = run(script)
    assert result.status == 1 and message in result.err


def test_the_later_of_two_names_wins(run):
    assert run("import lib, user; patch('lib.f', new); patch('user.alias', newer); print(lib.f())").words == ["newer"]


def test_a_patch_can_be_disabled(run):
    script = "patch('lib.f', new); patch('lib.f', star_wrapper); import lib; print(lib.f())"
    assert run(script, env={"AUTOPATCH_DISABLE": "mindspeed.lib-f.replacement"}).words == ["f*"]
