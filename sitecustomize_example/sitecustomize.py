"""Starts autopatch in every Python process that has this folder on PYTHONPATH.

Any interpreter on the machine may run this file, Python 2 included, so it keeps to old syntax.
"""

import os
import sys


def _start_autopatch(folder):
    if "autopatch" not in sys.modules:
        from _frozen_importlib import module_from_spec
        from _frozen_importlib_external import PathFinder

        # Take the package that this file came with, and none of its neighbours: they may
        # belong to another environment. In a checkout it is beside this folder, in a wheel above it.
        parent = os.path.dirname(folder)
        home = os.path.dirname(parent) if os.path.basename(folder) == "_site" else parent
        spec = PathFinder.find_spec("autopatch", [home])
        if spec is None or spec.loader is None:
            spec = PathFinder.find_spec("autopatch")  # this file was copied elsewhere
        if spec is None or spec.loader is None:
            return
        sys.modules["autopatch"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["autopatch"])
    from autopatch.engine.gate import start

    start()


def _run_hidden_sitecustomize():
    """Python imports only the first sitecustomize on the path, so run the one that we hide."""
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _main():
    folder = os.path.dirname(os.path.abspath(__file__))
    ours_alone = os.path.basename(folder) in ("_site", "sitecustomize_example")
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if entry != folder]
    try:
        _run_hidden_sitecustomize()
    finally:
        if not ours_alone and folder in path:
            sys.path.insert(path.index(folder), folder)
        off = os.environ.get("AUTOPATCH", "").lower() in ("0", "false", "no", "off")
        if sys.version_info >= (3, 10) and not off:
            _start_autopatch(folder)


if __name__ == "sitecustomize":
    _main()
