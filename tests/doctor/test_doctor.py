"""autopatch doctor, and what a run does when a library has changed."""

import ast
import json
import random
import textwrap
from inspect import Parameter, Signature

import pytest

from autopatch.doctor import signatures
from autopatch.engine import fingerprints
from fake_cann import build
from support import rule

ONLY_MINE = ["--disable", "device*,megatron*,kernels*,context-parallel*,compat*"]
LIBRARY = """
    __version__ = "2.0"
    def scale(x, factor=2, *, exact=False): return x * factor
    def helper_two(): pass
"""
MINE = """
    import lib

    def forwards(original): return lambda *args, **kwargs: original(*args, **kwargs)
    def old_signature(x, factor=2): return x * factor
    def imports_late(original):
        return lambda *args, **kwargs: _late() or original(*args, **kwargs)
    def _late():
        from lib import helper
    def uses_late(original): return lambda *args, **kwargs: lib.helper()
    def careful(original):
        def scale(*args, **kwargs):
            try:
                from lib import helper
            except ImportError:
                if hasattr(lib, "other"):
                    import torch_for_another_device
                    lib.other()
            return original(*args, **kwargs)
        return scale
"""


def doctor(project, *words, **options):
    rules = ["--rules", "rules.toml"] * project.has_rules
    result = project.autopatch("doctor", "--json", *rules, *words, **options)
    report = json.loads(result.out)
    assert (result.status, result.err) == (0 if report["ok"] else 1, "")
    report["statuses"] = {entry["id"]: entry["status"] for entry in report["rules"]}
    report["said"] = {item["subject"]: " ".join(item.values()) for item in report["findings"]}
    return report


@pytest.fixture
def toy(project):
    return project.write({"lib.py": LIBRARY, "mine.py": MINE})


def test_the_built_in_rules_fit_what_is_installed(project):
    report = doctor(project, "--strict")
    assert report["findings"] == [] and report["device"] and "transformers" in report["versions"]
    assert report["statuses"]["device-torch.tensor-cuda"] == "fits"
    assert report["statuses"]["context-parallel-torch.groups"] == "off"


def test_each_kind_of_misfit_is_named_with_what_to_do(toy):
    toy.write({"early.py": "from lib import helper", "leaves.py": "import sys; sys.exit(3)"}).rules(
        rule("lib.scale", id="right", wrap="mine:forwards"),
        rule("lib.scale", id="careful", wrap="mine:careful"),
        rule("lib.scales", id="target"),
        rule("lib.scale", id="signature", replace="mine:old_signature"),
        rule("lib.scale", id="early", wrap="early:wrap"),
        rule("lib.scale", id="late", wrap="mine:imports_late"),
        rule("lib.scale", id="attribute", wrap="mine:uses_late"),
        rule("lib.helper_two", id="raises", wrap="fixes:broken"),
        rule("lip.scale", id="module"),
        rule("lib.scales", id="optional", optional=True),
        rule("lib.scales", id="older", requires={"lib": "<2"}),
        rule("lib.scales", id="elsewhere", device=[]),
    )
    report = doctor(toy, *ONLY_MINE)
    expected = {
        "target": 'no attribute "scales". Did you mean "scale"? (Found lib 2.0.)',
        "signature": 'does not take "exact". The target takes (x, factor=2, exact=False)',
        "early": "cannot import name 'helper'",
        "late": 'mine.py uses lib.helper, which does not exist. Did you mean "helper_two"?',
        "attribute": "uses lib.helper, which does not exist",
        "raises": "ValueError: no good",
        "module": 'no module "lip"',
    }
    assert report["said"].keys() == {f"toy.{name}" for name in (*expected, "elsewhere")}
    for name, words in expected.items():
        said = report["said"][f"toy.{name}"]
        assert said.startswith("fault") and words in said and f"--disable toy.{name}" in said
    assert report["said"]["toy.elsewhere"].startswith("note")
    statuses = [report["statuses"][f"toy.{name}"] for name in ("right", "careful", "optional", "older")]
    assert statuses == ["fits", "fits", "unexamined", "unexamined"]
    text = toy.autopatch("doctor", "--rules", "rules.toml", *ONLY_MINE)
    assert text.status == 1 and "\nfault: toy.late\n" in text.out and text.out.endswith("7 faults, no warnings.\n")


