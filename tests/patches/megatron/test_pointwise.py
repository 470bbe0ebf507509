"""The rotary and SwiGLU kernels under Megatron's names."""

from megatron_cases import megatron
from support import SCRIPTS


def test_rotary_and_swiglu_on_the_npu(project, npu):
    project.fork(megatron(target=npu), SCRIPTS / "megatron_pointwise.py").ok()
    assert [project.entry(f"kernels-megatron.{rule}")["calls"] for rule in ("rotary", "swiglu")] == [16, 2]
    reason = "interleaved pairs with a table for each sequence"
    assert project.report()["fallbacks"] == [{"operator": "npu_rotary_mul", "reason": reason, "calls": 4}]
