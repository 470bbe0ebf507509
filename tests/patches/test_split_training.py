"""Scripts under --cp 2 log what they log on half the ranks without it."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from forks import Interpreter
from support import SCRIPTS, Project

SCRIPT = SCRIPTS / "split_training.py"
WAYS = [
    "ddp", "fsdp2", "fsdp2, in parts", "fsdp2, bf16", "accelerate", "accelerate, dispatched",
    "accelerate, split batches", "trainer", "trainer, streamed",
    pytest.param("trainer, rebalanced", marks=pytest.mark.needs("transformers>=5")),
]  # fmt: skip
ONE_DEVICE = """
    import os, sys, torch, transformers

    torch.manual_seed(0)
    sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.2)).cuda()
    optimizer, rank = torch.optim.SGD(model.parameters(), 0.5), os.environ.get("RANK", "0")
    if "ddp" in sys.argv:
        torch.distributed.init_process_group("nccl")
        model = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(3):
        ids = torch.randint(49, (2, 19)).cuda() + (rank == "3" and step == 1)
        loss = model(ids, labels=ids).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        if rank == "0":
            print(loss.item(), norm.item())
"""


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """The split run is two torchrun nodes of two ranks."""
    project = Project(tmp_path_factory.mktemp("split_training"))
    project.fork(Interpreter(), SCRIPT, "whole.json", ranks=2, timeout=600).ok()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def node(number):
        place = ["--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        launcher = ["-m", "torch.distributed.run", *place, "--nproc-per-node=2"]
        options = ["--cp", "2", "--strict", "--report", "report.json"]
        return project.python(*launcher, "-m", "autopatch", *options, SCRIPT, "split.json", timeout=600)

    with ThreadPoolExecutor() as pool:
        for result in list(pool.map(node, range(2))):
            result.ok()
    return project.report("whole.json"), project.report("split.json"), project.report()


@pytest.mark.xdist_group("split_training")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.needs("transformers>=4.57")
def test_two_groups_of_two_are_two_replicas(logs, way):
    whole, split, _ = logs
    assert split[way] == pytest.approx(whole[way], rel=2e-2 if "bf16" in way else 1e-5)


@pytest.mark.xdist_group("split_training")
@pytest.mark.needs("transformers>=4.57")
def test_the_report_shows_that_every_call_was_split(logs):
    report = logs[2]
    entries = [entry for entry in report["layers"] if entry["rule"] == "context-parallel-transformers.split"]
    assert report["cp"] == 2 and entries and all(entry["fused"] and not entry["stock"] for entry in entries)
    idle = {rule["id"] for rule in report["rules"] if rule["status"] == "applied" and rule["calls"] == 0}
    idle = {name for name in idle if "all-gather" not in name and "deepspeed" not in name}
    assert not {name for name in idle if name.startswith(("context-parallel-accelerate", "context-parallel-torch"))}


@pytest.mark.slow
@pytest.mark.needs("transformers>=4.57")
def test_a_script_for_one_device_without_kernels(project):
    expected = [float(word) for word in project.run(ONE_DEVICE, "runner").words]
    variables = {"AUTOPATCH_CP": 2, "AUTOPATCH_DISABLE": "kernels*", "AUTOPATCH_STRICT": 1}
    found = project.start("exec", "main.py", ranks=2, env=variables).words
    assert len(found) == 6 and [float(word) for word in found] == pytest.approx(expected, rel=1e-5)


@pytest.mark.xdist_group("split in two")
@pytest.mark.needs("transformers>=4.57")
def test_different_batches_in_one_group_end_the_whole_job(project):
    result = project.write({"main.py": ONE_DEVICE}).fork(Interpreter(options=("--cp=2",)), "main.py", "ddp", ranks=4)
    assert result.status == 1 and len(result.out.split()) <= 2
    assert "ranks 2 and 3 share each sequence, but were given different batches" in result.err


@pytest.mark.needs("transformers>=4.57")
def test_without_a_launcher_through_the_variable(project):
    result = project.run(ONE_DEVICE, env={"AUTOPATCH_CP": 2})
    assert (result.status, result.out) == (1, "")
    assert "torchrun --nproc-per-node 2 -m autopatch --cp 2 main.py" in result.err


@pytest.mark.needs("transformers<4.57")
def test_an_older_transformers_is_refused(project):
    result = project.run(ONE_DEVICE, env={"AUTOPATCH_CP": 2})
    assert (result.status, result.out) == (1, "") and "--cp needs transformers 4.57 or later" in result.err
