"""Who gets a stand-in: the script and every import that has no fallback, and never a library's probe."""

import ast

import pytest

from autopatch.base.guards import is_guarded
from support import rule, rule_file

LIBRARY = """
import contextlib, importlib, importlib.metadata, importlib.util, pkgutil
from importlib.util import find_spec

def load():
    import flash_attn_3
    return flash_attn_3

def load_or_advise():
    try:
        return importlib.import_module("flash_attn_3")
    except ImportError as error:
        raise ImportError("please install it") from error

def probes():
    found = [find_spec("flash_attn_3"), importlib.util.find_spec("flash_attn_3")]
    for attempt in (load, lambda: importlib.import_module("flash_attn_3"), lambda: __import__("needs_it")):
        with contextlib.suppress(ModuleNotFoundError):
            found.append(attempt())
    try:
        from flash_attn_3 import __version__
        found.append(__version__)
    except Exception:
        pass
    found += importlib.metadata.distributions(name="flash_attn_3")
    return sum(each is not None for each in found)
"""
CPU = {"AUTOPATCH_DEVICE": "cpu", "PYTHONPATH": "site-packages"}


def test_a_library_finds_none_before_or_after_the_script_imports_it(project):
    script = """
        import importlib.util, library, autopatch
        print(library.probes())
        try:
            import flash_attn_3
        except ImportError:
            flash_attn_3 = None
        print(library.probes(), library.load() is library.load_or_advise() is flash_attn_3)
        print(importlib.util.find_spec("flash_attn_3").name, importlib.util.find_spec("flash_attn_3.cute"))
        try:
            from flash_attn_3 import cute
        except ImportError as error:
            print("device-flash-attn" in str(error) and "flash_attn_3.cute" in str(error))
        print(*(rule["status"] for rule in autopatch.status()["rules"] if rule["target"] == "flash_attn_3"))
    """
    files = {"site-packages/library.py": LIBRARY, "site-packages/needs_it.py": "import flash_attn_3", "t.py": script}
    project.write(files)
    assert project.autopatch("t.py", env=CPU).words == ["0", "0", "True", "flash_attn_3", "None", "True", "applied"]


def test_an_installed_package_is_hidden_and_the_programs_own_is_not(project):
    script = """
        import xformers, flash_attn_interface, flash_attn_3
        print(xformers.MINE, flash_attn_interface.MINE, flash_attn_3.__version__)
    """
    project.write({
        "site-packages/flash_attn_3/__init__.py": "raise ImportError('libcudart.so.12')",
        "xformers/__init__.py": "MINE = 1",
        "stub.py": "MINE = 2",
        "own.toml": rule_file(rule("flash_attn_interface", add="stub")),
        "t.py": script,
    })  # fmt: skip
    assert project.autopatch("t.py", env={**CPU, "AUTOPATCH_RULES": "own.toml"}).words == ["1", "2", "3.0.0"]


def test_a_library_does_not_find_an_installed_package_that_cannot_run(project):
    script = """
        import importlib.metadata, importlib.util, library
        print(library.probes(), bool(importlib.util.find_spec("flash_attn_3")))
        print(importlib.metadata.version("flash-attn-3"), library.probes())
        print(any("flash" in each.name for each in importlib.metadata.distributions()))
    """
    project.write({"site-packages/flash_attn_3/__init__.py": "__version__ = 'real'", "t.py": script})
    project.write({"site-packages/library.py": LIBRARY, "site-packages/needs_it.py": "import flash_attn_3"})
    assert project.autopatch("t.py", env=CPU).words == ["0", "True", "3.0.0", "0", "False"]


def test_a_disabled_stand_in_is_absent(project):
    project.write({"t.py": "import flash_attn"})
    result = project.autopatch("t.py", env={**CPU, "AUTOPATCH_DISABLE": "device-flash-attn"})
    assert result.status == 1 and "No module named 'flash_attn'" in result.err


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import x", False),
        ("try:\n import x\nexcept ImportError:\n pass", True),
        ("try:\n if a:\n  import x\nexcept (OSError, ModuleNotFoundError):\n x = None", True),
        ("try:\n import x\nexcept:\n pass", True),
        ("try:\n import x\nexcept OSError:\n pass", False),
        ("try:\n import x\nexcept ImportError:\n print(1)\n raise", False),
        ("try:\n import x\nexcept ImportError:\n sys.exit(1)", False),
        ("try:\n import y\nexcept ImportError:\n import x", False),
        ("try:\n pass\nexcept ImportError:\n pass\nelse:\n import x", False),
        ("try:\n def f():\n  import x\nexcept ImportError:\n pass", False),
        ("try:\n try:\n  import x\n except ImportError:\n  raise\nexcept Exception:\n pass", True),
        ("with contextlib.suppress(ImportError):\n import x", True),
        ("with suppress(KeyError):\n import x", False),
    ],
)
def test_guards(source, expected):
    line = 1 + [each.strip() for each in source.split("\n")].index("import x")
    assert is_guarded(ast.parse(source), line) == expected
