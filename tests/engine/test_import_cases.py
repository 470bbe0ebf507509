"""The 34 small cases that tell import hooks apart. A patched function gives ten times the stock result."""

from dataclasses import dataclass, field

import pytest

from support import rule

F = "def f(): return 1\n"
CLASSES = """
class Base:
    def m(self): return 1
    @staticmethod
    def s(): return 1
    @classmethod
    def c(cls): return len(cls.__name__)
    @property
    def p(self): return getattr(self, "_p", 1)
    @p.setter
    def p(self, value): self._p = value
class Sub(Base): pass
"""


@dataclass
class Case:
    files: dict
    rules: list
    script: str
    prints: str = "10"
    status: int = 0
    says: tuple = ()
    arguments: list = field(default_factory=lambda: ["main.py"])


def late(script):
    """Starts autopatch from Python, in the middle of the script."""
    return script.replace("ACTIVATE", "import autopatch; autopatch.activate(rules='rules.toml')")


CASES = {
    "re-export patched at its definition": Case(
        {"pkg/__init__.py": "from pkg.impl import f", "pkg/impl.py": F},
        [rule("pkg.impl.f")],
        "import pkg; print(pkg.f())",
    ),
    "inherited method on the subclass only": Case(
        {"a.py": CLASSES}, [rule("a.Sub.m")], "import a; print(a.Sub().m(), a.Base().m())", "10 1"
    ),
    "module inside a namespace package": Case({"ns/a.py": F}, [rule("ns.a.f")], "import ns.a; print(ns.a.f())"),
    "resources, get_data and getsource": Case(
        {"pkg/__init__.py": F, "pkg/data.txt": "hello"},
        [rule("pkg.f")],
        """
        import importlib.resources, inspect, pkgutil
        print(pkgutil.get_data("pkg", "data.txt").decode())  # before the import, too
        import pkg
        print(importlib.resources.files("pkg").joinpath("data.txt").read_text())
        print(inspect.getsource(pkg.f) == inspect.getsource(pkg), pkg.f())
        print(type(pkg.__loader__).__name__, pkg.__spec__.loader is pkg.__loader__)
        """,
        "hello hello True 10 SourceFileLoader True",
    ),
    "threads": Case(
        {"a.py": "import time; time.sleep(0.05)\n" + F},
        [rule("a.f")],
        """
        from concurrent.futures import ThreadPoolExecutor
        print(*set(ThreadPoolExecutor(8).map(lambda _: __import__("a").f(), range(8))))
        """,
    ),
    "-m still runs": Case(
        {"a.py": F + "import sys; print(__name__, type(__loader__).__name__, sys.argv[1])"},
        [rule("a.f")],
        "",
        "__main__ SourceFileLoader word",
        arguments=["-m", "a", "word"],
    ),
    "simple undo": Case(
        {"a.py": F},
        [rule("a.f")],
        "import a, autopatch; print(a.f()); autopatch.deactivate(); print(a.f())",
        "10 1",
    ),
    "laziness": Case(
        {"a.py": F},
        [rule("a.f")],
        "import sys; print('a' in sys.modules, 'fixes' in sys.modules); import a; print(a.f())",
        "False False 10",
    ),
    "earlier from a import f": Case({"a.py": F}, [rule("a.f")], late("from a import f\nACTIVATE\nprint(f())")),
    "earlier as g": Case(
        {"a.py": F, "b.py": "from a import f as g"}, [rule("a.f")], late("import b\nACTIVATE\nprint(b.g())")
    ),
    "re-export patched at the package": Case(
        {"pkg/__init__.py": "from pkg.impl import f", "pkg/impl.py": F},
        [rule("pkg.f")],
        "from pkg.impl import f; print(f())",
    ),
    "circular alias": Case(
        {"a.py": F + "import b", "b.py": "from a import f as g"}, [rule("a.f")], "import a, b; print(b.g())"
    ),
    "registry": Case(
        {
            "registry.py": "TABLE = {}\ndef register(f): TABLE[f.__name__] = f; return f",
            "a.py": "from registry import register\n@register\n" + F,
        },
        [rule("a.f")],
        "import registry, a; print(registry.TABLE['f']())",
    ),
    "default argument": Case(
        {"a.py": F + "def use(g=f, *, h=f): return g() + h()"},
        [rule("a.f")],
        "import a; print(a.use())",
        "20",
    ),
    "dataclass default": Case(
        {"a.py": F + "import dataclasses\n@dataclasses.dataclass\nclass C:\n    g: object = f"},
        [rule("a.f")],
        "import a, dataclasses; print(a.C().g(), dataclasses.fields(a.C)[0].default())",
        "10 10",
    ),
    "partial": Case(
        {"a.py": "import functools\ndef f(x, y): return x + y\np = functools.partial(f, 1, y=2)"},
        [rule("a.f")],
        "import a; print(a.p())",
        "30",
    ),
    "class already subclassed": Case(
        {
            "a.py": CLASSES,
            "new.py": "import a\nclass Better(a.Base):\n    def m(self): return super().m() * 10",
        },
        [rule("a.Base", replace="new:Better")],
        "import a; print(a.Sub().m(), issubclass(a.Sub, a.Base))",
        "10 True",
    ),
    "staticmethod": Case({"a.py": CLASSES}, [rule("a.Base.s")], "import a; print(a.Base.s(), a.Sub().s())", "10 10"),
    "classmethod": Case({"a.py": CLASSES}, [rule("a.Base.c")], "import a; print(a.Base.c(), a.Sub().c())", "40 30"),
    "property": Case(
        {"a.py": CLASSES},
        [rule("a.Base.p")],
        "import a; x = a.Base(); print(x.p); x.p = 2; print(x.p)",
        "10 20",
    ),
    "reload": Case(
        {"a.py": F},
        [rule("a.f")],
        "import a, importlib; importlib.reload(a); importlib.reload(a); print(a.f())",
    ),
    "re-import": Case(
        {"a.py": F},
        [rule("a.f")],
        "import a as first, sys; del sys.modules['a']; import a; print(a.f(), first.f(), a is first)",
        "10 10 False",
    ),
    "self-replacing module": Case(
        {"a.py": F + "import sys, types\nnew = types.ModuleType('a'); new.f = f; sys.modules['a'] = new"},
        [rule("a.f")],
        "import a; print(a.f())",
    ),
    "namespace package itself": Case(
        {"ns/a.py": F},
        [rule("ns.extra", add="fixes:seven")],
        "import importlib, ns; print(ns.extra()); importlib.reload(ns); import ns.a; print(ns.extra(), ns.a.f())",
        "7 7 1",
    ),
    "-m target gets patched": Case(
        {"a.py": F + "if __name__ == '__main__': print(f())"}, [rule("a.f")], "", arguments=["-m", "a"]
    ),
    "failed import, retry": Case(
        {"a.py": F + "import os\nif not os.environ.get('READY'): raise ImportError"},
        [rule("a.f")],
        """
        import os
        try: import a
        except ImportError: os.environ["READY"] = "1"
        import a; print(a.f())
        """,
    ),
    "attribute typo": Case(
        {"a.py": "def forward(): pass"},
        [rule("a.forwrd")],
        "import a; print('went on')",
        "",
        1,
        ('rule "toy.r1"', 'no attribute "forwrd"', 'Did you mean "forward"?', "AUTOPATCH_DISABLE=toy.r1"),
    ),
    "module typo": Case(
        {"pkg/__init__.py": "", "pkg/layers.py": F},
        [rule("pkg.layres.f")],
        "import pkg; print('went on')",
        "",
        1,
        ('rule "toy.r1"', 'Did you mean "layers"?'),
    ),
    "hook raises, import again": Case(
        {"a.py": F},
        [rule("a.f", wrap="fixes:broken")],
        """
        try: import a
        finally:
            print("again")
            import a
            print("unpatched")
        """,
        "again",
        1,
        ("ValueError: no good", "fixes.py, line"),
    ),
    "pickle": Case(
        {"a.py": F},
        [rule("a.f", wrap="fixes:plus_one")],
        "import a, pickle; data = pickle.dumps(a.f); print(pickle.loads(data)(), b'fixes' in data)",
        "2 False",
    ),
    "deepcopy": Case({"a.py": F}, [rule("a.f")], "import a, copy; print(copy.deepcopy({'f': a.f})['f']())"),
    "two replacements": Case(
        {"a.py": F},
        [rule("a.f", replace="fixes:seven"), rule("a:f", replace="fixes:eight")],
        "print('started')",
        "",
        2,
        ('"toy.r1"', '"toy.r2"', "override = true"),
    ),
    "undo reaches aliases": Case(
        {"a.py": F},
        [rule("a.f")],
        "from a import f as g; import autopatch; print(g()); autopatch.deactivate(); print(g())",
        "10 1",
    ),
    "undo inherited method": Case(
        {"a.py": CLASSES},
        [rule("a.Sub.m")],
        "import a, autopatch; print(a.Sub().m()); autopatch.deactivate(); print(a.Sub().m(), 'm' in vars(a.Sub))",
        "10 1 False",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_case(project, name):
    case = CASES[name]
    project.write({**case.files, "main.py": case.script}).rules(*case.rules)
    if "autopatch.activate" in case.script:
        result = project.python(*case.arguments)
    else:
        result = project.start("pythonpath", *case.arguments)
    assert (result.status, " ".join(result.out.split())) == (case.status, case.prints), result.err
    assert "warning" not in result.err
    for text in case.says:
        assert text in result.err
