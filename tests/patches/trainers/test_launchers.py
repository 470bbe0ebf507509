"""The launchers of DeepSpeed, Lightning and accelerate, given the options of a machine with GPUs."""

import json
import os
import socket
import sys

import pytest

pytestmark = pytest.mark.slow
BIN = os.path.dirname(sys.executable)
RECORD = """
def record(net, **facts):
    import json, torch, regression
    regression.assert_trained(dict(net.named_parameters()), torch.load("expected.pt"))
    with open(f"rank{torch.distributed.get_rank()}.json", "w") as file:
        json.dump({"device": net.computed_in[0], **facts}, file)
"""


@pytest.fixture
def launch(project, target):
    import torch

    from regression import plain_loop

    def run(script, *command, **variables):
        torch.save(plain_loop(), project.folder / "expected.pt")
        project.write({"main.py": script, "record.py": RECORD})
        project.autopatch("exec", "--", *command, "main.py", env={**target.env, **variables}, timeout=600).ok()
        ranks = [json.loads(path.read_text()) for path in sorted(project.folder.glob("rank*.json"))]
        assert [rank.pop("device") for rank in ranks] == [target.name] * 2
        return ranks

    return run


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.needs("deepspeed")
@pytest.mark.parametrize(
    ("flags", "variables", "cards"),
    [
        (["--num_gpus=2"], {}, "0,1"),
        (["--include=localhost:2,5"], {}, "2,5"),
        ([], {"CUDA_VISIBLE_DEVICES": "3,6"}, "3,6"),
        ([], {"AUTOPATCH_SET": "cpu_devices=2", "FAKE_NPU_COUNT": 2, "DS_ACCELERATOR": "cuda"}, "0,1"),
    ],
)
def test_deepspeed(launch, target, flags, variables, cards):
    script = """
        import os, deepspeed, torch
        from record import record
        from regression import ADAM, Net, own_batches
        net = Net()
        config = {"train_batch_size": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 3000}}
        config["optimizer"] = {"type": "AdamW", "params": ADAM}
        engine, *_ = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=config)
        for rows in own_batches():
            engine.backward(engine(rows.cuda()))
            engine.step()
        cards = os.environ.get("ASCEND_RT_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"]
        record(net, cards=cards, count=torch.cuda.device_count())
    """
    ranks = launch(script, f"{BIN}/deepspeed", f"--master_port={free_port()}", *flags, **variables)
    assert ranks == [{"cards": cards, "count": 2}] * 2


@pytest.mark.needs("lightning")
def test_lightning_starts_its_own_ranks(launch, target):
    script = """
        import lightning, torch
        from record import record
        from regression import ADAM, Net, batches
        fabric = lightning.Fabric(accelerator="gpu", devices=[1, 3])
        fabric.launch()
        net = Net()
        model, adam = fabric.setup(net, torch.optim.AdamW(net.parameters(), **ADAM))
        for rows in batches(fabric.global_rank):
            adam.zero_grad()
            fabric.backward(model(rows.cuda()))
            adam.step()
        record(net, index=torch.cuda.current_device())
        fabric.barrier()
    """
    assert launch(script, sys.executable) == [{"index": 1}, {"index": 3}]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("MULTI_GPU", {"gpu_ids": "all"}),
        ("FSDP", {"fsdp_config": {"fsdp_version": 2, "fsdp_cpu_ram_efficient_loading": True}}),
        pytest.param("DEEPSPEED", {"deepspeed_config": {"zero_stage": 1}}, marks=pytest.mark.needs("deepspeed")),
    ],
)
def test_accelerate_with_a_config_for_gpus(project, launch, kind, options):
    script = """
        import accelerate, torch
        from record import record
        from regression import ADAM, Net, own_batches
        accelerator, net = accelerate.Accelerator(), Net()
        loader = torch.utils.data.DataLoader(range(4), batch_size=2)
        model, adam, _ = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), **ADAM), loader)
        for rows in own_batches():
            accelerator.backward(model(rows.to(accelerator.device)))
            adam.step()
            adam.zero_grad()
        whole = Net()
        whole.load_state_dict({key: getattr(x, "full_tensor", x.clone)() for key, x in net.state_dict().items()})
        whole.computed_in = net.computed_in
        record(whole, is_kind=accelerator.distributed_type == KIND, is_cuda=accelerator.device.type == "cuda")
    """
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": kind, "num_processes": 2, **options}
    project.write({"config.json": json.dumps({**config, "use_cpu": False, "mixed_precision": "no"})})
    command = [f"{BIN}/accelerate", "launch", "--config_file=config.json", f"--main_process_port={free_port()}"]
    assert launch(script.replace("KIND", repr(kind)), *command) == [{"is_kind": True, "is_cuda": True}] * 2
