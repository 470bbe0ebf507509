"""A user's rules under --check."""

from support import rule

KERNEL = "def double(x): return x * 2\nclass Layer: pass"


def test_a_rule_file_opts_in_and_any_rank_speaks(project):
    project.write({"kernel.py": KERNEL}).rules(rule("kernel.double", check=True), tail="[settings]\ncheck = true")
    script = "import torch, kernel\nprint(kernel.double(torch.ones(())).item())"
    result = project.run(script, env={"RANK": 1})
    assert result.words == ["2.0"] and "error 9.0e+00" in result.err and "--disable toy.r1" in result.err
    assert "error 9.0e+00" in project.report("report.1.json")["checks"][0]["mismatch"]
    stopped = project.start("runner", "--strict", "main.py")
    assert (stopped.status, stopped.out) == (1, "") and "toy.r1: FAILED" in stopped.err


def test_nothing_to_compare_is_a_warning(project):
    project.write({"kernel.py": KERNEL}).rules(rule("kernel.double", check=True))
    result = project.run("import kernel; print(kernel.double(1))", env={"AUTOPATCH_CHECK": 1})
    assert result.words == ["20"] and "--check compared nothing" in result.err


def test_only_a_function_with_an_original_can_opt_in(project):
    project.write({"kernel.py": KERNEL}).rules(rule("kernel.other", add="fixes:seven", check=True))
    result = project.run("import kernel")
    assert result.status == 2 and "needs an original" in result.err
    result = project.rules(rule("kernel.Layer", replace="builtins:dict", check=True)).run("import kernel")
    assert result.status == 1 and "make its forward the target" in result.err


def test_a_setting_may_be_called_check(project):
    project.rules(tail='[[setting]]\nname = "check"\ndefault = 1\n[settings]\ncheck = 3')
    result = project.run("import autopatch; print(autopatch.status()['settings']['check'])")
    assert result.words == ["3"] and "--check" not in result.err
