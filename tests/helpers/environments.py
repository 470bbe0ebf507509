"""Virtual environments for packages that are slow to install, or that cannot share one."""

import fcntl
import os
import re
import shutil
import sys
from functools import cache
from pathlib import Path

from support import ROOT, execute

LISTS, FOLDER = (ROOT / "tests/backends/environments", ROOT / "tests/matrix/cells"), ROOT / "build/environments"


@cache
def python(name):
    """Builds the environment of ``name.txt`` in one of ``LISTS``, if need be. It finds autopatch in this checkout."""
    requirements = next(path for place in LISTS for path in place.glob(f"{name}.txt"))
    wanted, folder = requirements.read_text(), FOLDER / name
    bases = [_packages(python(base)) for base in re.findall(r"(?m)^# on top of: (.*)", wanted)]
    interpreter, stamp = folder / "bin/python", folder / "installed.txt"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            execute([_interpreter_for(wanted), "-m", "venv", folder], ROOT).ok()
            (_packages(interpreter) / "beside.pth").write_text("".join(f"{path}\n" for path in (ROOT, *bases)))
            install = [interpreter, "-m", "pip", "install", "--no-compile"]
            execute([*install, "wrapt", "packaging", "-r", requirements], ROOT, timeout=3600).ok()
            for names in re.findall(r"(?m)^# without dependencies: (.*)", wanted):
                execute([*install, "--no-deps", *names.split()], ROOT, timeout=600).ok()
            stamp.write_text(wanted)
    return interpreter


def with_releases(requirements):
    """This interpreter's packages, with a few of them in other versions."""
    folder = FOLDER / "+".join(requirements)
    interpreter, stamp = folder / "bin/python", folder / "installed.txt"
    if not stamp.exists():
        execute([sys.executable, "-m", "venv", "--without-pip", folder], ROOT).ok()
        (_packages(interpreter) / "beside.pth").write_text(f"{ROOT}\n{_packages(Path(sys.executable))}\n")
        execute([interpreter, "-m", "pip", "install", "--no-compile", *requirements], ROOT, timeout=900).ok()
        stamp.touch()
    return interpreter


def _interpreter_for(wanted):
    """From the PATH, or else from pyenv."""
    if not (version := re.search(r"(?m)^# python: (.*)", wanted)):
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    for candidate in filter(
        None, [shutil.which(f"python{version[1]}"), *pyenv.glob(f"versions/{version[1]}.*/bin/python")]
    ):
        if execute([candidate, "-c", ""], ROOT).status == 0:  # a shim may have nothing behind it
            return candidate
    raise SystemExit(f"python{version[1]} is neither on the PATH nor in pyenv")


def _packages(interpreter):
    return next(interpreter.parent.parent.glob("lib/*/site-packages"))


if __name__ == "__main__":
    print(python(sys.argv[1]))
