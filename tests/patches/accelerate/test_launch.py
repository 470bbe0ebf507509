"""accelerate under launchers that set no LOCAL_RANK. tests/backends runs the real msrun."""

import runpy
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import ROOT

missing_variables = runpy.run_path(str(ROOT / "autopatch/patches/accelerate/launchers.py"))["missing_variables"]
SLURM = {"SLURM_LOCALID": 1, "SLURM_PROCID": 5, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_NODELIST": "a[07-08,11],b"}
MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in [("LOCAL_RANK", 3), ("RANK", 3), ("SIZE", 4)]}
MPI["OMPI_COMM_WORLD_LOCAL_SIZE"] = 4
MSRUN = {"DEVICE_ID": 2, "MS_NODE_ID": 6, "MS_WORKER_NUM": 8, "MS_SCHED_HOST": "head", "MS_SCHED_PORT": 8118}
HYDRA = {"MPI_LOCALRANKID": 0, "PMI_RANK": 2, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 2}
NAMES = "LOCAL_RANK", "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
SCRIPT = """
    import os, torch, accelerate

    torch.cuda.set_device(int(os.environ["SLURM_LOCALID"]))
    torch.npu.init()

    def only_once(device):
        raise RuntimeError("the device is set already")

    torch.npu.set_device = only_once
    state = accelerate.PartialState()
    print(state.num_processes, state.local_process_index, state.device)
    state.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM, "1 5 8 a07 29500"),
        ({**SLURM, "SLURM_JOB_ID": 3, "SLURM_STEP_ID": 1, "SLURM_STEP_NUM_NODES": 1}, "1 5 8 127.0.0.1 29549"),
        ({**SLURM, **MPI}, "3 3 4 127.0.0.1 29500"),
        ({**SLURM, **MSRUN}, "2 6 8 head 8119"),
        (HYDRA, "0 2 4 - 29500"),
        ({**MPI, "MASTER_ADDR": "mine", "MASTER_PORT": 1, "LOCAL_RANK": -1}, "3 3 4 - -"),
        ({**MPI, "LOCAL_RANK": 0}, "- - - - -"),
        ({**MSRUN, "MS_ROLE": "MS_SCHED"}, "- - - - -"),
        ({"SLURM_LOCALID": 0, "SLURM_PROCID": 0, "SLURM_NTASKS": 8}, "- - - - -"),  # a batch script, with no srun
        ({**SLURM, "SLURM_STEP_NUM_TASKS": 1}, "- - - - -"),
        ({"DEVICE_ID": 3}, "- - - - -"),
    ],
)
def test_what_each_launcher_tells(variables, expected):
    found = missing_variables({name: str(value) for name, value in variables.items()})
    assert " ".join(found.get(name, "-") for name in NAMES) == expected


def two_tasks(project, npu, disabled):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": free.getsockname()[1]}

    def task(number):
        variables = {**npu.env, **step, "SLURM_LOCALID": number, "SLURM_PROCID": number, "AUTOPATCH_DISABLE": disabled}
        return project.start("runner", "main.py", env=variables)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(task, range(2)))


def test_two_tasks_of_srun(project, npu):
    project.write({"main.py": SCRIPT})
    alone = {**npu.env, **SLURM, "AUTOPATCH_DISABLE": "compat-launch"}
    assert project.start("runner", "main.py", env=alone).words[:2] == ["1", "0"]
    assert all("is set already" in result.err for result in two_tasks(project, npu, "compat-launch.keep-device"))
    assert [result.words for result in two_tasks(project, npu, "")] == [["2", "0", "npu:0"], ["2", "1", "npu:1"]]


def test_nodes_that_cannot_find_each_other(project):
    result = project.run("import accelerate; accelerate.PartialState()", env=HYDRA)
    assert result.status == 1 and "compat-launch.local-rank" in result.err and "Set MASTER_ADDR" in result.err
