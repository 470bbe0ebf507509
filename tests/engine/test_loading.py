"""When modules load: lazily, in circles, in threads, and past other finders."""

import sys

import pytest

from support import rule

F = "def f(): return 1\n"


def test_two_threads_import_two_modules_that_import_each_other(project):
    body = F + "import meet; meet.barrier.wait(20)\nfrom {0} import f as other"
    project.write({"a.py": body.format("b"), "b.py": body.format("a")})
    project.write({"meet.py": "import threading; barrier = threading.Barrier(2)"}).rules(rule("a.f"), rule("b.f"))
    script = """
        import threading
        threads = [threading.Thread(target=__import__, args=(name,)) for name in "ab"]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        import a, b
        print(a.f(), b.f(), a.other(), b.other())
    """
    for _ in range(5):
        assert project.run(script, timeout=60).words == ["10"] * 4


def test_engine_starts_once_when_many_threads_import_at_once(project):
    project.write({f"m{n}.py": F for n in range(16)}).rules(*(rule(f"m{n}.f") for n in range(16)))
    script = """
        import sys, threading
        print("autopatch.engine.session" in sys.modules)
        barrier, results = threading.Barrier(16), []
        def work(n):
            barrier.wait()
            results.append(__import__(f"m{n}").f())
        threads = [threading.Thread(target=work, args=(n,)) for n in range(16)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        print(*results)
    """
    project.write({"main.py": script})
    as_a_child = ["sh", "-c", '"$0" main.py; exit $?', sys.executable]
    for _ in range(5):
        result = project.autopatch("exec", "--rules", "rules.toml", "--", *as_a_child, timeout=60)
        assert result.words == ["False"] + ["10"] * 16


@pytest.mark.parametrize("action", ["wrap", "after_import"])
def test_thread_waits_for_rule_code_that_another_is_importing(project, action):
    own = """
        import time
        time.sleep(0.3)
        from fixes import times_ten
        def wrap(f): return times_ten(f)
        def after_import(module): module.f = times_ten(module.f)
    """
    project.write({"a.py": F, "b.py": F, "own.py": own})
    project.rules(*(rule(name + ".f" * (action == "wrap"), **{action: f"own:{action}"}) for name in "ab"))
    script = """
        from concurrent.futures import ThreadPoolExecutor
        print(*ThreadPoolExecutor(2).map(lambda name: __import__(name).f(), "ab"))
    """
    assert project.run(script, timeout=60).words == ["10", "10"]


def test_path_through_an_imported_package(project):
    project.write({"a.py": "import pkg as alias", "pkg/__init__.py": "", "pkg/impl.py": F})
    project.rules(rule("a.alias.impl.f"))
    assert project.run("import a, pkg.impl; print(pkg.impl.f())").words == ["10"]


def test_activation_while_the_target_is_half_imported(project):
    project.write({"a.py": "import autopatch; autopatch.activate(rules='rules.toml')\n" + F}).rules(rule("a.f"))
    script = "import a; from importlib.machinery import ModuleSpec; print(a.f(), type(a.__spec__) is ModuleSpec)"
    assert project.plain(script).words == ["10", "True"]


def test_rule_code_that_needs_the_half_imported_package(project):
    project.write({"pkg/__init__.py": "from pkg.impl import f\nSCALE = 5", "pkg/impl.py": F})
    project.write({"own.py": "from pkg import SCALE\ndef new(): return SCALE"})
    project.rules(rule("pkg.impl.f", replace="own:new"))
    assert project.run("import pkg; print(pkg.f())").words == ["5"]


def test_attribute_that_the_package_adds_later(project):
    project.write({"pkg/__init__.py": "from pkg import impl\nimpl.f = lambda: 1", "pkg/impl.py": ""})
    project.rules(rule("pkg.impl.f"))
    assert project.run("import pkg; print(pkg.impl.f())").words == ["10"]


@pytest.mark.parametrize("use", ["import lazy; print(lazy.f())", "from lazy.impl import f; print(f())"])
def test_lazy_module_stays_lazy(project, use):
    init = """
        def __getattr__(name):
            if name == "f":
                from lazy.impl import f
                return f
            raise AttributeError(name)
    """
    project.write({"lazy/__init__.py": init, "lazy/impl.py": F}).rules(rule("lazy.f"))
    assert project.run(f"import lazy, sys; print('lazy.impl' in sys.modules); {use}").words == ["False", "10"]


