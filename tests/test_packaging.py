"""Installed outside the checkout, or straight from it on PYTHONPATH, autopatch trains the same."""

import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import ROOT, SITE, execute

SHIPPED = ["autopatch", "rules", "sitecustomize_example", "pyproject.toml", "README.md", "LICENSE"]
SCRIPT = "import autopatch, torch; print(torch.ones(2).cuda().sum().item(), autopatch.__file__)"
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

pytestmark = pytest.mark.xdist_group("packaging")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with the files that ship."""
    folder = tmp_path_factory.mktemp("source")
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add the sources"]):
        execute([*git, *command], folder).ok()
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    execute([*PIP, "wheel", "--no-deps", "--no-build-isolation", source], folder).ok()
    return next(folder.glob("*.whl"))


@pytest.fixture
def python(tmp_path):
    """A new environment without autopatch. It borrows this one's packages, but none of its .pth files."""
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env/lib").glob("*/site-packages"))
    for item in Path(sysconfig.get_path("purelib")).iterdir():
        if "autopatch" not in item.name and item.suffix != ".pth":
            (packages / item.name).symlink_to(item)
    assert execute([tmp_path / "env/bin/python", "-c", "import autopatch"], tmp_path).status == 1
    return tmp_path / "env/bin/python"


def test_wheel_has_one_package_and_never_asks_for_torch(wheel):
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.split("/")[0] for name in archive.namelist()}
        (info,) = tops - {"autopatch"}
        for path in (ROOT / "rules/mindspeed").iterdir():
            assert archive.read(f"autopatch/_rules/mindspeed/{path.name}") == path.read_bytes()
        metadata = archive.read(f"{info}/METADATA").decode()
    needs = [line.split()[1].partition(">")[0] for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    assert sorted(needs) == ["packaging", "tomli", "wrapt"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed(origin, source, wheel, python, tmp_path):
    what = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    execute([python, *PIP[1:], "install", "--no-deps", "--no-build-isolation", what], tmp_path).ok()
    program, variables = python.with_name("autopatch"), {"AUTOPATCH_DEVICE": "cpu"}
    site = execute([program, "path"], tmp_path).ok().out.strip()
    results = [
        execute([program, "-c", SCRIPT], tmp_path, variables),
        execute([python, "-c", SCRIPT], tmp_path, {**variables, "PYTHONPATH": site}),
    ]
    for total, file in (result.words for result in results):
        assert total == "2.0" and Path(file).is_relative_to(tmp_path / "env")
    assert execute([python, "-c", "import rules"], tmp_path).status == 1


def test_bare_checkout(python, tmp_path):
    for arguments, path in ((["-m", "autopatch"], ROOT), ([], SITE)):
        result = execute([python, *arguments, "-c", SCRIPT], tmp_path, {"PYTHONPATH": path, "AUTOPATCH_DEVICE": "cpu"})
        assert result.words == ["2.0", str(ROOT / "autopatch/__init__.py")]


def test_installation_without_its_rules_is_an_error(source, python, tmp_path):
    for name in ("autopatch", "sitecustomize_example"):
        shutil.copytree(source / name, tmp_path / name)
    result = execute([python, "-m", "autopatch", "-c", "print('ran')"], tmp_path)
    assert (result.status, result.out) == (2, "") and "no built-in rules" in result.err