def test_a_target_that_has_moved_behind_a_forwarding_module(project):
    old = "from pkg import new\ndef __getattr__(name): return getattr(new, name)"
    project.write({"pkg/__init__.py": "from pkg import new", "pkg/new.py": "def f(): pass", "pkg/old.py": old})
    project.rules(rule("pkg.new.f"), rule("pkg.old.f"))
    said = doctor(project, *ONLY_MINE)["said"]
    assert list(said) == ["toy.r2"] and "has moved to pkg.new" in said["toy.r2"]


def test_a_library_that_crashes_hides_nothing_else(toy):
    crashes = {
        "raises": "1 / 0",
        "exits": "raise SystemExit(0)",
        "dies": "import os; os._exit(0)",
        "aborts": "import os; os.abort()",
    }
    toy.write({f"{name}.py": code for name, code in crashes.items()})
    toy.rules(*(rule(f"{name}.f") for name in crashes), rule("lib.scales", id="last"))
    said = doctor(toy, *ONLY_MINE)["said"]
    assert (
        said.keys() == {*crashes, "toy.last"} and "ZeroDivisionError" in said["raises"] and "SIGABRT" in said["aborts"]
    )


def test_changed_source_is_a_warning_and_a_new_layout_is_none(toy):
    def findings(*known, options=()):
        toy.rules(rule("lib.scale", wrap="mine:forwards", relies_on={"lib:scale": list(known)}))
        return doctor(toy, *ONLY_MINE, *options)

    first = findings()
    fingerprint = first["rules"][-1]["fingerprints"]["lib:scale"]
    assert first["ok"] and f'add "{fingerprint}"' in first["said"]["toy.r1"]
    toy.write(
        {"lib.py": "def scale(\n  x: int, factor=2, *, exact=False,\n):\n  'Scales.'\n  return (x  # !\n * factor)"}
    )
    assert not findings(fingerprint)["findings"]
    toy.write({"lib.py": LIBRARY.replace("x * factor", "x / factor")})
    changed = findings(fingerprint, options=["--strict"])
    assert not changed["ok"] and "has changed since the rule was tested. (Found lib 2.0.)" in changed["said"]["toy.r1"]


SOURCE = '''
    @cache
    def f(self, a: int = 0, /, *b, c=None, **d) -> None:
        """Text."""
        e: float = 1.0 if a else -2
        with open(f"{a!r:>{c}} and {e:.2f}") as g, h:
            return [x[1:, ...] for x in g if x != b""], {**d, "k": lambda: """one
two"""}
'''


def test_a_fingerprint_is_the_same_on_every_python_and_sees_every_change():
    source = SOURCE.lstrip("\n")
    assert fingerprints.of_source(source) == "d918ea6d"
    flat = ast.unparse(ast.parse(f"if True:\n{source}").body[0].body[0])
    assert fingerprints.of_source(flat) == fingerprints.of_source(source)
    edits = [
        ("1.0", "1"),
        ("= 0", "= False"),
        ("!=", "=="),
        ("c=None", "c"),
        ("[1:,", "[:1,"),
        ("@cache", "@other"),
        ("!r", ""),
    ]
    found = {fingerprints.of_source(source.replace(old, new)) for old, new in [("", ""), *edits]}
    assert len(found) == len(edits) + 1


