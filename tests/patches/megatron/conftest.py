import pytest

from megatron_cases import STOCK_OPTIONS, megatron
from support import Project


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Holds the weights and the figures of stock Megatron on one rank."""
    project = Project(tmp_path_factory.mktemp("reference"))
    project.fork(megatron(*STOCK_OPTIONS), "-m", "megatron_cases.train", "reference", ranks=1).ok()
    return project


@pytest.fixture(scope="session")
def launch(reference, tmp_path_factory):
    """Runs a script in a new folder, which has the reference's weights."""

    def launch(interpreter, *arguments, ranks):
        project = Project(tmp_path_factory.mktemp("megatron"))
        (project.folder / "weights").symlink_to(reference.folder / "weights")
        project.fork(interpreter, *arguments, ranks=ranks, timeout=600).ok()
        return project

    return launch
