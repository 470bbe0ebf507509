from pathlib import Path

import pytest

import checks
from support import Project

SCRIPTS = Path(__file__).parent / "scripts"
# Stock Megatron on a CPU, with only the rules without which experts, latent attention or checkpoints raise.
STOCK = {
    "AUTOPATCH_DISABLE": "kernels*,megatron*",
    "AUTOPATCH_ENABLE": "megatron-fallbacks.router-gemm,megatron-fallbacks.te-layers,"
    "megatron-fallbacks.quantized-tensor,megatron-fallbacks.checkpoint-format,"
    "megatron-layers.head-sizes,megatron-layers.expert-bias",
}


@pytest.fixture(scope="session")
def launch():
    def launch(project, script, *arguments, ranks=1, stock=False, **variables):
        environment = {"AUTOPATCH_DEVICE": "cpu", **checks.ON_PATH, **(STOCK if stock else {}), **variables}
        return project.start("runner", SCRIPTS / script, *arguments, ranks=ranks, env=environment, timeout=600)

    return launch


@pytest.fixture(scope="session")
def folder(tmp_path_factory, launch):
    """Holds the weights and the figures of stock Megatron on one rank."""
    project = Project(tmp_path_factory.mktemp("layouts"))
    launch(project, "train.py", "reference", stock=True).ok()
    return project
