"""NVML's queries: through the stand-in, or through NVIDIA's bindings if they are installed."""

import math
import os

import pytest

from targets import CPU


@pytest.fixture
def nvml():
    import pynvml

    pynvml.nvmlInit()
    yield pynvml
    pynvml.nvmlShutdown()


@pytest.mark.patched
def test_figures_are_the_devices_own(target, nvml):
    import torch

    handle, held = nvml.nvmlDeviceGetHandleByIndex(0), torch.ones(2**20, device="cuda")
    memory, (free, total) = nvml.nvmlDeviceGetMemoryInfo(handle), torch.cuda.mem_get_info()
    assert (memory.total, memory.used) == (total, total - memory.free)
    assert memory.free == pytest.approx(free, abs=total / 20)
    assert nvml.nvmlDeviceGetCount() == torch.cuda.device_count()
    assert nvml.nvmlDeviceGetName(handle) == torch.cuda.get_device_name()
    (process,) = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    assert process.pid == os.getpid() and process.usedGpuMemory >= held.nbytes
    with pytest.raises(nvml.NVMLError_InvalidArgument):
        nvml.nvmlDeviceGetHandleByIndex(torch.cuda.device_count())


@pytest.mark.patched
def test_what_cannot_be_measured_is_nan_unless_the_logger_handles_errors(target, nvml, capfd):
    handle = nvml.nvmlDeviceGetHandleByIndex(0)
    assert math.isnan(nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU))
    assert "Temperature cannot be measured" in capfd.readouterr().err
    try:
        outcome = nvml.nvmlDeviceGetPowerUsage(handle)
    except nvml.NVMLError as error:
        outcome = error.value
    assert outcome == nvml.NVML_ERROR_NOT_SUPPORTED
    with pytest.raises(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetEccMode(handle)


@pytest.mark.patched
def test_a_library_counts_no_gpus(target, nvml, project, monkeypatch):
    project.write({"site-packages/counter.py": "import pynvml\nCOUNT = pynvml.nvmlDeviceGetCount()"})
    monkeypatch.syspath_prepend(project.folder / "site-packages")
    import counter

    assert counter.COUNT == 0 < nvml.nvmlDeviceGetCount()


@pytest.mark.slow
def test_nvml_starts_before_torch_under_each_name(project):
    script = """
    from pynvml import *
    nvmlInit()
    print(nvmlDeviceGetCount())
    import nvidia_smi
    from py3nvml import py3nvml
    for module in (nvidia_smi, py3nvml):
        module.nvmlInit()
        print(module.nvmlDeviceGetName(module.nvmlDeviceGetHandleByIndex(0))[:3])
    """
    assert project.write({"main.py": script}).autopatch("main.py", env=CPU.env).words == ["1", "CPU", "CPU"]


@pytest.mark.slow
def test_cards_keep_the_machines_numbers(fake_npu, project):
    script = """
    import pynvml
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    print(*(pynvml.nvmlDeviceGetMemoryInfo(handle).total > 0 for handle in handles))
    """
    result = project.write({"main.py": script}).autopatch(
        "main.py", env={**fake_npu.env, "CUDA_VISIBLE_DEVICES": "1,3"}
    )
    assert result.words == ["False", "True", "False", "True"]
