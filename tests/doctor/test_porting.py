"""The porting report of ``autopatch doctor train.py``. Its oracle is a real run of the script under autopatch."""

import importlib.util
import json
import random
import textwrap

import pytest

from forks import Interpreter
from support import rule

TORCH = Interpreter(library="torch")
# The whole command examines every rule too, which takes long. This makes only the porting report.
READ = """
    import contextlib, json, os, sys
    from autopatch.doctor.porting import walk
    from autopatch.doctor.porting.libraries import Libraries
    from autopatch.runtime import current

    device, *program = sys.argv[1:]
    del sys.path[0]
    folder = os.getcwd() if len(program) == 2 else os.path.dirname(os.path.abspath(program[0]))
    report = walk.read(program, folder, Libraries(current.run, device, lambda name: contextlib.nullcontext()))
    print(json.dumps([{**entry._asdict(), "level": entry.level()} for entry in report.entries]))
"""
ONLY_STAND_INS = ["--disable", "*", "--enable", "device-flash-attn"]


def read(project, *program, device="cpu"):
    project.write({"read_it.py": READ})
    return json.loads(project.fork(TORCH, "read_it.py", device, *(program or ["train.py"])).ok().out)


def by_place(entries):
    return {f"{entry['file']}:{entry['line']}": (entry["verdict"], entry["when"]) for entry in entries}


def expected_in(files):
    """Reads the comments "# verdict, when" that mark each line which the report must list."""
    lines = {
        f"{file}:{number}": line.rpartition("  # ")[2]
        for file, text in files.items()
        for number, line in enumerate(textwrap.dedent(text).split("\n"), 1)
        if "  # " in line
    }
    return {place: tuple(comment.split(", ")) for place, comment in lines.items()}


def faults(entries):
    return [f"{entry['file']}:{entry['line']}" for entry in entries if entry["level"] == "fault"]


RUNS = {
    "train.py": """
        import importlib, importlib.util, os, sys
        from pathlib import Path
        from typing import TYPE_CHECKING
        open("it ran", "w")
        sys.path.insert(0, str(Path(__file__).resolve().parent / "third_party"))
        sys.path.append(os.path.join(os.path.dirname(__file__), "more"))
        import vendored, other
        from net import build
        importlib.import_module("net.late")
        importlib.import_module(f"net.zoo.{os.getenv('MODEL', 'plain')}")
        if TYPE_CHECKING:
            import cupy  # falls back, never
        if importlib.util.find_spec("deep_ep") is not None:  # falls back, import
            import deep_ep  # falls back, never
        if "--fp8" in sys.argv:
            import transformer_engine.pytorch as te  # blocks, condition
        def generate():
            from vllm import LLM  # blocks, call
        def main():
            from apex.optimizers import FusedAdam  # served, start
            build(attn_implementation="flash_attention_2")  # served, start
        if __name__ == "__main__":
            main()
    """,
    "third_party/vendored.py": "import pynvml  # served, import",
    "more/other.py": "import xformers.ops  # served, import",
    "net/__init__.py": "from .model import *",
    "net/zoo/plain.py": "",
    "net/zoo/moe.py": "import grouped_gemm  # blocks, condition",
    "net/late.py": "from flash_attn import flash_attn_func  # served, import",
    "net/model.py": """
        import torch
        from . import kernels
        try:
            from causal_conv1d import causal_conv1d_fn  # falls back, import
            HAS_CONV = True
        except ImportError:
            causal_conv1d_fn, HAS_CONV = None, False
        try:
            import triton  # falls back, import
        except ImportError:
            pass
        if HAS_CONV:
            import mamba_ssm  # falls back, never
        def careful(x):
            if causal_conv1d_fn is None:
                return x
            return causal_conv1d_fn(x)
        def careless(x):
            return causal_conv1d_fn(x)  # blocks, call
        def capture():
            return torch.cuda.CUDAGraph()  # blocks, call
        def compile_it():
            from torch.utils.cpp_extension import load
            sources = ["a.cpp", "b.cu"]
            load("host", ["a.cpp"])
            load("device", sources=sources)  # blocks, call
        def from_the_hub():
            import bitsandbytes as bnb  # served, call
            bnb.optim.AdamW8bit([])
            bnb.nn.Linear4bit(1, 1)  # blocks, call
        def build(**options):
            pass
    """,
    "net/kernels.py": """
        import triton  # served, import
        @triton.jit
        def helper(x): pass  # served, never
        @triton.autotune([], [])
        @triton.jit
        def add(x): helper(x)  # blocks, call
        def launch(x):
            add[(1,)](x)  # blocks, call
        def extension():
            from . import _C  # blocks, call
    """,
    "setup.py": """
        from torch.utils.cpp_extension import CUDAExtension
        extensions = [CUDAExtension(name="net._C", sources=["c.cu"])]  # blocks, build
    """,
}