def random_signature(rng):
    names = [name for name in "abc" if rng.random() < 0.8]
    split, required = rng.randint(0, len(names)), rng.randint(0, 3)
    kinds = [Parameter.POSITIONAL_OR_KEYWORD] * split + [Parameter.KEYWORD_ONLY] * 3
    defaults = [Parameter.empty] * required + [0] * 3
    parameters = [Parameter(name, kinds[n], default=defaults[n]) for n, name in enumerate(names)]
    parameters[split:split] = [Parameter("args", Parameter.VAR_POSITIONAL)] * (rng.random() < 0.3)
    function = lambda: None  # noqa: E731
    function.__signature__ = Signature(parameters + [Parameter("kw", Parameter.VAR_KEYWORD)] * (rng.random() < 0.3))
    return function


def takes(function, count, keywords):
    try:
        return bool(function.__signature__.bind(*range(count), **dict.fromkeys(keywords)))
    except TypeError:
        return False


def test_a_signature_with_no_finding_takes_every_call_of_the_original():
    rng, passed = random.Random(0), 0
    calls = [(count, keywords) for count in range(4) for keywords in ("", "a", "b", "c", "ab", "ac", "bc", "abc")]
    for _ in range(3000):
        original, patched = random_signature(rng), random_signature(rng)
        assert not signatures.misfits(original, original)
        is_closed = "*args" not in str(original.__signature__) and "**" not in str(original.__signature__)
        if is_closed and not signatures.misfits(original, patched):
            passed += 1
            assert all(takes(patched, *call) for call in calls if takes(original, *call))
    assert passed > 50


def test_other_patchers(toy):
    table = 'def patch(manager): manager.register_patch("lib.scale", None)'
    toy.write({"liger_kernel/__init__.py": "def scale(x, factor=2, *, exact=False): pass"})
    toy.write({"mindspeed/__init__.py": "", "mindspeed/features.py": table})
    toy.write({"train.py": "from mindspeed import megatron_adaptor"}).rules(rule("lib.scale", wrap="mine:forwards"))
    here = {"env": {"PYTHONPATH": toy.folder}}
    assert doctor(toy, *ONLY_MINE, **here)["said"]["MindSpeed"].startswith("note MindSpeed It is installed.")
    toy.write({"lib.py": "from liger_kernel import scale"})
    said = doctor(toy, "train.py", *ONLY_MINE, **here)["said"]
    assert said["MindSpeed"].startswith("warning MindSpeed It is imported by train.py, and patches the same as toy.r1.")
    assert said["Liger-Kernel"].startswith("warning Liger-Kernel It is in place") and "toy.r1" in said["Liger-Kernel"]


TORCH_ONLY = ["--disable", "*", "--enable", "device-torch"]


def test_the_real_torch_npu_without_cann_and_with_its_transfer(project, fake_npu):
    variables = {"PYTHONPATH": build.wheel(), "TORCH_TRANSFER_TO_NPU": 1}
    report = doctor(project, "--device", "npu", *TORCH_ONLY, env=variables)
    if report["device"] == "npu":
        pytest.skip("CANN is installed")
    assert "does not find CANN" in report["said"]["torch_npu"] and "set_env.sh" in report["said"]["torch_npu"]
    assert "npu was asked for" in report["said"]["device"] and not report["ok"]
    assert "TORCH_TRANSFER_TO_NPU" in report["said"]["torch_npu's transfer_to_npu"]


def test_a_torch_npu_for_another_torch(project):
    project.write({"site/torch_npu-2.1.0.dist-info/METADATA": "Name: torch_npu\nVersion: 2.1.0.post3"})
    report = doctor(project, *ONLY_MINE, env={"PYTHONPATH": project.folder / "site"})
    assert "is built for torch 2.1.0" in report["said"]["torch_npu"] and not report["ok"]


def test_a_run_passes_on_a_keyword_that_upstream_has_added(toy):
    toy.rules(rule("lib.scale")).write({"lib.py": textwrap.dedent(LIBRARY).replace("x * factor", "x * factor + exact")})
    assert toy.run("import lib; print(lib.scale(1, exact=True))").words == ["30"]
