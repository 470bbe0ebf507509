"""A user's pack can have each key that says how a built-in pack fails, stacks and compiles."""

import pytest

from support import rule, rule_file

F = "def f():\n    return 1\n"


def pack(*rules, keys, name="toy"):
    return rule_file(*rules, pack=name).replace("[pack]\n", f"[pack]\n{keys}\n")


def run(project, script, *packs):
    files = {f"{number}.toml": text for number, text in enumerate(packs)}
    return project.write({"a.py": F, **files}).run(script, env={"AUTOPATCH_RULES": ":".join(files)})


@pytest.mark.parametrize(("keys", "status", "out"), [("speed_only = true", 0, "1\n"), ("", 1, "")])
def test_a_failure_only_warns_in_a_pack_for_speed(project, keys, status, out):
    result = run(project, "import a; print(a.f())", pack(rule("a.f", wrap="fixes:broken"), keys=keys, name="kernels-x"))
    assert (result.status, result.out) == (status, out) and "no good" in result.err


@pytest.mark.parametrize(("keys", "expected"), [("order = 101", "20"), ("", "11"), ("order = 1", "11")])
def test_a_higher_order_wraps_around_a_lower(project, keys, expected):
    packs = pack(rule("a.f"), keys=keys), pack(rule("a.f", wrap="fixes:plus_one"), keys="", name="other")
    assert run(project, "import a; print(a.f())", *packs).words == [expected]


def test_a_pack_for_context_parallelism_is_off_without_it(project):
    assert run(project, "import a; print(a.f())", pack(rule("a.f"), keys="context_parallel = true")).words == ["1"]
    assert project.entry()["reason"] == "needs --cp above 1"


@pytest.mark.parametrize("keys", ['torchscript = "maybe"', 'order = "last"', "idempotent = 1"])
def test_a_wrong_value_names_its_key(project, keys):
    result = run(project, "import a", pack(rule("a.f"), keys=keys))
    assert result.status == 2 and f'[pack]: "{keys.split()[0]}" must be' in result.err


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("", ["10.0", "20.0"]), ('idempotent = true\ntorchscript = "stock"', ["100.0", "2.0"])],
    ids=["defaults", "as-a-compatibility-fix"],
)
def test_how_a_wrap_meets_tensor_subclasses_and_torchscript(project, keys, expected):
    project.write(
        {"b.py": "def g(x):\n    return x * 2", "mine.py": "def g(_):\n    def g(x): return x * 20\n    return g"}
    )
    script = """
        import torch, b
        class Sub(torch.Tensor): pass
        print(torch.nn.functional.softsign(torch.tensor(1e9).as_subclass(Sub)).item())
        print(torch.jit.script(b.g)(torch.ones(())).item())
    """
    rules = rule("torch.nn.functional.softsign"), rule("b.g", wrap="mine:g")
    assert run(project, script, pack(*rules, keys=keys)).words == expected
