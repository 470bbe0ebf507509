"""Whole programs on packages that are slow to install. tests/backends/run runs these."""

import json
import os
import re
import socket

import pytest

import environments
from support import ROOT, execute


def test_the_example_trains_only_under_autopatch(tmp_path):
    python, script = environments.python("mindspore"), ROOT / "examples/mindspore_train.py"
    stock = execute([python, script], tmp_path)
    assert stock.status == 1 and "should be same as" in stock.err
    patched = execute([python, "-m", "autopatch", "--strict", script], tmp_path).ok()
    first, last = map(float, re.findall(r"loss (\S+)", patched.out))
    assert last < first / 3 and "device mindspore" in patched.err


@pytest.mark.parametrize("environment", ["mindspore", "adapter", "vision"])
def test_doctor_finds_no_fault(tmp_path, environment):
    report = json.loads(
        execute([environments.python(environment), "-m", "autopatch", "doctor", "--json"], tmp_path).out
    )
    assert [finding for finding in report["findings"] if finding["level"] == "fault"] == []


def test_what_the_real_msrun_tells(tmp_path):
    python = environments.python("mindspore")
    (tmp_path / "main.py").write_text(
        "import json, os, autopatch\n"
        "from autopatch.patches.accelerate.launchers import missing_variables\n"
        "found = missing_variables(os.environ)\n"
        "json.dump(found, open(f\"{autopatch.status()['rank']}.json\", 'w'))\n"
    )
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    msrun = [python.with_name("msrun"), "--worker_num=2", "--local_worker_num=2", "--join=True"]
    path = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}  # msrun starts "python"
    place = ["--master_addr=127.0.0.1", f"--master_port={port}"]
    execute([python, "-m", "autopatch", "exec", "--", *msrun, *place, "main.py"], tmp_path, path).ok()
    for rank in "01":
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert (found["LOCAL_RANK"], found["RANK"], found["WORLD_SIZE"]) == (rank, rank, "2")
    assert json.loads((tmp_path / "None.json").read_text()) == {}  # the scheduler
