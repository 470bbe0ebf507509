"""Virtual environments for packages that are slow to install, or that cannot share one."""

import fcntl
import re
import sys
from functools import cache

from support import ROOT, execute

LISTS, FOLDER = ROOT / "tests/backends/environments", ROOT / "build/environments"


@cache
def python(name):
    """Builds the environment of ``LISTS/name.txt`` if need be. It finds autopatch in this checkout."""
    wanted, folder = (LISTS / f"{name}.txt").read_text(), FOLDER / name
    bases = [_packages(python(base)) for base in re.findall(r"(?m)^# on top of: (.*)", wanted)]
    interpreter, stamp = folder / "bin/python", folder / "installed.txt"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            execute([sys.executable, "-m", "venv", folder], ROOT).ok()
            (_packages(interpreter) / "beside.pth").write_text("".join(f"{path}\n" for path in (ROOT, *bases)))
            install = [interpreter, "-m", "pip", "install", "--no-compile"]
            execute([*install, "wrapt", "packaging", "-r", LISTS / f"{name}.txt"], ROOT, timeout=3600).ok()
            for names in re.findall(r"(?m)^# without dependencies: (.*)", wanted):
                execute([*install, "--no-deps", *names.split()], ROOT, timeout=600).ok()
            stamp.write_text(wanted)
    return interpreter


def _packages(interpreter):
    return next(interpreter.parent.parent.glob("lib/*/site-packages"))


if __name__ == "__main__":
    print(python(sys.argv[1]))
