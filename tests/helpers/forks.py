"""Runs scripts and ranks in forks of a process that has imported torch already, as importing is most of a test's time.

That process starts under ``autopatch exec`` with the job's options, so its libraries are patched as they load.
A test of start-up, of exit or of a launcher needs a new interpreter: see ``support.Project``.
"""

import atexit
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from support import HELPERS, Result, clean_environment, without_gloos_greeting
from targets import CPU, Target

PRELOADS = {
    "torch": ["pytest", "torch"],
    "transformers": [
        "pytest", "torch", "torch._dynamo", "transformers.models.auto.modeling_auto",
        "transformers.models.llama.modeling_llama", "transformers.trainer",
    ],
    "megatron": [
        "pytest", "torch", "torch._dynamo", "megatron.core", "megatron.core.models.gpt.gpt_layer_specs",
        "megatron.core.optimizer",
    ],
}  # fmt: skip
_MOST_WITH_OPTIONS = 3  # that stay: a server holds 400 MB, and few tests share one that has options
_servers = {}


@dataclass(frozen=True)
class Interpreter:
    """Jobs whose interpreters are equal are forks of one process."""

    target: Target = CPU
    options: tuple[str, ...] | None = ()  # autopatch's, or None for plain Python
    library: str | None = "transformers"  # a key of PRELOADS, or a module
    variables: tuple[tuple[str, object], ...] = ()
    python: str = sys.executable

    def run(self, folder, *arguments, ranks=0, timeout=300, variables=()):
        """Runs ``python ARGUMENTS`` in ``folder``, as torchrun would if there are ranks. The report goes there too."""
        server = _servers.pop(self, None) or _Server(self)
        for other in [other for other in reversed(_servers) if other.options][_MOST_WITH_OPTIONS:]:
            _servers.pop(other).close()
        try:
            status, out, err = server.run(Path(folder), list(map(str, arguments)), ranks, timeout, dict(variables))
        except BaseException:
            server.close()
            raise
        _servers[self] = server
        assert status is not None, f"timed out after {timeout} s\n{out}\n{err}"
        return Result(status, without_gloos_greeting(out), err)


STOCK = Interpreter(options=None)


class _Server:
    def __init__(self, interpreter):
        self._folder = Path(tempfile.mkdtemp(prefix="autopatch-forks-"))
        self._connection, theirs = multiprocessing.Pipe()
        # A driver that an import has started does not work in a fork.
        has_driver = interpreter.target.name != "cpu" and not interpreter.target.is_fake
        library = interpreter.library
        modules = [] if has_driver or not library else PRELOADS.get(library, [library])
        command = [interpreter.python, "-u", HELPERS / "fork_server.py", str(theirs.fileno()), *modules]
        if interpreter.options is not None:
            options = ["--report=report.json", *interpreter.options]
            command = [interpreter.python, "-m", "autopatch", "exec", *options, "--", *command]
        variables = {**interpreter.target.env, **dict(interpreter.variables), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        with theirs, open(self._folder / "log", "w") as log:
            self._process = subprocess.Popen(
                command, cwd=self._folder, env=clean_environment(**variables), pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip

    def run(self, folder, arguments, ranks, timeout, shared):
        out, err = self._folder / "out", self._folder / "err"
        for path in (out, err):
            path.write_text("")
        store = _store() if ranks else None
        variables = [shared | _variables_of(rank, ranks, store.port) for rank in range(ranks)] or [shared]
        job = {"folder": folder, "arguments": arguments, "ranks": variables, "timeout": timeout, "out": out, "err": err}
        try:
            self._connection.send(job)
            if not self._connection.poll(timeout + 300):  # the imports come first
                raise TimeoutError
            status = self._connection.recv()
        except (EOFError, OSError) as error:
            log = (self._folder / "log").read_text(errors="replace")
            raise AssertionError(f"The fork server gave no answer: {error!r}\n{log}") from None
        for report in self._folder.glob("report*.json"):
            shutil.move(report, folder / report.name)
        return status, out.read_text(errors="replace"), err.read_text(errors="replace")

    def close(self):
        self._connection.close()
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)


def _store():
    """As under torchrun, the ranks meet in a store that outlives them all, on a port that the system has picked."""
    from torch.distributed import TCPStore

    return TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60), wait_for_workers=False)


def _variables_of(rank, ranks, port):
    variables = {
        "RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_RUN_ID": "none",
    }  # fmt: skip
    return {name: str(value) for name, value in variables.items()}


@atexit.register
def close_all():
    while _servers:
        _servers.popitem()[1].close()
