"""Runs one program in a new folder: under autopatch on a device, or as its reference on stock libraries."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

from gallery.programs import HERE, Program
from gallery.verdicts import Run, training_fault

ROOT = HERE.parents[1]
OBSERVER = HERE / "observer"
# A program sees these variables and few of the user's, so it has no tokens, and its libraries call no service.
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "DO_NOT_TRACK": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",  # on a machine with a GPU, the reference would take it
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "LANG": "C.UTF-8",
}
_EXCEPTION = re.compile(r"(?m)^(?:\[rank\d+\]: ?)?((?:[\w.]*(?:Error|Exception)): .*|autopatch: (?:error|rule) .*)$")


@dataclass(frozen=True)
class Runner:
    program: Program
    python: Path  # the interpreter of the program's environment
    folder: Path  # holds a folder for each run of this program
    data: Path
    checkout: Path | None = None
    rules: list[Path] = field(default_factory=list)
    timeout: float = 600

    def on_device(self, device: str) -> Run:
        variables = {
            "PYTHONPATH": f"{ROOT / 'sitecustomize_example'}{os.pathsep}{OBSERVER}",
            "AUTOPATCH_DEVICE": device,
            "AUTOPATCH_RULES": os.pathsep.join(map(str, self.rules)),
            "AUTOPATCH_REPORT": str(self.folder / device / "report.json"),
        }
        self._lay_out(device)
        if device == "cpu":
            return self._run(device, [], variables)
        fake = [str(ROOT / "tools/fake-npu")]
        # The first use of the fake installs torch-npu, for which pip needs the user's own variables.
        subprocess.run([*fake, "true"], env={**os.environ, "PYTHON": str(self.python)}, check=True)
        variables |= {
            "PYTHON": str(self.python),
            "FAKE_NPU_COUNT": str(self.program.ranks),
            "FAKE_NPU_HOST_RANDOM": "1" if self.program.reference else "0",
        }
        return self._run(device, fake, variables)

    def reference(self) -> Run | None:
        """The run on stock libraries. A good one is kept until something that it depends on changes."""
        if self.program.reference is None:
            return None
        stamp, inputs = self.folder / "stock/inputs", self._fingerprint()
        if stamp.exists() and stamp.read_text() == inputs:
            return Run.read(self.folder / "stock/steps")
        stock = replace(self, program=self.program.with_cpu_options())
        work = stock._lay_out("stock")
        for name, pattern, replacement in self.program.reference.edits:
            text, count = re.subn(pattern, replacement, (work / name).read_text())
            if not count:
                return Run(f"{name} has no {pattern!r} to edit", {})
            (work / name).write_text(text)
        run = stock._run("stock", [], {"PYTHONPATH": str(OBSERVER)})
        if not training_fault(self.program, "cpu", run):
            stamp.write_text(inputs)
        return run

    def _sources(self) -> list[Path]:
        """The checkout's files that the program needs, relative to the checkout."""
        if self.checkout is None:
            return []
        files = (file for pattern in self.program.checkout.paths for file in self.checkout.glob(pattern))
        return sorted({file.relative_to(self.checkout) for file in files if file.is_file()})

    def _fingerprint(self) -> str:
        program = replace(self.program, project="", uses="", tolerance=0)
        digest = hashlib.sha256(repr((program, self.python, VARIABLES)).encode())
        data = sorted(
            file for name in program.data.values() for file in (self.data / name).rglob("*") if file.is_file()
        )
        for file in (OBSERVER / "sitecustomize.py", *data, *(self.checkout / name for name in self._sources())):
            digest.update(file.read_bytes())
        return digest.hexdigest()

    def _lay_out(self, name: str) -> Path:
        """Programs write beside their code, so each run has its own copy, and the checkout is only read."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        work = self.folder / name / "work"
        work.mkdir(parents=True)
        (self.folder / name / "steps").mkdir()
        for source in self._sources():
            shutil.copy(self.checkout / source, _with_parents(work / source))
        for path, data_set in self.program.data.items():
            shutil.copytree(self.data / data_set, work / path, dirs_exist_ok=True)
        for path, text in self.program.files.items():
            _with_parents(work / path).write_text(text)
        return work

    def _run(self, name: str, prefix: list[str], variables: dict[str, str]) -> Run:
        folder, port = self.folder / name, str(_free_port())
        variables = {
            **VARIABLES,
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "compiled"),
            "TORCH_EXTENSIONS_DIR": str(self.folder / "extensions"),
            "MASTER_PORT": port,
            "GALLERY_STEPS": str(folder / "steps"),
            **variables,
        }
        if name == "npu":  # autopatch would read an empty list of GPUs as "no cards"
            del variables["CUDA_VISIBLE_DEVICES"]
        command = [*prefix, "env", *shlex.split(self.program.command.replace("{port}", port))]
        work, log = folder / "work" / self.program.folder, folder / "log"
        assignments = [f"{key}={value}" for key, value in variables.items()]
        log.write_text(f"cd {shlex.quote(str(work))} && {shlex.join(['env', '-i', *assignments, *command])}\n\n")
        status = _call(command, work, variables, log, self.timeout)
        if status is None:
            return Run(f"it did not end in {self.timeout:g} s", {})
        if status != 0:
            return Run(_cause(log.read_text(errors="replace")) or f"exit status {status}", {})
        return Run.read(folder / "steps")


def _call(command: list[str], folder: Path, variables: dict[str, str], log: Path, timeout: float) -> int | None:
    """Returns the exit status, or None after a timeout."""
    with log.open("a") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, **streams)
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # A launcher's ranks have process groups of their own, so it gets time to end them before it is killed.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(40)


def _cause(log: str) -> str | None:
    """The exception that ended the program, rather than its launcher's complaint. It is cut to fit a table."""
    lines = [line for line in _EXCEPTION.findall(log) if not re.search("ChildFailedError|CalledProcessError", line)]
    return re.sub(r"(?<![\w.])/[^\s'\"]+/", ".../", lines[-1])[:160].strip() if lines else None


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