def test_a_project_that_runs_has_no_fault_and_each_line_is_listed(project):
    entries, expected = read(project.write(RUNS)), expected_in(RUNS)
    if importlib.util.find_spec("triton"):  # a CUDA build of torch brings it, and then the script's probe finds it
        expected["net/model.py:10"] = ("served", "import")
    assert by_place(entries) == expected and not faults(entries)
    assert all(entry["advice"] or "Install" in entry["detail"] for entry in entries if entry["verdict"] == "blocks")
    assert not (project.folder / "it ran").exists() and not list(project.folder.glob("net/__pycache__"))
    project.fork(TORCH, "train.py").ok()


def test_the_answer_is_for_the_chosen_device(project):
    script = "import torch, flash_attn\ndef f():\n    torch.cuda.CUDAGraph()\n    torch._scaled_mm()"
    project.write({"train.py": script})
    verdicts = {device: [entry["verdict"] for entry in read(project, device=device)] for device in ("npu", "cuda")}
    assert verdicts == {"npu": ["served", "served", "blocks"], "cuda": ["blocks", "served", "served"]}


# Each dies on the line that is marked.
DEATHS = {
    "a package": {"train.py": "import os\nimport no_such_package  # here"},
    "a library's name": {"train.py": "from torch.nn import NoSuchLayer  # here"},
    "a library's attribute": {"train.py": "import torch\nclass A(torch.nn.Modul): pass  # here"},
    "a stand-in's name": {"train.py": "from flash_attn import no_such_function  # here"},
    "a stand-in's module": {"train.py": "import flash_attn.models.gpt  # here"},
    "an own name": {"train.py": "from a import g  # here", "a.py": "def f(): g = 1"},
    "an own module": {"train.py": "import a.c  # here", "a/__init__.py": "", "a/b.py": ""},
    "an undefined name": {"train.py": "class A(nn.Module): pass  # here"},
    "syntax": {"train.py": "import a", "a.py": "x = 1\nprint 'x'  # here"},
    "a stray return": {"train.py": "return  # here"},
    "a relative import": {"train.py": "from . import a  # here", "a.py": ""},
    "a circle": {"train.py": "import a", "a.py": "import b\nx = 1", "b.py": "from a import x  # here"},
    "a src layout": {"train.py": "import a  # here", "src/a/__init__.py": ""},
    "in main": {"train.py": "def main():\n    import cupy  # here\nif __name__ == '__main__':\n    main()"},
    "a handler that raises": {"train.py": "try:\n    import cupy  # here\nexcept ImportError:\n    raise OSError"},
    "a handler for another error": {"train.py": "try:\n    import cupy  # here\nexcept KeyError:\n    pass"},
    "a fallback": {"train.py": "try:\n    import cupy\nexcept ImportError:\n    import pycuda  # here"},
    "an assertion": {"train.py": "try:\n    import cupy\nexcept ImportError:\n    cupy = None\nassert cupy  # here"},
    "half a guard": {"train.py": "try:\n    import cupy\nexcept:\n    pass\n@cupy.fuse  # here\ndef f(): 0"},
    "a name behind a guard": {
        "train.py": "from a import fast  # here",
        "a.py": "from importlib.util import find_spec\nif find_spec('cupy'):\n    def fast(): pass",
    },
    "first guarded": {
        "train.py": "try:\n    import a\nexcept ImportError:\n    pass\nimport a",
        "a.py": "import cupy  # here",
    },
    "a function that insists": {"train.py": """
        from importlib.util import find_spec
        def require():
            if not find_spec("cupy"):
                raise RuntimeError  # here
        require()
    """},
    "a lazy package": {"train.py": "from a import x", "a/b.py": "import cupy  # here\nx = 1", "a/__init__.py": """
        import importlib, typing
        if typing.TYPE_CHECKING:
            from .b import x
        def __getattr__(name):
            return getattr(importlib.import_module("a.b"), name)
    """},
    "a launch": {"train.py": "import triton\n@triton.jit\ndef k(): pass  # here\nk[(1,)]()  # here"},
    "an extension": {"train.py": "from torch.utils import cpp_extension\ncpp_extension.load('a', ['a.cu'])  # here"},
}  # fmt: skip


