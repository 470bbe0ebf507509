"""The steps that a script marks for Nsight, and the older calls around the history of allocations."""

import multiprocessing
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.patched(library="torch", options=["--set=profile_dir=traces"])


def test_only_the_marked_steps_are_recorded(target):
    x = torch.ones(4, 4, device="cuda")
    x.sin()
    torch.cuda.cudart().cudaProfilerStart()
    x.tanh()
    torch.cuda.profiler.stop()
    x.cos()
    torch.cuda.profiler.stop()
    (trace,) = Path("traces").rglob("trace_view.json" if target.name == "npu" else "*.pt.trace.json")
    assert [f"aten::{name}" in trace.read_text() for name in ("sin", "tanh", "cos")] == [False, True, False]


def test_the_older_form_of_the_history_and_its_observer(target):
    torch.cuda.memory._record_memory_history(True, trace_alloc_max_entries=1000, trace_alloc_record_context=True)
    torch._C._cuda_attach_out_of_memory_observer(print)
    kept = torch.ones(1 << 18, device="cuda")
    snapshot = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(False)
    assert kept.nbytes in [block["requested_size"] for segment in snapshot["segments"] for block in segment["blocks"]]
    events = [event for event in snapshot["device_traces"][0] if event["action"] == "alloc"]
    assert any(event["size"] >= kept.nbytes and event["frames"] for event in events) == (target.name == "npu")


def test_utilization_in_a_fork_is_a_percentage():
    sum(range(3_000_000))
    torch.cuda.utilization()
    reading = multiprocessing.Value("i", -1)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: setattr(reading, "value", torch.cuda.utilization())
    )
    child.start()
    child.join(30)
    assert 0 <= reading.value <= 100
