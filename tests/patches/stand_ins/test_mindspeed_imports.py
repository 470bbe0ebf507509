"""The imports with which a script was ported to Ascend may stay: MindSpeed's adaptor and transfer_to_npu."""

import importlib.util
import json
import sys

import pytest

import autopatch
from forks import Interpreter


@pytest.mark.patched(alone=True)
def test_the_adaptor_applies_the_programs_patches_and_serves_nothing_else():
    import colorsys

    assert importlib.util.find_spec("mindspeed") is None
    from mindspeed.patch_utils import MindSpeedPatchesManager, is_megatron_training_available

    MindSpeedPatchesManager.register_patch("colorsys.rgb_to_hsv", lambda *color: "mine")
    assert colorsys.rgb_to_hsv(0, 0, 0) == (0, 0, 0)
    import mindspeed.megatron_adaptor
    from mindspeed import megatron_adaptor

    assert colorsys.rgb_to_hsv(0, 0, 0) == "mine" and megatron_adaptor is mindspeed.megatron_adaptor
    assert not is_megatron_training_available() and importlib.util.find_spec("mindspeed") is None
    with pytest.raises(BaseException, match=r"stands in for mindspeed, and does not serve mindspeed\.ops"):
        from mindspeed.ops import npu_rotary_position_embedding  # noqa: F401

    megatron_adaptor.repatch({"context_parallel_size": 1, "use_fused_swiglu": True, "o2_optimizer": False})
    assert not autopatch.status()["warnings"]
    megatron_adaptor.repatch({"reuse_fp32_param": True})
    assert "--reuse-fp32-param" in autopatch.status()["warnings"][0]
    with pytest.raises(autopatch.AutopatchError) as refusal:
        megatron_adaptor.repatch({"o2_optimizer": True, "noop_layers": "0,3"})
    assert "--o2-optimizer: " in str(refusal.value) and "noop_layers=0,3" in str(refusal.value)


@pytest.mark.patched(alone=True, library="megatron")
def test_flags_that_only_the_adaptor_would_read_get_a_warning():
    sys.argv[1:] = ["--epochs", "2", "--o2-optimizer"]
    import mindspeed.megatron_adaptor  # noqa: F401
    from megatron.core.transformer import TransformerConfig

    TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2)
    assert "no effect here:\n  --o2-optimizer" in autopatch.status()["warnings"][-1]


PORTED = """
    import importlib.util
    import autopatch, torch

    before = torch.ones, torch.Tensor.to, torch.Tensor.cuda, torch.jit.script, torch.cuda.synchronize
    import torch_npu
    import torch_npu.contrib.transfer_to_npu
    from torch_npu.contrib import transfer_to_npu

    assert before == (torch.ones, torch.Tensor.to, torch.Tensor.cuda, torch.jit.script, torch.cuda.synchronize)
    assert torch.ones(2).cuda().sum().item() == 2

    def imports_it():
        import torch_npu

    try:
        import torch_npu
        print(True)
    except ImportError:
        print(False)
    try:
        print(imports_it() is None)
    except Exception:
        print(False)
    print(hasattr(torch_npu, "npu_rms_norm"), hasattr(torch, "npu"), bool(importlib.util.find_spec("torch_npu")))
    assert not [rule for rule in autopatch.status()["rules"] if rule["status"] in ("missing", "failed")]
"""
LIBRARIES = """
    import accelerate.utils, transformers.utils
    from deepspeed.accelerator import get_accelerator

    print(accelerate.utils.is_npu_available(), transformers.utils.is_torch_npu_available())
    print(get_accelerator().device_name() == "npu", accelerate.PartialState().device.type == "npu")
"""


def test_transfer_to_npu_patches_nothing_and_only_a_real_torch_npu_is_found(project, target):
    project.write({"train.py": PORTED})
    found = Interpreter(target, library="torch").run(project.folder, "train.py").words
    assert found == [str(target.name == "npu")] * 5


@pytest.mark.slow
@pytest.mark.parametrize("disabled", ["kernels*", "kernels*,device-transformers,device-accelerate,device-deepspeed"])
def test_no_library_takes_the_stand_in_for_an_npu(project, disabled):
    words = project.run(PORTED + LIBRARIES, env={"AUTOPATCH_DISABLE": disabled}).words
    assert words.count("False") == 9 and "True" not in words


@pytest.mark.slow
def test_doctor_finds_no_fault_in_these_imports(project):
    script = "import torch_npu\nfrom torch_npu.contrib import transfer_to_npu\nimport mindspeed.megatron_adaptor"
    rules = ["--disable", "*", "--enable", "device-torch,device-mindspeed"]
    result = project.write({"train.py": script}).python("-m", "autopatch", "doctor", "--json", *rules, "train.py")
    report = json.loads(result.out)
    assert [line["verdict"] for line in report["porting"]] == ["served"] * 3 and not report["findings"]


def test_an_installed_mindspeed_is_left_alone_and_its_suites_are_told_what_to_run(project):
    project.write(
        {"site-packages/mindspeed/__init__.py": "", "site-packages/mindspeed/megatron_adaptor.py": "real = 1"}
    )
    script = "from mindspeed import megatron_adaptor; print(megatron_adaptor.real)"
    assert project.run(script, env={"PYTHONPATH": "site-packages"}).words == ["1"]
    project.write({"mindspeed_llm/__init__.py": "from mindspeed.features_manager import MindSpeedFeaturesManager"})
    assert "Run the launch script in a checkout of Megatron-LM" in project.run("import mindspeed_llm").err
