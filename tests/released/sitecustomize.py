"""Starts autopatch in every Python process that has this folder on PYTHONPATH.

Any interpreter on the machine may run this file, Python 2 included, so it keeps to old syntax.
"""

import os
import sys


def _start_autopatch(folder):
    # Take the package that this file came with, and none of its neighbours, which may belong to another
    # environment. In a wheel this folder is inside it, in a checkout beside it. Searching would cost more.
    parent, _, name = folder.rpartition(os.sep)
    package = parent if name == "_site" else parent + os.sep + "autopatch"
    if "autopatch" not in sys.modules and os.path.isfile(package + os.sep + "_gate.py"):
        _load("autopatch", package + os.sep + "__init__.py", [package])
        sys.modules["autopatch"]._gate = _load("autopatch._gate", package + os.sep + "_gate.py", None)
    try:
        from autopatch._gate import start
    except ModuleNotFoundError:  # this file was copied elsewhere, and this interpreter has no autopatch
        return
    start()


def _load(name, file, path):
    from _frozen_importlib import module_from_spec
    from _frozen_importlib_external import SourceFileLoader, spec_from_file_location

    loader = SourceFileLoader(name, file)
    spec = spec_from_file_location(name, file, loader=loader, submodule_search_locations=path)
    module = sys.modules[name] = module_from_spec(spec)
    loader.exec_module(module)
    return module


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
    folder = __file__.rpartition(os.sep)[0]  # as it stands on sys.path
    ours_alone = folder.rpartition(os.sep)[2] in ("_site", "sitecustomize_example")
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if entry != folder]  # the script sees the path that it expects
    try:
        if folder in path:  # or the import would find this file again
            _run_hidden_sitecustomize()
    finally:
        if not ours_alone and folder in path:
            sys.path.insert(path.index(folder), folder)
        off = os.environ.get("AUTOPATCH", "").lower() in ("0", "false", "no", "off")
        if sys.version_info >= (3, 10) and not off:
            _start_autopatch(folder)


if __name__ == "sitecustomize":
    _main()
