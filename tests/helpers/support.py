"""Builds small projects on disk and runs them in real Python processes."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

HELPERS = Path(__file__).resolve().parent
ROOT = HELPERS.parents[1]
SCRIPTS = ROOT / "tests/scripts"
SITE = ROOT / "sitecustomize_example"
MODES = ("runner", "pythonpath", "exec")

# Most toy rules use these, so that a patched result is ten times the stock one.
FIXES = """
import functools

def times_ten(original):
    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        return original(*args, **kwargs) * 10
    return wrapper

def plus_one(original):
    return lambda *args, **kwargs: original(*args, **kwargs) + 1

def seven(*args, **kwargs):
    return 7

def eight(*args, **kwargs):
    return 8

def broken(original):
    raise ValueError("no good")

TWO = 2
"""


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def rule(target, **fields):
    if not fields.keys() & {"wrap", "replace", "add", "after_import"}:
        fields["wrap"] = "fixes:times_ten"
    return {"target": target, **fields}


def rule_file(*rules, pack="toy", tail=""):
    text = f'format = 1\n\n[pack]\nname = "{pack}"\n'
    for number, fields in enumerate(rules, 1):
        fields = {"id": f"r{number}", **fields}
        text += "\n[[rule]]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in fields.items())
    return text + textwrap.dedent(tail)


def clean_environment(**variables):
    drop = (
        "AUTOPATCH",
        "_AUTOPATCH",
        "PYTHONPATH",
        "PYTHONDONTWRITEBYTECODE",
        "RANK",
        "LOCAL_",
        "WORLD_SIZE",
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith(drop)}
    environment.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    environment["WANDB_MODE"] = "disabled"  # older Trainers report to whatever is installed
    return {**environment, **{name: str(value) for name, value in variables.items()}}


@dataclass
class Result:
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, f"status {self.status}\n{self.out}\n{self.err}"
        return self

    @property
    def words(self):
        return self.ok().out.split()


def execute(command, cwd, env=None, timeout=300, stdin=""):
    """Runs a command in its own process group, so that a timeout ends its ranks as well."""
    process = subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=clean_environment(**(env or {})),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    try:
        out, err = process.communicate(stdin, timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun's ranks have groups of their own, and it ends them on SIGTERM
        try:
            out, err = process.communicate(timeout=40)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            out, err = "", ""
        raise AssertionError(f"timed out after {timeout} s\n{out}\n{err}") from None
    return Result(process.returncode, without_gloos_greeting(out), err)


def without_gloos_greeting(out):
    """torch 2.9 prints this line on stdout, for each rank, and the ranks' lines may run into each other."""
    return re.sub(r"(?s)\[Gloo\] Rank .*? peer ranks is : \d+\n", "", out)


def torchrun(ranks):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}"]


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.has_rules = False
        self.write({"fixes.py": FIXES})

    def write(self, files):
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text), encoding="utf-8")
            # Python would take a file that was rewritten within a second, at the same size, for unchanged.
            for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*"):
                bytecode.unlink()
        return self

    def rules(self, *rules, **options):
        (self.folder / "rules.toml").write_text(rule_file(*rules, **options), encoding="utf-8")
        self.has_rules = True
        return self

    def python(self, *arguments, **options):
        return execute([sys.executable, *arguments], self.folder, **options)

    def autopatch(self, *arguments, **options):
        return self.python("-m", "autopatch", *arguments, **options)

    def fork(self, interpreter, *arguments, **options):
        """Runs ``python ARGUMENTS`` in a ``forks.Interpreter``, which has done the slow imports."""
        return interpreter.run(self.folder, *arguments, **options)

    def plain(self, script, **options):
        self.write({"main.py": script})
        return self.python("main.py", **options)

    def start(self, mode, *arguments, ranks=0, env=None, **options):
        """Runs ``python ARGUMENTS`` under autopatch, in one of the three ways, with a report."""
        variables = {"AUTOPATCH_REPORT": "report.json", **(env or {})}
        if self.has_rules:
            variables.setdefault("AUTOPATCH_RULES", "rules.toml")
        launcher = torchrun(ranks) if ranks else []
        if mode == "pythonpath":
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), str(variables.get("PYTHONPATH", ""))]))
            return self.python(*launcher, *arguments, env=variables, **options)
        if mode == "exec":
            return self.autopatch("exec", "--", sys.executable, *launcher, *arguments, env=variables, **options)
        return self.python(*launcher, "-m", "autopatch", *arguments, env=variables, **options)

    def run(self, script, mode="pythonpath", **options):
        self.write({"main.py": script})
        return self.start(mode, "main.py", **options)

    def report(self, name="report.json"):
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def entry(self, rule_id="toy.r1"):
        return next(entry for entry in self.report()["rules"] if entry["id"] == rule_id)