@pytest.mark.parametrize("files", DEATHS.values(), ids=DEATHS)
def test_a_script_that_dies_has_a_fault_on_that_line(project, files):
    assert faults(read(project.write(files))) == list(expected_in(files))
    assert project.fork(TORCH, "train.py").status == 1


SURVIVORS = {
    "a lazy package": {"train.py": "from a import x", "a.py": "def __getattr__(name): return 1"},
    "a circle": {"train.py": "import a", "a.py": "x = 1\nimport b", "b.py": "from a import x"},
    "a stub": {"train.py": "import sys, types\nsys.modules['cupy'] = types.ModuleType('cupy')\nimport cupy"},
    "a configurator": {"train.py": "on = True\nexec('on = False')\nif on:\n    import cupy"},
    "an early return": {"train.py": "import sys\ndef f():\n    if sys.argv: return\n    import cupy\nf()"},
    "suppress": {"train.py": "import contextlib\nwith contextlib.suppress(ImportError):\n    import cupy"},
    "a guarded importer": {"train.py": "try:\n    import a\nexcept Exception:\n    pass", "a.py": "import cupy"},
    "a version": {"train.py": "import sys\nif sys.version_info[:2] < (3, 8):\n    import importlib_backport"},
    "an operator": {"train.py": "import torch\ntorch.library.define('my::op', '() -> ()')\ntorch.ops.my.op"},
    "a launch with a fallback": {"train.py": """
        import triton
        @triton.jit
        def k(): pass
        def f():
            try:
                k[(1,)]()
            except Exception:
                pass
        f()
    """},
    "a guarded call": {"train.py": "def f():\n    import cupy\ntry:\n    f()\nexcept Exception:\n    pass"},
    "a helper": {"train.py": """
        def has(name):
            try:
                __import__(name)
            except ImportError:
                return False
            return True
        if has("cupy"):
            import cupy
    """},
    "an unknown folder": {"train.py": "import os, sys\nsys.path.append(os.getenv('X', 'x'))\nimport a", "x/a.py": ""},
}  # fmt: skip


@pytest.mark.parametrize("files", SURVIVORS.values(), ids=SURVIVORS)
def test_a_script_that_survives_has_no_fault(project, files):
    assert not faults(read(project.write(files)))
    project.fork(TORCH, "train.py").ok()


