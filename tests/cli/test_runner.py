"""A script cannot tell ``python -m autopatch`` from ``python``."""

import os
import signal
import subprocess
import sys

import pytest

from support import clean_environment, rule

PROBE = """
import atexit, inspect, pickle, signal, sys
class Mine: pass
atexit.register(lambda: print(len(pickle.dumps(Mine()))))
print(sys.argv, sys.path, __name__, globals().get("__file__"), __package__, type(__loader__), sorted(globals()))
print(len(inspect.stack()), sys.flags, sys.warnoptions, sys._xoptions, signal.getsignal(signal.SIGPIPE))
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["sub/probe.py", "--device", "x", "-q", "--", "", "--help"],
        ["-m", "sub.probe", "--rules", "x"],
        ["-msub.probe"],
        ["-c", PROBE, "list"],
        ["-", "word"],
        ["sub"],
        ["absent.py"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_same_as_python(project, arguments):
    project.write({"sub/probe.py": PROBE, "sub/__main__.py": PROBE})
    plain = project.python(*arguments, stdin=PROBE)
    assert plain.out or plain.status == 2
    assert project.autopatch("-q", *arguments, stdin=PROBE) == plain


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["-O", "-W", "ignore", "-X", "utf8", "-m", "autopatch"], ["-O", "-W", "ignore", "-X", "utf8"]),
        (["-OOm", "autopatch"], ["-OO"]),
        (["-b", "-mautopatch"], ["-b"]),
    ],
)
def test_interpreter_flags_reach_the_script(project, ours, theirs):
    project.write({"probe.py": PROBE})
    assert project.python(*ours, "-q", "probe.py") == project.python(*theirs, "probe.py").ok()


@pytest.mark.parametrize("flag", ["-E", "-I"])
def test_flags_that_would_run_unpatched_are_refused(project, flag):
    result = project.python(flag, "-m", "autopatch", "-c", "print('ran')")
    assert (result.status, result.out) == (2, "") and flag in result.err


@pytest.mark.parametrize(
    "script",
    [
        "def f(): 1 / 0\nf()",
        "raise SystemExit(7)",
        "raise SystemExit('why')",
        "import os; os.kill(os.getpid(), 15)",
    ],
)
def test_traceback_and_exit_status(project, mode, script):
    project.write({"a.py": "def f(): return 1"}).rules(rule("a.f"))
    plain = project.plain(f"import a\n{script}")
    assert plain.status != 0
    assert project.start(mode, "main.py", env={"AUTOPATCH_LOG": "quiet"}) == plain


def test_ctrl_c(project):
    project.write({"main.py": "import sys; print(flush=True); sys.stdin.read()"})
    process = subprocess.Popen(
        [sys.executable, "-m", "autopatch", "main.py"],
        cwd=project.folder,
        env=clean_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    )
    with process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        error = process.stderr.read().decode()
    assert "KeyboardInterrupt" in error and error.count("  File ") == 1


def test_nothing_is_loaded_from_the_working_directory(project):
    trap = "raise SystemExit('loaded from the working directory')"
    project.write(dict.fromkeys(("argparse.py", "tomllib.py", "rules/device-torch.toml", "rules.toml"), trap))
    project.write({"sub/main.py": "print('ran')"})
    assert project.autopatch("sub/main.py").words == ["ran"]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([], "nothing to run"),
        (["exec"], "nothing to run"),
        (["--devise", "cpu", "x.py"], 'Did you mean "--device"'),
        (["-u", "x.py"], "python -u -m autopatch"),
        (["--device"], "expected one argument"),
        (["--device", "gpu", "x.py"], 'unknown device "gpu"'),
        (["--set", "novalue", "x.py"], "KEY=VALUE"),
        (["--set", "cuda_visible=a", "x.py"], 'Did you mean "cuda_visible_to"'),
        (["--disable", "device-torhc", "x.py"], 'Did you mean "device-torch"'),
        (["--rules", "absent.toml", "x.py"], "absent.toml"),
        (["--report", ".", "x.py"], "is a folder"),
        (["explain"], "name of one rule"),
        (["explain", "device-torch.autocats"], '"device-torch.autocast"'),
        (["list", "extra"], "no arguments"),
    ],
)
def test_wrong_call(project, arguments, says):
    project.write({"x.py": "print('ran')"})
    result = project.autopatch(*arguments)
    assert (result.status, result.out) == (2, "") and says in result.err and "Traceback" not in result.err


def test_list_and_explain(project):
    project.write({"a.py": "print('imported')"})
    project.rules(rule("a.f", why="Because."), rule("a.g", device=["npu"]), rule("a.h", requires={"python": "<3"}))
    listing = project.autopatch("list", "--rules", "rules.toml", "--device", "cpu").ok().out
    assert [" ".join(line.split()) for line in listing.splitlines()[-3:]] == [
        "on toy.r1 wrap a.f",
        "off toy.r2 wrap a.g (for npu, and the device is cpu)",
        f"off toy.r3 wrap a.h (needs python<3, and found {sys.version.split()[0]})",
    ]
    assert "imported" not in listing.split()
    assert "on   toy.r2" in project.autopatch("--rules", "rules.toml", "list", "--device", "npu").ok().out
    explanation = project.autopatch("explain", "toy.r1", "--rules", "rules.toml").ok().out
    for part in ("Because.", "a.f", "fixes:times_ten", "rules.toml", "--disable toy.r1"):
        assert part in explanation


def test_console_script_is_the_same_program(project):
    program = os.path.join(os.path.dirname(sys.executable), "autopatch")
    project.write({"probe.py": PROBE})
    assert project.python(program, "-q", "probe.py") == project.python("probe.py").ok()