def test_search_wakes_no_lazy_module(project):
    project.write({"a.py": F + "TABLE = [f]", "heavy.py": "print('woken')"}).rules(rule("a.f"))
    script = """
        import importlib.util, sys
        spec = importlib.util.find_spec("heavy")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules["heavy"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["heavy"])
        import a; print(a.TABLE[0]())
    """
    assert project.run(script).words == ["10"]


def test_target_under_a_lazy_loader(project):
    project.write({"a.py": "print('loaded')\n" + F}).rules(rule("a.f"))
    script = """
        import importlib.util, sys
        spec = importlib.util.find_spec("a")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        a = sys.modules["a"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(a)
        print("before"); print(a.f())
    """
    assert project.run(script).words == ["before", "loaded", "10"]


def test_module_in_a_zip_file(project):
    project.write({"source/a.py": F}).rules(rule("a.f"))
    script = "import shutil, sys; sys.path.append(shutil.make_archive('lib', 'zip', 'source')); import a; print(a.f())"
    assert project.run(script).words == ["10"]


def test_finder_that_is_put_ahead_of_ours(project):
    project.write({"a.py": F, "unrelated.py": ""}).rules(rule("a.f"))
    script = """
        import sys
        from importlib.machinery import PathFinder
        class Other:
            def find_spec(self, name, path=None, target=None):
                return PathFinder.find_spec(name) if name == "a" else None
        sys.meta_path.insert(0, Other())
        import unrelated, a
        print(a.f())
    """
    assert project.run(script).words == ["10"]


def test_module_loaded_by_hand_is_reported(project):
    project.write({"a.py": F}).rules(rule("a.f"))
    script = """
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("a", "a.py")
        sys.modules["a"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["a"])
    """
    assert "without the import system" in project.run(script).ok().err


ANOTHER_TOOL = """
    import sys, wrapt, autopatch
    from autopatch._gate import GATE

    def instrument(module):
        print("hook", module.f())
        wrapt.wrap_function_wrapper(module, "f", lambda f, _, args, kwargs: f() + 1000)

    autopatch.status()
    wrapt.register_post_import_hook(instrument, "a")
    sys.meta_path.sort(key=lambda finder: (finder is GATE) != {gate_first})
    sys.meta_path.sort(key=lambda finder: finder is not GATE and type(finder).__module__ != "wrapt.importer")
    import a
    print(a.f(), type(a.__loader__).__name__, type(a.__spec__.loader).__name__)
"""


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize(("action", "patched"), [({"wrap": "fixes:times_ten"}, 10), ({"replace": "fixes:seven"}, 7)])
def test_another_tools_wrapt_hook_wraps_the_patch(project, gate_first, action, patched):
    project.write({"a.py": F}).rules(rule("a.f", **action))
    words = project.run(ANOTHER_TOOL.format(gate_first=gate_first)).words
    assert words == ["hook", str(patched), str(patched + 1000), "SourceFileLoader", "SourceFileLoader"]


def test_a_wrapt_hook_from_before_activation_is_kept(project):
    project.write({"a.py": F})
    script = """
        import wrapt
        wrapt.register_post_import_hook(lambda module: print(module.f()), "a")
        import autopatch
        autopatch.register("a.f", replace="fixes:seven")
        import a
    """
    assert project.plain(script).words == ["7"]


def test_wrapt_delivers_the_module_to_a_hook_from_before_its_body(project):
    body = "import wrapt; print(len(wrapt.importer._post_import_hooks['a']))\n" + F
    spy = "import traceback\ndef f(module): print(*(frame.name for frame in traceback.extract_stack()))"
    project.write({"a.py": body, "spy.py": spy}).rules(rule("a", after_import="spy:f"))
    words = project.run("import a").words
    assert words[0] == "1" and "notify_module_loaded" in words and "register_post_import_hook" not in words


def test_a_module_that_renames_itself_is_patched(project):
    project.write({"a.py": F + "\n__name__ = 'b'"}).rules(rule("a.f"))
    assert project.run("import a; print(a.f())").words == ["10"]


