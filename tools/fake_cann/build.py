"""Gets the torch-npu wheel, compiles the fake for it, and gives the variables that make a process load both."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib.metadata import distribution, distributions, version
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build/fake-cann"
# torch_npu links against these or opens them. All are links to libascendcl.so.
_LIBRARIES = (
    "hccl",
    "hcomm",
    "acl_op_compiler",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "opapi",
    "nnopbase",
    "ascend_hal",
    "msprofiler",
)
# The newest wheel for a torch, unless it is named here. 2.10.0.post4 is the one that vllm-ascend asks for, and
# torch 2.14.1 has no wheel of its own.
_WHEELS = {"2.10.0": "2.10.0.post4", "2.14.1": "2.14.0"}
_CANN_SYMBOL = r"(?:acl|Hccl|Msprof|rt[A-Z]|acltdt)\w*"


def variables(present: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to ``present``. The first call for a version of torch takes about a minute."""
    cann = _cann()

    def first_on(name: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), present.get(name)]))

    has_cuda = (_torch() / "lib/libtorch_cuda.so").exists()
    packages = [HERE.parent, *[HERE / "beside_cuda"] * has_cuda, *[wheel()] * (not _installed())]
    return {
        "_FAKE_CANN_LIBRARY": str(cann / "lib/libascendcl.so"),
        "_FAKE_CANN_WHEEL": str(wheel()),
        "LD_LIBRARY_PATH": first_on("LD_LIBRARY_PATH", cann / "lib"),
        "PYTHONPATH": first_on("PYTHONPATH", *packages),
        "ASCEND_HOME_PATH": str(cann),
        "ASCEND_OPP_PATH": str(cann / "opp"),
        "TASK_QUEUE_ENABLE": "0",  # a launch must be on the thread that then fills in its values
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",  # there is no virtual memory to map
    }


@cache
def wheel() -> Path:
    """The folder that holds torch_npu. It is kept out of the environment, where it would break torch."""
    if installed := _installed():
        return installed
    release = version("torch").partition("+")[0]
    wanted = _WHEELS.get(release, f"{release}.*")

    def install(folder: Path) -> None:
        print(f"Installing torch-npu {wanted} into {BUILD}", file=sys.stderr)
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:", f"--target={folder}"]
        _run([sys.executable, "-m", "pip", "install", *options, f"torch-npu=={wanted}"])

    return _once(f"torch-npu-{wanted.removesuffix('.*')}-{sys.implementation.cache_tag}", install)


def kernel_keeper() -> Path:
    """The library that ``old_torch.cpp`` gives for this torch."""
    source = HERE / "old_torch.cpp"

    def make(folder: Path) -> None:
        folder.mkdir()
        _compile([source], folder / "keeper.so", "-fno-access-control", f"-L{_torch()}/lib", "-lc10", "-ltorch_cpu")

    return (
        _once(f"keeper-{version('torch')}-{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}", make) / "keeper.so"
    )


def _installed() -> Path | None:
    return next((Path(str(found.locate_file(""))) for found in distributions(name="torch-npu")), None)


def _torch() -> Path:
    return Path(str(distribution("torch").locate_file("torch")))


def _compile(sources: list[Path], library: Path, *options: str) -> None:
    usual = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", f"-isystem{_torch()}/include"]
    _run(["g++", *usual, *map(str, sources), *options, f"-o{library}"])


@cache
def _cann() -> Path:
    sources = sorted((HERE / "native").iterdir())
    libraries = sorted((wheel() / "torch_npu/lib").glob("*.so"))
    inputs = [path.read_bytes() for path in (*sources, Path(__file__))]
    inputs += [f"{path} {path.stat().st_size}".encode() for path in libraries]

    def make(folder: Path) -> None:
        for name in ("lib", "compiler", "opp", "runtime"):  # torch_npu looks for these
            (folder / name).mkdir(parents=True)
        (folder / "symbols.inc").write_text(_symbols(libraries))
        _compile([path for path in sources if path.suffix == ".cpp"], folder / "lib/libascendcl.so", f"-I{folder}")
        for name in _LIBRARIES:
            (folder / f"lib/lib{name}.so").symlink_to("libascendcl.so")

    return _once(f"cann-{hashlib.sha256(b''.join(inputs)).hexdigest()[:16]}", make)


def _symbols(libraries: list[Path]) -> str:
    """Lists every kernel that the wheel names, and every function without which it would not load."""
    named = {name for path in libraries for name in re.findall(rb"aclnn[A-Z]\w+|aclStft|aclRfft1D", path.read_bytes())}
    kernels = {name.decode().removesuffix("GetWorkspaceSize") for name in named}
    linked = re.findall(
        rf"(?m) U ({_CANN_SYMBOL})$", _run(["nm", "--dynamic", "--undefined-only", *map(str, libraries)])
    )
    lines = [f"KERNEL({name})" for name in kernels] + [f"NOT_SIMULATED({name})" for name in set(linked)]
    return "\n".join(sorted(lines)) + "\n"


def _once(name: str, make: Callable[[Path], None]) -> Path:
    folder, partial = BUILD / name, BUILD / f"{name}.partial"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers start together
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(folder)
    return folder


def _run(command: list[str]) -> str:
    if not shutil.which(command[0]):
        raise SystemExit(f"fake-npu: {command[0]} is needed, and is not on the PATH.")
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"fake-npu: this command failed:\n  {' '.join(command)}\n{result.stderr}")
    return result.stdout
