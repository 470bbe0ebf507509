"""Handles the two ways in which MindSpeed's adaptor takes options without Megatron's parser, so that none is lost.

A trainer built on megatron-core passes them to ``repatch``, or leaves them in ``sys.argv`` for the adaptor to find.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from functools import wraps
from typing import Any

from autopatch.base.errors import AutopatchError
from autopatch.base.types import Function
from autopatch.runtime import api, current
from autopatch.table.flags import entries
from autopatch.table.flags.reading import Finding, read

_RULE = "device-mindspeed.mindspeed"
_CONFIG = "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__"


def repatch(args: Mapping[str, Any]) -> None:
    """Takes options by their names in argparse. It raises for each of MindSpeed's that would change the result."""
    parsed = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    changed = {name: value for name, value in args.items() if getattr(parsed, name, None) != value}
    flags = {_flag(name) for name in changed}
    lost = _lost(word for name, value in args.items() for word in _words(name, value))
    if lost := [finding for finding in lost if finding.flag in flags]:
        _report("repatch()", lost, stops=True)
    if parsed is not None:
        vars(parsed).update(changed)


def watch_flags() -> None:
    """Warns at the first ``TransformerConfig`` if MindSpeed's flags are given, and Megatron has not read them."""
    lost = _lost(sys.argv[1:])

    def warning_of_flags(original: Function) -> Function:
        @wraps(original)
        def __post_init__(*args: Any, **kwargs: Any) -> None:
            if "megatron.training.arguments" not in sys.modules:
                # The script's own parser may have a flag of the same name, so this is not an error.
                _report("the command line", lost, stops=False)
            original(*args, **kwargs)

        return __post_init__

    if lost:
        api.register(_CONFIG, wrap=warning_of_flags, id="unread-flags", pack="mindspeed-adaptor", optional=True)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _words(name: str, value: Any) -> list[str]:
    """Returns an option as a command line gives it. One that is off gives nothing."""
    if value is None or value is False or value in ("", []):
        return []
    values = value if isinstance(value, (list, tuple)) else [] if value is True else [value]
    return [_flag(name), *map(str, values)]


def _lost(words: Iterable[str]) -> list[Finding]:
    """Returns MindSpeed's flags among these, but for those that ask for what autopatch does anyway."""
    own = (finding for finding in read(list(words)).findings if finding.flag in entries.usages())
    return [finding for finding in own if finding.kind != "translated" or finding.becomes]


def _report(source: str, lost: list[Finding], *, stops: bool) -> None:
    assert current.run is not None
    if ignored := [finding.flag for finding in lost if finding.kind == "ignored"]:
        current.run.messages.warn(f"these options of {source} change no result, and are ignored: {', '.join(ignored)}")
    if causes := [f"\n  {finding.given}: {_cause(finding)}" for finding in lost if finding.kind != "ignored"]:
        message = f"MindSpeed would take these options from {source}, and they have no effect here:{''.join(causes)}"
        if stops:
            raise AutopatchError(f'autopatch: rule "{_RULE}": {message}')
        current.run.messages.warn(message)


def _cause(finding: Finding) -> str:
    if finding.kind == "refused":
        return finding.why
    instead = f" Give the model's config the equivalent of {finding.becomes}." if finding.becomes else ""
    return f"Only megatron.training's parser translates it.{instead}"
