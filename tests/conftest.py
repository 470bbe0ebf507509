from functools import cache
from importlib.metadata import distributions, version

import pytest
from packaging.requirements import Requirement

from support import MODES, Project
from targets import chosen

pytest.register_assert_rewrite("beside_stock", "formulas", "stock")
pytest_plugins = ["patched"]


def pytest_addoption(parser):
    about = "run the tests that take a device on this real one, and not on the CPU and the fake NPU"
    parser.addoption("--device", choices=["cpu", "npu", "cuda"], help=about)
    parser.addoption("--slow", action="store_true", help="also run the tests that do not fit into CI's time")


@cache
def is_installed(requirement):
    wanted = Requirement(requirement)
    return any(distributions(name=wanted.name)) and wanted.specifier.contains(version(wanted.name), prereleases=True)


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        """``slow(target="npu")`` holds only where the test's parameters begin so."""
        given = getattr(getattr(item, "callspec", None), "params", {})
        words = {name: getattr(value, "name", str(value)) for name, value in given.items()}
        marks = (mark.kwargs.items() for mark in item.iter_markers("slow"))
        return any(all(words[name].startswith(start) for name, start in mark) for mark in marks)

    for item in items:
        for mark in item.iter_markers("needs"):
            if not is_installed(*mark.args):
                item.add_marker(pytest.mark.skip(reason=f"needs {mark.args[0]}"))
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


def pytest_generate_tests(metafunc):
    # A rule has a target too, and some tests have a parameter of that name.
    has_its_own = any("target" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "target" in metafunc.fixturenames and not has_its_own:
        metafunc.parametrize("target", chosen(metafunc.config), ids=str, indirect=True, scope="session")


@pytest.fixture(scope="session")
def target(request):
    return request.param


@pytest.fixture(scope="session")
def npu(request):
    found = next((target for target in chosen(request.config) if target.name == "npu"), None)
    return found or pytest.skip("--device names another device")


@pytest.fixture(scope="session")
def fake_npu(npu):
    """For a test that counts, or that makes the card pose as another."""
    return npu if npu.is_fake else pytest.skip("needs the fake NPU")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param
