"""The import hook ("the gate"): a finder on ``sys.meta_path`` that notices when a module that rules patch loads.

This module runs at the start of every Python process. It imports only what the interpreter has
already loaded, and lies outside the engine's package because even an empty one costs 1% of start-up.
For the same reason ``start``, which decides whether the engine is needed yet, is here too.
"""

import _imp
import atexit
import os
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from importlib.util import module_from_spec
    from types import CodeType, ModuleType
    from typing import Any, Protocol

    class Listener(Protocol):
        """Receives the gate's import events. ``engine.session.Session`` implements it, and documents each method."""

        def before_load(self, name: str) -> None: ...
        def after_load(self, name: str, module: ModuleType) -> None: ...
        def tolerates(self, name: str, module: ModuleType, error: Exception) -> bool: ...
        def spec_of_added(self, name: str) -> ModuleSpec | None: ...
        def spec_to_load(self, name: str, installed: ModuleSpec | None) -> ModuleSpec | None: ...
        def code_for_main(self, name: str, loader: Any, code: CodeType) -> CodeType: ...
        def patch_main(self, name: str, module: Any) -> None: ...
        def finish(self) -> None: ...

else:
    from _frozen_importlib import module_from_spec

# The packages that rules/ patches, listed here so that start-up parses no TOML. A test compares them.
STOOD_IN_FOR = (
    "amp_C", "apex", "bitsandbytes", "flash_attn", "flash_attn_3", "flash_attn_interface", "liger_kernel", "mindspeed",
    "nvidia_smi", "py3nvml", "pynvml", "torch_npu", "triton", "xformers",
)  # fmt: skip
BUILT_IN_PACKAGES = (
    "accelerate", "datasets", "deepspeed", "diffusers", "emerging_optimizers", "lightning", "lightning_fabric",
    "mbridge", "megatron", "mindspore", "mindtorch", "msadapter", "pytorch_lightning", "torch", "torchvision",
    "transformers", "trl", *STOOD_IN_FOR,
)  # fmt: skip
# Holds "<fingerprint> <package> ..." once a process has validated the options.
CHECKED_VARIABLE = "_AUTOPATCH_CHECKED"
MAIN_VARIABLE = "_AUTOPATCH_MAIN"  # the pid of the script that the ``autopatch`` command started
_OPTIONS = ("RULES", "DEVICE", "ENABLE", "DISABLE", "CP", "SET", "REPORT", "STRICT", "CHECK", "LOG")


class WouldImport(BaseException):
    """Is raised instead of loading a module in a thread that may not import. ``except Exception`` misses it."""


