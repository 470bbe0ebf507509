"""No stale copy: other names follow a patch, a rule's own code does not, and the rest is reported."""

import pytest

from support import rule

F = "def f(*args): return 1\n"

HOLDERS = {
    "list": ("h = [0, f]", "h[1]()"),
    "deque": ("import collections; h = collections.deque([f])", "h[0]()"),
    "set": ("h = {f}", "next(iter(h))()"),
    "frozenset": ("h = frozenset([f])", "next(iter(h))()"),
    "dict key": ("h = {0: 0, f: 10}", "h[f]"),
    "ordered dict": ("import collections; h = collections.OrderedDict(x=f)", "h['x']()"),
    "nested tuples": ("h = [('x', (f,))]", "h[0][1][0]()"),
    "named tuple": ("import collections; h = collections.namedtuple('H', 'g')(f)", "h.g()"),
    "closure": ("h = (lambda g: lambda: g())(f)", "h()"),
    "instance": ("class H:\n    def __init__(self): self.g = f\nh = H()", "h.g()"),
    "slots": ("class H: __slots__ = ('g',)\nh = H(); h.g = f", "h.g()"),
    "class attribute": ("class H: g = f\nH().g()", "H().g()"),
    "staticmethod": ("class H: g = staticmethod(f)", "H.g()"),
    "property": ("class H: g = property(f)", "H().g"),
    "bound method": ("import types; h = types.MethodType(f, 'x')", "h()"),
    "partial argument": ("import functools; h = functools.partial(lambda g: g(), f)", "h()"),
    "partial keyword": ("import functools; h = functools.partial(lambda g: g(), g=f)", "h()"),
    "singledispatch": ("import functools; h = functools.singledispatch(f)", "h(0)"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_holder_follows_the_patch_and_the_undo(project, holder):
    setup, use = HOLDERS[holder]
    project.write({"a.py": f"{F}{setup}\ndef use(): return {use}"}).rules(rule("a.f"))
    script = "import a, autopatch; print(a.use()); autopatch.deactivate(); print(a.use(), a.f())"
    result = project.run(script, env={"AUTOPATCH_STRICT": 1})
    assert result.words == ["10", "10" if holder == "dict key" else "1", "1"]


def test_one_tuple_holding_two_targets(project):
    project.write({"a.py": F + "def g(): return 2\nBOTH = (f, g)"}).rules(rule("a.f"), rule("a.g"))
    assert project.run("import a; print(*(h() for h in a.BOTH))").words == ["10", "20"]


def test_many_targets_are_searched_together(project):
    source = "".join(f"def f{n}(): return {n}\n" for n in range(100))
    project.write({"a.py": source + "ALL = [globals()[f'f{n}'] for n in range(100)]"})
    project.rules(*(rule(f"a.f{n}") for n in range(100)))
    assert project.run("import a; print(sum(f() for f in a.ALL))").words == ["49500"]


def test_unreachable_reference_is_reported(project):
    project.write({"a.py": F + "import functools; cached = functools.lru_cache(f)"}).rules(rule("a.f"))
    result = project.run("import a; print(a.f(), a.cached())")
    assert result.words == ["10", "1"]
    assert "warning" in result.err and "_lru_cache_wrapper" in result.err
    assert project.entry()["status"] == "applied" and "_lru_cache_wrapper" in project.entry()["reason"]
    strict = project.run("import a; print('went on')", env={"AUTOPATCH_STRICT": 1})
    assert (strict.status, strict.out) == (1, "")


def test_local_variable_is_reported(project):
    project.write({"a.py": F}).rules(rule("a.f"))
    script = """
        import autopatch
        def main():
            from a import f
            autopatch.activate(rules="rules.toml")
            print(f())
        main()
    """
    result = project.plain(script)
    assert result.words == ["1"] and "local variable" in result.err


def test_frozen_heap_still_patches_names_and_reports_the_rest(project):
    project.write({"a.py": F + "TABLE = [f]", "b.py": "from a import f as g"}).rules(rule("a.f"))
    result = project.plain(
        "import a, b, gc, autopatch; gc.freeze(); autopatch.activate(rules='rules.toml'); print(b.g())"
    )
    assert result.words == ["10"] and "gc.freeze()" in result.err


@pytest.mark.parametrize("first", ["a", "own"])
@pytest.mark.parametrize(
    "source",
    [
        "from a import f\ndef new(): return f() + 1",
        "def new(): return f() + 1\nfrom a import f",
        "import a\ndef new(_f=a.f): return _f() + 1",
        "import a\nSAVED = {'f': a.f}\ndef new(): return SAVED['f']() + 1",
        "import helper\ndef new(): return helper.call() + 1",
        "import autopatch\ndef new(): return autopatch.original('a.f')() + 1",
    ],
)
def test_replacement_that_calls_the_original_does_not_recurse(project, source, first):
    project.write({"a.py": F, "own.py": source, "helper.py": "from a import f\ndef call(): return f()"})
    project.rules(rule("a.f", replace="own:new"))
    assert project.run(f"import {first}, a; print(a.f())").words == ["2"]


def test_registered_function_keeps_the_name_that_it_calls(project):
    project.write({"a.py": F})
    script = """
        import a, autopatch
        from a import f as stock, f as other
        autopatch.register("a.f", replace=lambda: stock() + 1)
        print(a.f(), other(), stock())
    """
    assert project.plain(script).words == ["2", "2", "1"]


def test_library_module_that_a_rule_imports_still_follows(project):
    own = "import lib.early\ndef wrap(f):\n    import lib.late\n    return lambda: f() * 10"
    alias = "from lib import f as g"
    project.write({"lib/__init__.py": F, "lib/early.py": alias, "lib/late.py": alias, "own.py": own})
    project.rules(rule("lib.f", wrap="own:wrap"))
    assert project.run("import lib; print(lib.early.g(), lib.late.g())").words == ["10", "10"]


def test_constant_does_not_follow(project):
    project.write({"a.py": "ONE = 1\nOTHER = 1\nALL = [1]"}).rules(rule("a.ONE", replace="fixes:TWO"))
    assert project.run("import a; print(a.ONE, a.OTHER, a.ALL[0], 1)").words == ["2", "1", "1", "1"]
    assert project.entry()["calls"] is None


def test_builtin_type_does_not_follow(project):
    project.write({"a.py": "KIND = int\nOTHER = int"}).rules(rule("a.KIND", replace="builtins:float"))
    assert project.run("import a; print(a.KIND(1), a.OTHER(1))").words == ["1.0", "1"]


def test_builtin_kept_in_a_class_does_not_start_to_bind(project):
    project.write({"a.py": "from math import isqrt\nclass C: root = isqrt"}).rules(rule("a.isqrt"))
    assert project.run("import a; print(a.C().root(9))").words == ["30"]


def test_aliases_false_changes_one_name(project):
    project.write({"a.py": F, "b.py": "from a import f"}).rules(rule("b.f", aliases=False))
    assert project.run("import a, b; print(a.f(), b.f())").words == ["1", "10"]


def test_aliases_names_changes_globals_only(project):
    project.write({"a.py": F + "g = f\nTABLE = [f]"}).rules(rule("a.f", aliases="names"))
    assert project.run("import a; print(a.g(), a.TABLE[0]())").words == ["10", "1"]


def test_following_and_local_rules_on_one_function(project):
    project.write({"a.py": F, "b.py": "from a import f"})
    project.rules(rule("b.f", wrap="fixes:plus_one", aliases=False), rule("a.f"))
    assert project.run("import a, b; print(a.f(), b.f())").words == ["10", "20"]


def test_replaced_class_keeps_both_forms_of_super(project):
    library = """
        from typing import Optional
        class Root:
            def __init__(self): self.trail = ["root"]
            def name(self): return "root"
        class Old(Root):
            def __init__(self):
                super(Old, self).__init__()
                self.trail.append("old")
            def name(self): return super().name() + "-old"
        class Child(Old):
            def __init__(self):
                Old.__init__(self)
                self.trail.append("child")
        def make(kind: Optional[Old] = None, other: Old | None = None, cls=Old): return cls()
        BY_TYPE = {Old: "found"}
    """
    own = """
        def extend(base):
            class Extended(base):
                def __init__(self):
                    super().__init__()
                    self.trail.append("new")
            return Extended
    """
    project.write({"a.py": library, "own.py": own}).rules(rule("a.Old", wrap="own:extend"))
    script = """
        import a, autopatch, pickle
        print(*a.Child().trail, a.make().name(), a.BY_TYPE[type(a.make())])
        print(*pickle.loads(pickle.dumps(a.make())).trail)
        class Later(a.Old): pass
        autopatch.deactivate()
        print(*a.Child().trail, *Later().trail, [name for name in vars(a) if "autopatch" in name])
    """
    lines = project.run(script, env={"AUTOPATCH_STRICT": 1}).ok().out.splitlines()
    assert lines == ["root old new child root-old found", "root old new", "root old child root old []"]


def test_what_keeps_an_old_class_is_reported(project):
    library = "class Old(Exception): pass\nclass Child(Old): pass\nearly = Old()"
    project.write({"a.py": library, "own.py": "class New(dict): pass"}).rules(rule("a.Old", replace="own:New"))
    project.run("import a").ok()
    assert "subclass a.Child" in project.entry()["reason"]
    assert "created before the patch" in project.entry()["reason"]


def test_undo_puts_back_the_very_objects(project):
    library = """
        import functools
        def f(): return 1
        class C:
            @staticmethod
            def s(): return 1
            @property
            def p(self): return 1
        class Old: pass
        class Child(Old): pass
        class Unrelated: pass
        TABLE = {"f": f, "other": len, "both": (f, C.s), "old": Old, "unrelated": Unrelated}
        def use(g=f): return g()
        p = functools.partial(f)
        N = 1
    """
    project.write({"a.py": library, "b.py": "from a import f as g, Unrelated", "late.py": "from a import f, Old"})
    project.write({"own.py": "def touch(module): module.N2 = 2; module.use = None"})
    project.rules(
        rule("a.f"),
        rule("a.f", wrap="fixes:plus_one"),
        rule("a.C.s"),
        rule("a.C.p"),
        rule("a.Old", replace="a:Unrelated"),
        rule("a.N", replace="fixes:TWO"),
        rule('a.TABLE["other"]', replace="fixes:seven", aliases=False),
        rule('a.TABLE["new"]', add="fixes:seven"),
        rule("a.C.extra", add="fixes:seven"),
        rule("a", after_import="own:touch"),
    )
    # Only ids are kept: a saved reference would itself follow the patch.
    script = """
        import a, b, autopatch, os, sys
        def state():
            spaces = [vars(a), vars(b), vars(a.C), a.TABLE]
            seen = [{key: id(value) for key, value in space.items()} for space in spaces]
            return seen, id(a.use and a.use.__defaults__), id(a.p.func), id(a.Child.__base__), dict(os.environ)
        before = state()
        autopatch.activate(rules="rules.toml", log="quiet")
        import late
        print(b.g(), a.TABLE["both"][1](), state() == before)
        autopatch.deactivate()
        print(state() == before, late.f is a.f, late.Old is a.Old)
        print(any("autopatch" in type(finder).__module__ for finder in sys.meta_path))
    """
    assert project.plain(script).words == ["11", "10", "False", "True", "True", "True", "False"]


def test_a_bound_cache_clear_is_no_old_reference(project):
    project.write({"a.py": "import functools\n@functools.lru_cache\ndef f(): return 1\nclear = f.cache_clear"})
    result = project.rules(rule("a.f")).run("import a; print(a.f())")
    assert result.words == ["10"] and "warning" not in result.err