def random_block(rng, later, depth=0):
    """Returns code whose every condition can be decided without running it."""

    def inner():
        return textwrap.indent(random_block(rng, later, depth + 1), "    ")

    package = rng.choice(["json", "json", "cupy", "no_such_package", "pynvml", *later, *later])
    flag, function = rng.choice("AB"), f"f{rng.randrange(10**6)}"
    forms = [
        lambda: f"import {package}",
        lambda: f"{flag} = {rng.random() < 0.5}" if depth == 0 else "pass",
        lambda: f"from {rng.choice(later)} import {rng.choice('ABAB_')}" if later and depth == 0 else "pass",
        lambda: f"try:\n{inner()}\nexcept ImportError:\n    pass",
        lambda: f"try:\n    import {package}\nexcept ImportError:\n{inner()}",
        lambda: f"if {rng.choice(['', 'not '])}{flag}:\n{inner()}",
        lambda: f"if find_spec({package!r}):\n{inner()}\nelse:\n{inner()}",
        lambda: f"def {function}():\n{inner()}\n{rng.choice([f'{function}()', 'pass'])}",
    ]
    return "\n".join(rng.choice(forms if depth < 2 else forms[:1])() for _ in range(rng.randint(1, 2)))


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 100))])
def test_a_random_project_has_a_fault_exactly_if_it_dies(project, seed):
    rng, names = random.Random(seed), ["train", "a", "b"]
    head = "from importlib.util import find_spec\nA, B = True, False\n"
    project.write({f"{name}.py": head + random_block(rng, names[n + 1 :]) for n, name in enumerate(names)})
    result = project.fork(TORCH, "train.py")
    assert bool(faults(read(project))) == bool(result.status), result.err


def test_a_package_with_m_and_sources_as_people_save_them(project):
    project.write({"app/__init__.py": "from . import latin", "app/__main__.py": "from .sub import marked"})
    (project.folder / "app/latin.py").write_bytes("# coding: latin-1\r\n# é\r\nimport cupy\r\n".encode("latin-1"))
    (project.folder / "app/sub").mkdir()
    (project.folder / "app/sub/marked.py").write_bytes("\ufeff'é'\rimport pycuda\r".encode())
    assert faults(read(project, "-m", "app")) == ["app/latin.py:3", "app/sub/marked.py:2"]


def test_the_command_counts_own_rules_and_disable(project):
    script = "import cupy\nimport flash_attn\nimport ops\nops.fused()"
    project.write({"train.py": script, "ops.py": "def fused():\n    import deep_ep", "my_cupy.py": ""})
    project.rules(rule("cupy", add="my_cupy"), rule("ops.fused", replace="fixes:seven"))

    result = project.autopatch("doctor", "--json", "--rules=rules.toml", *ONLY_STAND_INS, "--enable=toy", "train.py")
    report = json.loads(result.ok().out)
    assert (report["format"], report["ok"], report["findings"]) == (1, True, [])
    served = [(entry["subject"], entry["rule"]) for entry in report["porting"] if entry["verdict"] == "served"]
    assert served == [("deep_ep", "toy.r2"), ("cupy", "toy.r1"), ("flash_attn", "device-flash-attn.flash-attn-2")]

    result = project.autopatch("doctor", "train.py", "--disable", "*")
    assert result.status == 1 and result.out.endswith("\n3 faults, no warnings.\n")
    assert "blocks: flash_attn (fault)\n    train.py:2  at import" in result.out and 'disabled by "*"' in result.out


@pytest.mark.slow
def test_a_library_that_crashes_or_imports_the_project(project):
    library = "try:\n    import mine\nexcept ImportError:\n    pass"
    project.write({"site-packages/aborts.py": "import os; os.abort()", "site-packages/curious.py": library})
    project.write({"train.py": "import curious\nimport aborts\nimport cupy", "mine.py": "open('it ran', 'w')"})
    variables = {"PYTHONPATH": project.folder / "site-packages"}
    report = json.loads(project.autopatch("doctor", "--json", "--disable=*", "train.py", env=variables).out)
    assert [entry["subject"] for entry in report["porting"]] == ["aborts", "cupy"] and not report["ok"]
    assert not (project.folder / "it ran").exists()
