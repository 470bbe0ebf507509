"""Trains one of MindSpeed's scripts for each of several model families, through Megatron-LM's pretrain_gpt.py."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from launch_scripts import page
from launch_scripts.mindspeed_scripts import Script
from launch_scripts.runner import Job, Runner
from launch_scripts.shrink import layout, number, shrink, with_steps
from launch_scripts.verdicts import training_fault

_EXAMPLES = "MindSpeed-LLM/examples/mcore"
FAMILIES = {
    "Llama 2": f"{_EXAMPLES}/llama2/pretrain_llama2_13b_pack_ptd.sh",
    "Qwen3": f"{_EXAMPLES}/qwen3_moe/pretrain_qwen3_30b_a3b_4K_ptd.sh",
    "DeepSeek-V3": f"{_EXAMPLES}/deepseek3/pretrain_deepseek3_671b_4k_ptd.sh",
    "Mixtral": "MindSpeed-LLM/tests/poc/mixtral_8x7b/pretrain_mixtral_8x7b_4k_256die_A3_ptd.sh",
    "GLM-4.5": f"{_EXAMPLES}/glm45-air/pretrain_glm45_air_106b_4k_A3_ptd.sh",
    "GPT-3": "MindSpeed/tests_extend/model_tests/perf_model/gpt_175b/pretrain_gpt3_175B_8k.sh",
    "Ling": f"{_EXAMPLES}/ling_v2/pretrain_ling_mini_16b_4k_ptd.sh",
    "MiniMax": f"{_EXAMPLES}/minimax27/pretrain_minimax27_229b_4K_A3_ptd.sh",
    "Phi-3.5": f"{_EXAMPLES}/phi35/pretrain_phi35_mini_A3_ptd.sh",
    "PLM": f"{_EXAMPLES}/plm/pretrain_plm_1point8b_ptd.sh",
    "Seed-OSS": f"{_EXAMPLES}/seed_oss/pretrain_seed_oss_36b_ptd_2k_A3.sh",
}
_DEVICES = {"cpu": "the CPU", "npu": "the fake NPU"}
# These scripts' learning rates are about 1e-6, at which a narrow model's loss does not move. So it stays wide, and runs
# until the rates add up to what bfloat16 can show in a weight.
_WIDTH = {"--hidden-size": ["768"], "--num-attention-heads": ["8"]}
_SUM_OF_RATES, _FEWEST_STEPS = 4e-5, 12
_AT_MOST = {
    "--padded-vocab-size": 384, "--first-k-dense-replace": 1, "--moe-intermediate-size": 32, "--n-group": 2,
    "--topk-group": 1, "--qk-rope-head-dim": 8, "--qk-nope-head-dim": 16, "--fix-sub-seq-length": 16,
    "--sliding-window": 8, "--recompute-num-layers": 1, "--recompute-norm-num-layers": 1,
    "--recompute-activation-function-num-layers": 1, "--rope-scaling-original-max-position-embeddings": 16,
}  # fmt: skip


def section(scripts: list[Script], runner: Runner, versions: str) -> page.Section | None:
    by_name, rows, passed = {script.name: script for script in scripts}, [], 0
    for family, name in FAMILIES.items():
        if name in by_name:
            job, result, has_trained = _train(by_name[name], runner)
            passed += has_trained
            rows.append((family, f"`{Path(name).name}`", layout(job) if job else "", result))
            print(f"{name}: {result}", flush=True)
    if not rows:
        return None
    summary = f"On {_DEVICES[runner.device]}, {passed} of {len(rows)} scripts of different families train."
    body = f"The scripts are those of {versions}. The runs are of {' and of '.join(runner.codes())}.\n\n"
    body += page.table(("Family", "Script", "Layout", "Loss"), rows)
    return page.Section(f"mindspeed on {runner.device}", summary, body, passed == len(rows))


def _train(script: Script, runner: Runner) -> tuple[Job | None, str, bool]:
    if not script.jobs:
        return None, str(script.fault), False
    job = shrunk(script.jobs[0])
    if "--enable-hf2mg-convert" in job.flags:  # the script starts from given weights, and never from random ones
        flags = {flag: values for flag, values in job.flags.items() if flag != "--enable-hf2mg-convert"}
        flags = with_steps(flags | {"--save": ["saved"], "--save-interval": ["1"], "--no-save-optim": []}, 2)
        weights = runner.run(replace(job, flags=flags), keep="saved")
        if weights.error:
            return job, f"fails to save weights to start from: {weights.error}", False
        _release(Path(weights.folder, "saved"))
        job = replace(job, flags=job.flags | {"--load": [f"../{Path(weights.folder).name}/saved"]})
    outcome = runner.run(job)
    if fault := training_fault(outcome):
        return job, f"fails: {fault} (run {Path(outcome.folder).name})", False
    losses = outcome.series()
    return job, f"{losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps", True


def _release(saved: Path) -> None:
    """Marks a checkpoint as a converter does, so that training starts from its weights at step 0."""
    for step in saved.glob("iter_*"):
        step.rename(saved / "release")
    (saved / "latest_checkpointed_iteration.txt").write_text("release")


def shrunk(job: Job) -> Job:
    """Adds the sizes that only MindSpeed's flags give to those that ``shrink`` changes."""
    small = shrink(job)
    steps = max(_FEWEST_STEPS, round(_SUM_OF_RATES / float(job.flags["--lr"][0])))
    flags = with_steps(small.flags | _WIDTH, steps)
    flags |= {flag: [str(min(number(flags, flag), most))] for flag, most in _AT_MOST.items() if flag in flags}
    stages, layers = number(flags, "--pipeline-model-parallel-size"), number(flags, "--num-layers")
    if "--moe-layer-freq" in flags and "--first-k-dense-replace" in flags:
        flags["--moe-layer-freq"] = job.flags["--moe-layer-freq"]  # to MindSpeed-LLM it is a number, even -1
    if "--noop-layers" in flags:
        layers = max(layers, 4)
        flags["--noop-layers"] = [str(layers - 1)]
    elif "--num-layer-list" in flags:
        layers = stages + 1
        flags["--num-layer-list"] = [",".join(["2"] + ["1"] * (stages - 1))]
    head = number(flags, "--kv-channels", number(flags, "--hidden-size") // number(flags, "--num-attention-heads"))
    for flag in {"--long-factor", "--short-factor"} & flags.keys():  # one for each pair of channels
        flags[flag] = [",".join(flags[flag][0].split(",")[: head // 2])]
    return replace(small, flags=flags | {"--num-layers": [str(layers)]})
