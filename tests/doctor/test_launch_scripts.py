"""autopatch doctor on a launch script. If MEGATRON_LM names a checkout, one test asks Megatron's real parser."""

import json
import os

import pytest

NO_RULES = ["--disable", "device*,megatron*,kernels*,context-parallel*,compat*"]
# A checkout is only read, and needs a few packages that may be on the path.
FOR_CHECKOUT = {"PYTHONDONTWRITEBYTECODE": 1, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
SCRIPT = """\
    #!/bin/bash
    LAYERS=$1
    ARGS=(
        --num-layers $LAYERS --micro-batch-size 1
        --use-fused-rmsnorm
        --noop-layers 0
        --use-ascend-mc2
        --lora-r 8
        --cuda-graph-impl local
        --micro-batch-sise 1
        --hidden-size big
        --sliding-window $(cat window)
        --my-own
    )
    if [ -f fast ]; then ARGS+=(--use-sharp); fi
    touch ran
    torchrun --nproc_per_node 8 pretrain_gpt.py "${ARGS[@]}"
"""
WITHOUT_PARSER = {
    (5, "--use-fused-rmsnorm", "translated", True), (6, "--noop-layers", "translated", True),
    (7, "--use-ascend-mc2", "speed only", True), (8, "--lora-r", "refused", True),
    (9, "--cuda-graph-impl", "refused", True), (12, "", "unresolved", True),
    (12, "--sliding-window", "unresolved", True), (15, "--use-sharp", "refused", False),
}  # fmt: skip
WITH_PARSER = {*WITHOUT_PARSER, (10, "--micro-batch-sise", "unknown", True), (11, "--hidden-size", "refused", True)}
# The wheel of megatron-core has no megatron.training.
SMALL_PARSER = """
    def add_megatron_arguments(parser):
        for flag in ("--num-layers", "--micro-batch-size", "--hidden-size"):
            parser.add_argument(flag, type=int)
        parser.add_argument("--cuda-graph-impl")
        parser.add_argument("--use-sharp", action="store_true")
        return parser
"""


def doctor(project, *words):
    return project.python("-m", "autopatch", "doctor", *NO_RULES, *words)


def verdicts(report):
    return {(flag["line"], flag["flag"], flag["verdict"], flag["is_certain"]) for flag in report["launch"]["flags"]}


@pytest.mark.parametrize("parser", ["small", "real"])
def test_each_flag_gets_its_line_and_verdict(project, parser):
    project.write({"run.sh": SCRIPT, "pretrain_gpt.py": "parser.add_argument('--my-own')"})
    if parser == "small":
        project.write({"megatron/training/arguments.py": SMALL_PARSER})
    elif checkout := os.environ.get("MEGATRON_LM"):
        (project.folder / "megatron").symlink_to(os.path.join(checkout, "megatron"))
    else:
        pytest.skip("MEGATRON_LM names no checkout")
    options = NO_RULES if parser == "small" else []  # the real one does not import without autopatch's rules
    result = project.python("-m", "autopatch", "doctor", *options, "--json", "run.sh", "4", env=FOR_CHECKOUT)
    report = json.loads(result.out)
    assert verdicts(report) == WITH_PARSER and not report["launch"]["parser_error"]
    assert not (project.folder / "ran").exists()
    assert (result.status, report["format"], report["ok"], report["program"]) == (1, 1, False, None)
    found = {finding["subject"]: finding for finding in report["findings"]}
    assert (found["--lora-r"]["level"], found["--use-sharp"]["level"]) == ("fault", "warning")
    assert found["--micro-batch-sise"]["problem"].startswith("run.sh:10: ")
    assert 'Did you mean "--micro-batch-size"' in found["--micro-batch-sise"]["problem"]


@pytest.mark.slow
def test_without_a_checkout_it_says_what_it_could_not_check(project):
    project.write({"run.sh": SCRIPT})
    assert verdicts(json.loads(doctor(project, "--json", "run.sh", "4").out)) == WITHOUT_PARSER
    out = doctor(project, "run.sh", "4").out
    assert "run.sh:6  --noop-layers 0 -> noop_layers=0" in out and "run.sh:15  --use-sharp  (on a condition)" in out
    assert "were not looked for: megatron.training does not import" in out and out.endswith("2 faults, 2 warnings.\n")


@pytest.mark.slow
def test_the_flags_of_another_trainer_are_not_judged(project):
    project.write({"run": "#!/bin/sh\npython train.py --lora-r 8"})
    out = doctor(project, "run").ok().out
    assert "run starts train.py" in out and "its flags were not checked" in out and "refused" not in out


def test_a_script_that_bash_would_not_parse_is_a_usage_error(project):
    result = doctor(project.write({"run.sh": 'A="1\npython x.py'}), "run.sh")
    assert result.status == 2 and "cannot read run.sh:1: expected the end of this quote" in result.err
    result = doctor(project, "absent.sh", "4")
    assert result.status == 2 and "absent.sh: No such file" in result.err
