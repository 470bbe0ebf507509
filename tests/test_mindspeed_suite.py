"""The MindSpeed suite of tools/launch_scripts: which scripts it counts, what it changes, and how it counts."""

import json
from dataclasses import dataclass
from pathlib import Path

from launch_scripts import mindspeed_parsing, mindspeed_scripts, mindspeed_training
from launch_scripts.runner import Outcome

SCRIPT = """
    export CUDA_DEVICE_MAX_CONNECTIONS=1 HCCL_CONNECT_TIMEOUT=60
    DATA="your data path"
    touch ran
    torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py --data-path $DATA --lr 1e-6 --train-iters 2000 \\
        --num-layers 64 --noop-layers 61,62,63 --hidden-size 7168 --num-attention-heads 128 --micro-batch-size 1 \\
        --global-batch-size 256 --pipeline-model-parallel-size 8 --first-k-dense-replace 3 --moe-layer-freq -1 --seq-aux
"""
FILES = {
    "a/train.sh": SCRIPT, "a/needs_settings.sh": '[ -z "$DATA" ] && exit\npython pretrain_gpt.py',
    "b/broken.sh": 'python pretrain_gpt.py "', "b/tune.sh": "# like pretrain_gpt.py\ntorchrun posttrain_gpt.py",
}  # fmt: skip


def load(project):
    return {Path(one.name).name: one for one in mindspeed_scripts.load("P", project.write(FILES).folder)}


def test_a_script_that_cannot_be_read_or_started_is_still_counted(project):
    scripts = load(project)
    faults = {name: bool(script.fault) for name, script in scripts.items()}
    assert faults == {"train.sh": False, "needs_settings.sh": True, "broken.sh": True}
    (job,) = scripts["train.sh"].jobs
    assert (job.ranks, job.variables) == (16, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    assert job.flags["--data-path"] == ["data/corpus"] and not (project.folder / "ran").exists()


def test_shrinking_keeps_every_flag_and_the_learning_rate(project):
    (job,) = load(project)["train.sh"].jobs
    flags = mindspeed_training.shrunk(job).flags
    assert flags.keys() - job.flags.keys() == {"--num-workers", "--log-interval"} and job.flags.keys() <= flags.keys()
    assert [flags[flag] for flag in ("--lr", "--moe-layer-freq", "--train-iters")] == [["1e-6"], ["-1"], ["40"]]
    assert [flags[flag] for flag in ("--num-layers", "--noop-layers")] == [["4"], ["3"]]


@dataclass
class Parsed:
    """Takes the runner's place, and gives these errors for the jobs."""

    results: Path
    errors: list
    code: str = ""

    def run(self, job):
        (self.results / "parsed.json").write_text(json.dumps(self.errors))
        return Outcome(None, [], str(self.results), "")


def test_refusals_count_against_the_target_and_are_listed_by_cause(project):
    scripts = [load(project)["train.sh"]] * 5
    refusal = "cannot be honoured.\n  --lora-r 8, --lora-alpha 2: No LoRA.\n  --fp8-format e4m3: No FP8."
    errors = [[refusal, None], [None, "AssertionError: odd"], *[[None, None]] * 3]
    section = mindspeed_parsing.section(scripts, Parsed(project.folder, errors), "P")
    assert section.passed and section.summary.startswith("4 of 5 ") and "and 3 also pass" in section.summary
    assert all(cause in section.body for cause in ("`--lora-r`: No LoRA.", "`--fp8-format`: No FP8.", "odd | 1"))
    errors[-1] = ["unrecognized arguments: --x", None]
    assert not mindspeed_parsing.section(scripts, Parsed(project.folder, errors), "P").passed
