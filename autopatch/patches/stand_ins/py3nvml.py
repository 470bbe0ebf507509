"""Stands in for py3nvml, which keeps its copy of the bindings in a submodule of the same name."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location

__path__: list[str] = []
_spec = spec_from_file_location(f"{__name__}.py3nvml", os.path.join(os.path.dirname(__file__), "pynvml.py"))
assert _spec is not None and _spec.loader is not None
py3nvml = sys.modules[_spec.name] = module_from_spec(_spec)
_spec.loader.exec_module(py3nvml)