def test_the_engine_patches_a_program_by_itself(project):
    project.write({"a.py": F})
    script = """
        import sys, fixes
        from autopatch.engine.host import Host
        from autopatch.engine.session import Session
        from autopatch.table.rules import Rule, Target

        Session(Host()).open([Rule("toy.r1", "toy", Target.parse("a.f"), "wrap", fixes.times_ten, "here")])
        import a
        print(a.f(), *sorted({name.split(".")[1] for name in sys.modules if name.startswith("autopatch.")}))
    """
    assert project.plain(script).words == ["10", "_gate", "base", "engine", "rebind", "table"]


def test_standard_library_target(project, mode):
    project.rules(rule("json.dumps", wrap="fixes:times_ten", aliases=False))
    assert project.run("import json; print(json.dumps(1))", mode, env={"AUTOPATCH_REPORT": ""}).words == ["1" * 10]


@pytest.mark.parametrize(
    "body",
    [
        "raise ValueError('bad')",
        "import nowhere",
        "import warnings; warnings.warn('old', stacklevel=2)",
        "def (",
    ],
)
def test_errors_and_warnings_of_a_hooked_module_look_the_same(project, body):
    project.write({"a.py": F + body}).rules(rule("a.f"))
    plain = project.plain("import a")
    patched = project.run("import a", env={"AUTOPATCH_LOG": "quiet"})
    assert plain.err and (patched.status, patched.err) == (plain.status, plain.err)


def test_dash_m_patches_a_package_main_and_its_spawned_copy(project):
    program = """
        import multiprocessing
        def f(): return 1
        def child(): print(f())
        if __name__ == "__main__":
            print(f(), flush=True)
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start(); process.join()
    """
    project.write({"pkg/__init__.py": "", "pkg/train.py": program}).rules(rule("pkg.train.f"))
    assert project.start("runner", "-m", "pkg.train").words == ["10", "10"]
    assert project.entry()["status"] == "applied"


def test_dash_m_without_a_main_guard(project):
    project.write({"a.py": F + "print(f())"}).rules(rule("a.f"))
    assert project.start("runner", "-m", "a").words == ["10"]


SWALLOWERS = {
    "ImportError": "try: import a\nexcept ImportError: pass",
    "Exception": "try: import a\nexcept Exception: pass",
    "bare": "try: import a\nexcept: pass",
    "stored": "try: import a\nexcept BaseException as error: saved = error",
    "suppress": "import contextlib\nwith contextlib.suppress(BaseException): import a",
    "return": "def available():\n    try: import a\n    except: return False\navailable()",
    "thread": "import threading; t = threading.Thread(target=__import__, args=['a']); t.start(); t.join()",
}


@pytest.mark.parametrize("guard", SWALLOWERS)
def test_failed_rule_stops_the_run_through_any_import_guard(project, guard):
    project.write({"a.py": F}).rules(rule("a.f", wrap="fixes:broken"))
    script = f"log = open('log.txt', 'w'); log.write('kept'); print('before')\n{SWALLOWERS[guard]}\nprint('went on')"
    result = project.run(script, env={"PYTHONUNBUFFERED": ""})
    assert (result.status, result.out) == (1, "before\n")
    assert result.err.count("cannot apply") == 1
    assert (project.folder / "log.txt").read_text() == "kept"
    assert project.entry()["status"] == "failed"


def test_swallowed_failure_on_the_last_line_still_fails(project):
    project.write({"a.py": F}).rules(rule("a.f", wrap="fixes:broken"))
    assert project.run(SWALLOWERS["bare"]).status == 1


def test_stopping_runs_the_scripts_own_clean_up(project):
    project.write({"a.py": F}).rules(rule("a.f", wrap="absent_module:wrap"))
    script = """
        import atexit, contextlib
        atexit.register(print, "atexit")
        @contextlib.contextmanager
        def step(name):
            try: yield
            finally: print(name)
        try:
            with step("outer"):
                with step("inner"):
                    import a
        finally:
            print("finally")
    """
    result = project.run(script)
    assert (result.status, result.out.split()) == (1, ["inner", "outer", "finally", "atexit"])
    assert "No module named 'absent_module'" in result.err