class Gate:
    """Tells its listener when a watched module is about to load, and when its body has run."""

    def __init__(self) -> None:
        self.watched: set[str] = set()
        self.loading: set[str] = set()
        self.threads_barred_from_importing: set[int] = set()
        self.listener: Listener | None = None
        self.boot: Callable[[], None] | None = None  # sets the listener, when one is first needed
        self._finding: set[tuple[int, str]] = set()

    def open(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        self.watched.clear()
        self.listener = None
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Python holds its global import lock here: importing anything could deadlock another thread.
        if sys.meta_path[0] is not self:
            self._move_ahead()
        if name not in self.watched and not (
            self.threads_barred_from_importing and get_ident() in self.threads_barred_from_importing
        ):
            return None
        if (get_ident(), name) in self._finding:
            return None
        spec = self._ask(sys.meta_path[:], name, path, target)
        if name in STOOD_IN_FOR and get_ident() not in self.threads_barred_from_importing:
            spec = self._real_or_stand_in(name, spec)
        if spec is None:
            return self.listener.spec_of_added(name) if self.listener else None
        if spec.loader is None or hasattr(spec.loader, "exec_module"):
            spec.loader = Loader(spec)  # type: ignore[assignment]
        return spec

    def _real_or_stand_in(self, name: str, installed: "ModuleSpec | None") -> "ModuleSpec | None":
        """Asks the engine which of the two to load. That imports modules, so the global import lock is let go."""
        depth = 0
        try:
            while True:
                _imp.release_lock()
                depth += 1
        except RuntimeError:  # this thread holds it no longer
            pass
        try:
            listener = self.ready_listener()
            return listener.spec_to_load(name, installed) if listener else installed
        finally:
            for _ in range(depth):
                _imp.acquire_lock()

    def find_unhooked(self, name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
        """Returns the spec that the other finders give for a module. Nothing is imported."""
        # wrapt's finder would change the loader of a module that is running its body.
        return self._ask([finder for finder in sys.meta_path if not _is_wrapts(finder)], name, path, None)

    def _ask(
        self, finders: "Sequence[Any]", name: str, path: "Sequence[str] | None", target: "ModuleType | None"
    ) -> "ModuleSpec | None":
        key = (get_ident(), name)
        self._finding.add(key)
        try:
            for finder in finders:
                if finder is not self and hasattr(finder, "find_spec"):
                    spec: ModuleSpec | None = finder.find_spec(name, path, target)
                    if spec is not None:
                        return spec
            return None
        finally:
            self._finding.discard(key)

    def _move_ahead(self) -> None:
        """Moves the gate ahead of any finder that could load a watched module without asking it.

        wrapt's finder may stay in front, because it always asks the others.
        """
        for finder in sys.meta_path:
            if finder is self:
                return
            if not _is_wrapts(finder):
                # The old entry stays: removing it would make another thread's loop skip a finder.
                sys.meta_path.insert(0, self)
                return

    def ready_listener(self) -> "Listener | None":
        """Returns the listener, and first starts the engine if that was deferred."""
        if self.listener is None and self.watched and self.boot is not None:
            self.boot()
        return self.listener

    def finish(self) -> None:
        if self.listener is not None:
            self.listener.finish()


def _is_wrapts(finder: object) -> bool:
    return type(finder).__module__ == "wrapt.importer"


class Loader:
    """Wraps a watched module's loader to report the load. The real loader is put back before the body runs."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> "Any":
        return type(self._loader)

    def create_module(self, spec: "ModuleSpec") -> "ModuleType":
        if get_ident() in GATE.threads_barred_from_importing:
            raise WouldImport(spec.name)
        if listener := GATE.ready_listener():
            listener.before_load(spec.name)
        outermost, spec.loader = spec.loader, self._loader
        try:
            module = module_from_spec(spec)
            self._loader = spec.loader  # a namespace package gets its loader only now
        finally:
            spec.loader = outermost
        return module

    def exec_module(self, module: "ModuleType") -> None:
        name = self._spec.name
        if self._loader is None:  # a namespace package is being reloaded
            self.create_module(self._spec)
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        GATE.loading.add(name)
        try:
            GATE.ready_listener()  # a reload has not come through create_module
            self._loader.exec_module(module)
        except Exception as error:
            GATE.loading.discard(name)
            if GATE.listener is not None and GATE.listener.tolerates(name, module, error):
                return
            raise
        finally:
            GATE.loading.discard(name)
        if GATE.listener is not None:
            GATE.listener.after_load(name, module)

    def get_code(self, name: str) -> "CodeType | None":
        """Returns a module's code, with a patching call inserted if ``python -m name`` is about to run it."""
        code: CodeType | None = self._loader.get_code(name)
        if sys._getframe(1).f_globals.get("__name__") != "runpy":
            return code
        self._spec.loader = self._loader
        listener = GATE.ready_listener()
        return listener.code_for_main(name, self._loader, code) if listener and code else code


# Python hides frames with this file name from tracebacks and warnings, and the gate's should be hidden too.
Loader.exec_module.__code__ = Loader.exec_module.__code__.replace(co_filename="<frozen importlib._bootstrap>")

GATE = Gate()
atexit.register(GATE.finish)  # registered this early, it runs after the script's own handlers


def fingerprint(environment: "Mapping[str, str]") -> str:
    """Returns a digest of the options and the rule files' times and sizes, or "" when no option is set."""
    facts: list[object] = [environment.get("AUTOPATCH_" + option, "") for option in _OPTIONS]
    if not any(facts):
        return ""
    for path in environment.get("AUTOPATCH_RULES", "").split(os.pathsep):
        try:
            stat = os.stat(path)
            facts += [stat.st_size, stat.st_mtime_ns]
        except OSError:
            facts.append(None)
    return f"{int.from_bytes(ascii(facts).encode(), 'big') % (2**89 - 1):x}"


def start(boot: "Callable[..., None] | None" = None) -> None:
    """Installs the import hook. ``boot`` starts the engine, and is deferred to the first watched import if possible."""
    if GATE in sys.meta_path:
        return
    GATE.boot = boot = boot or sys.modules["autopatch"]._boot  # a copy of an older sitecustomize passes none
    GATE.open()
    GATE.watched.update(BUILT_IN_PACKAGES)
    choices = fingerprint(os.environ)
    checked = os.environ.get(CHECKED_VARIABLE, "").split()
    is_checked = not choices or checked[:1] == [choices]
    if choices and is_checked:
        GATE.watched.update(checked[1:])
    # The process that the user started must warn at exit about any rule of theirs that never applied.
    reports_on_rules = checked[1:] and os.environ.get(MAIN_VARIABLE) == str(os.getpid())
    if not is_checked or reports_on_rules or not GATE.watched.isdisjoint(sys.modules):
        boot(at_startup=True)
