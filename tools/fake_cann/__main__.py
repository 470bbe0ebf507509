"""Runs a command over the fake. ``tools/fake-npu`` starts this."""

import os
import sys

from fake_cann import build

if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
    print("usage: tools/fake-npu COMMAND [ARGS...]\ndocs/fake-npu.md lists the variables.", file=sys.stderr)
    sys.exit(2)
environment = {**os.environ, **build.variables(os.environ)}
environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
try:
    os.execvpe(sys.argv[1], sys.argv[1:], environment)
except OSError as error:
    print(f"fake-npu: cannot run {sys.argv[1]}: {error.strerror}", file=sys.stderr)
    sys.exit(127)
