import pytest

import faults
from support import MODES, Project
from targets import CPU, STAND_IN_NPU, Target


def pytest_addoption(parser):
    about = "run the tests that take a device on this real one, and not on the CPU and the stand-in NPU"
    parser.addoption("--device", choices=["cpu", "npu", "cuda"], help=about)


def _targets(config):
    device = config.getoption("--device")
    return [Target(device)] if device else [CPU, STAND_IN_NPU]


def pytest_generate_tests(metafunc):
    # A rule has a target too, and some tests have a parameter of that name.
    has_its_own = any("target" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "target" in metafunc.fixturenames and not has_its_own:
        metafunc.parametrize("target", _targets(metafunc.config), ids=str, indirect=True, scope="session")


@pytest.fixture(scope="session")
def target(request):
    return request.param


@pytest.fixture(scope="session")
def npu(request):
    found = next((target for target in _targets(request.config) if target.name == "npu"), None)
    return found or pytest.skip("--device names another device")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture(scope="session")
def fails_and_is_fixed(tmp_path_factory):
    return faults.runner(tmp_path_factory)
