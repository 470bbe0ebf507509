"""Machines where Transformer Engine or Apex is installed, and the helpers that Megatron builds."""

import pytest

from targets import CPU

BUILD = """
import torch
from megatron_cases import models
from megatron.core.datasets.utils import compile_helpers

if models.RELEASE > 12:
    from megatron.core.transformer.custom_layers import batch_invariant_kernels
compile_helpers()
models.start()
tokens = models.tokens(2, 8)
models.make_model(spec="te")(tokens, models.positions(tokens), None, labels=tokens).mean().backward()
print("trained")
torch.distributed.destroy_process_group()
"""
NO_DRIVER = "raise OSError('libcuda.so.1: cannot open shared object file')"


def test_an_extension_that_cannot_load_is_done_without(project):
    project.write({"transformer_engine/__init__.py": NO_DRIVER, "apex/__init__.py": "", "main.py": BUILD})
    one_rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    assert project.start("runner", "main.py", env={**CPU.env, **one_rank}).words == ["trained"]
    assert project.entry("megatron-fallbacks.hide-unusable")["status"] == "applied"


@pytest.mark.slow(target="npu")
@pytest.mark.parametrize("order", ["apex.optimizers, megatron.core", "megatron.core, apex.optimizers"])
def test_a_script_gets_the_stand_in_for_apex_and_megatron_does_not(project, target, order):
    script = f"""
    import {order}
    from megatron.core import optimizer
    from autopatch.patches.megatron import extensions
    print(apex.optimizers.FusedAdam.__name__, "apex" in optimizer.Adam.__module__, extensions.works("apex"))
    """
    assert project.run(script, env=target.env).words == ["FusedAdam", "False", "False"]


@pytest.mark.parametrize("device, code, hidden", [("npu", "", False), ("npu", NO_DRIVER, True), ("cpu", "", True)])
def test_only_an_unusable_extension_is_hidden(project, npu, device, code, hidden):
    project.write({"transformer_engine/__init__.py": "", "transformer_engine/pytorch.py": code})
    script = """
    import sys, autopatch, megatron
    print(sys.modules["transformer_engine"] is None)
    autopatch.deactivate()
    import transformer_engine
    """
    assert project.run(script, env=(npu if device == "npu" else CPU).env).words == [str(hidden)]
