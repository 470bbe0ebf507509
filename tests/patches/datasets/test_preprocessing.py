"""The data pipeline under --enable compat-data. "meta" plays the accelerator: its tensors have no values."""

import os
import pickle
from contextlib import contextmanager, suppress

import datasets
import pytest
import torch

import autopatch
import workers
from patched import IS_STOCK
from stock import fails_on_stock

pytestmark = [pytest.mark.patched(options=["--enable=compat*"], stock=True), pytest.mark.xdist_group("compat")]
ROWS = datasets.Dataset.from_dict({"n": [1, 2, 3, 4]})


@contextmanager
def default_device(name):
    torch.set_default_device(name)
    try:
        yield
        assert torch.empty(0).device.type == name
    finally:
        torch.set_default_device(None)


def total(row):
    return {"total": torch.ones(row["n"]).sum().item()}


@fails_on_stock("meta tensors")
def test_map_and_filter_run_on_the_cpu():
    with default_device("meta"):
        for processes in (None, 2):
            assert list(ROWS.map(total, num_proc=processes)["total"]) == [1, 2, 3, 4]
        assert list(ROWS.filter(lambda row: total(row)["total"] > 2)["n"]) == [3, 4]
        assert list(datasets.DatasetDict(train=ROWS).map(total)["train"]["total"]) == [1, 2, 3, 4]


@fails_on_stock("only available on CPU")
def test_streams_run_on_the_cpu():
    stream = pickle.loads(pickle.dumps(ROWS.to_iterable_dataset().map(total)))
    with default_device("meta"):
        found = [(row["total"], torch.empty(0).is_meta) for row in stream.filter(lambda row: total(row)["total"] > 2)]
    assert found == [(3, True), (4, True)]


def test_the_default_is_restored_after_an_error():
    with default_device("meta"), suppress(ZeroDivisionError):
        ROWS.map(lambda row: 1 / 0)


def test_on_cpu_with_a_generator():
    @autopatch.on_cpu
    def items():
        try:
            yield (yield torch.empty(0).device.type)
        except KeyError:
            yield torch.empty(0).device.type

    with torch.device("meta"):
        steps = items()
        found = next(steps), torch.empty(0).device.type, steps.send("sent"), steps.throw(KeyError())
    assert found == ("cpu", "meta", "sent", "cpu")


@pytest.mark.patched(alone=True)  # OpenMP cannot be stopped again
@fails_on_stock("the workers hang")
def test_workers_after_openmp_has_started():
    def work(row):
        is_patched = torch.cuda.is_available()
        return {"sum": torch.ones(10**6).mul(row["n"]).sum().item(), "pid": os.getpid(), "is_patched": is_patched}

    torch.set_num_threads(2)
    work({"n": 1})
    with workers.patience(4 if IS_STOCK else 120):
        mapped = ROWS.map(work, num_proc=2)
    assert list(mapped["sum"]) == [1e6, 2e6, 3e6, 4e6] and all(mapped["is_patched"])
    assert os.getpid() not in mapped["pid"] and torch.get_num_threads() == 2
