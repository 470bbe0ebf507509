"""Run PyTorch scripts written for CUDA on another device, by patching libraries as they load.

The names in ``__all__``, and ``autopatch.mindspeed``, are the whole public interface; every other submodule is private.
"""

# This module loads in every Python process, so it imports nothing until it is used.
__version__ = "0.1.0"
__all__ = ["AutopatchError", "activate", "deactivate", "on_cpu", "original", "register", "status"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from autopatch.patches.on_cpu import on_cpu
    from autopatch.runtime.api import AutopatchError, activate, deactivate, original, register, status
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'autopatch' has no attribute {name!r}")
        if name == "on_cpu":
            from autopatch.patches.on_cpu import on_cpu

            return on_cpu
        from autopatch.runtime import api

        return getattr(api, name)


def _boot(at_startup: bool = False) -> None:
    """Starts the engine. The import hook calls this when the engine is first needed."""
    from autopatch.runtime.boot import boot

    boot(at_startup)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
