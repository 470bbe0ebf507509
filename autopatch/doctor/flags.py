"""Says what becomes of each flag that a launch script gives to Megatron. It runs in doctor's child process."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from autopatch.base.errors import nearest
from autopatch.doctor.examine import Unloadable, describe_error
from autopatch.doctor.flag_report import Entry, Report, Verdict
from autopatch.doctor.shell.launches import Argument, Launch, Script
from autopatch.doctor.shell.text import Place
from autopatch.table.flags import entries, reading
from autopatch.table.flags.command_line import CommandLine

_ARGUMENTS = "megatron.training.arguments"
_SIGNS_OF_MEGATRON = {"--num-layers", "--seq-length", "--micro-batch-size", "--tensor-model-parallel-size"}
_VERDICTS: dict[str, Verdict] = {"translated": "translated", "ignored": "speed only", "refused": "refused"}


def examine(script: Script, load: Callable[[str], None]) -> Report:
    """``load`` imports a module, or raises ``Unloadable``."""
    launches = [launch for launch in script.launches if _is_megatron(launch)]
    parser, parser_error = None, ""
    try:
        parser = _megatron_parser(launches[0], load) if launches else None
    except Unloadable as failure:
        parser_error = f"{failure.module} does not import ({describe_error(failure.error).rstrip('.')})"
    except Exception as error:
        parser_error = f"Megatron's parser cannot be built ({describe_error(error).rstrip('.')})"
    found = {launch: list(_Flags(launch, parser).entries()) for launch in launches}
    lines: list[Entry] = []
    for launch in launches:
        paths = [found[other] for other in launches if other.program.place == launch.program.place]
        lines += (entry._replace(is_certain=all(entry in path for path in paths)) for entry in found[launch])
    lines += (Entry(*place, "", "", "unresolved", why) for place, why in script.doubts)
    lines += (Entry(*place, "", "", "mistake", why) for place, why in script.mistakes)
    others = [launch for launch in script.launches if launch not in launches]
    return Report(_names(launches), _names(others), parser_error, sorted(set(lines)))


def _names(launches: Sequence[Launch]) -> list[str]:
    return list(dict.fromkeys(launch.program.text for launch in launches))


def _source(launch: Launch) -> str:
    try:
        return Path(launch.folder, launch.program.text).read_text("utf-8", "replace")
    except (OSError, ValueError):
        return ""


def _is_megatron(launch: Launch) -> bool:
    has_its_flags = len(_SIGNS_OF_MEGATRON.intersection(CommandLine(launch.words()).flags())) > 1
    return has_its_flags or "megatron.training" in _source(launch)


def _megatron_parser(launch: Launch, load: Callable[[str], None]) -> argparse.ArgumentParser:
    """Builds the parser of a checkout around the program, on the script's PYTHONPATH or around the script."""
    path = [f"{entry}/megatron" for entry in launch.variables.get("PYTHONPATH", "").split(":") if entry]
    starts = (*(Path(launch.folder, name) for name in (launch.program.text, *path)), Path(launch.program.place.file))
    for folder in (parent for start in starts for parent in Path(os.path.abspath(start)).parents):
        if os.path.isfile(folder / "megatron/training/arguments.py"):
            sys.path.insert(0, str(folder))
            break
    load(_ARGUMENTS)
    parser: argparse.ArgumentParser = sys.modules[_ARGUMENTS].add_megatron_arguments(_Parser(allow_abbrev=False))
    return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class _Given(argparse.Namespace):
    """Takes the place of Megatron's parsed arguments where there is no checkout to parse them."""

    def __getattr__(self, name: str) -> None:
        return None


class _Flags:
    def __init__(self, launch: Launch, parser: argparse.ArgumentParser | None) -> None:
        self._launch, self._parser = launch, parser
        self._given = _by_flag(launch.arguments)
        self._defined: dict[str, Any] = {}
        if parser is not None:
            own = re.findall(r"""add_argument\(\s*(?:["']-\w["'],\s*)?["'](--[\w-]+)""", _source(launch))
            self._defined = {**dict.fromkeys(own), **parser._option_string_actions}
        self._reading = reading.read(self._words(), self._defined)

    def entries(self) -> Iterator[Entry]:
        for argument in (self._launch.program, *self._launch.arguments):
            yield from (Entry(*place, "", "", "unresolved", why) for place, why in argument.doubts)
        for finding in self._reading.findings:
            verdict = "differs" if finding.warn and finding.kind == "translated" else _VERDICTS[finding.kind]
            if verdict == "refused" and self._lacks_a_value(finding):
                yield self._entry(finding.flag, "unresolved", "It cannot be judged without a value that is not known.")
            else:
                yield self._entry(finding.flag, verdict, finding.why, finding.becomes)
        line = CommandLine(self._reading.argv)
        parsed = self._parser.parse_args([]) if self._parser else _Given()
        for flag in line.flags():
            yield from self._parse(flag, line.values(flag) or [], parsed)
        vars(parsed).update(self._reading.attributes)
        yield from self._unsupported(line, parsed)

    def _words(self) -> list[str]:
        """An unknown word after a flag that takes no value is more flags, and is left out."""
        words: list[str] = []
        for argument in self._launch.arguments:
            usage = entries.usages().get(words[-1]) if words else None
            if argument.is_known or usage is None or usage.takes:
                words.append(argument.text)
        return words

    def _is_known(self, flag: str) -> bool:
        """A flag that only unset variables follow may be missing its value because of them."""
        first, *values = self._given.get(flag) or [self._launch.program._replace(doubts=(), is_known=True)]
        return all(word.is_known for word in (first, *values)) and bool(values or not first.doubts)

    def _lacks_a_value(self, finding: reading.Finding) -> bool:
        named = [finding.flag] if finding.why.startswith("It takes") else []
        needed = re.findall(r"^It needs (--[\w-]+), whose value", finding.why)
        return not all(map(self._is_known, named + needed))

    def _parse(self, flag: str, values: list[str], parsed: argparse.Namespace) -> Iterator[Entry]:
        if self._parser is None:
            setattr(parsed, flag[2:].replace("-", "_"), values[0] if values else True)
        elif flag not in self._defined:
            if flag not in self._given or self._given[flag][0].is_known:
                hint = nearest(flag, [*self._defined, *entries.usages()])
                hint *= "Did you mean" in hint
                yield self._entry(flag, "unknown", f"Neither Megatron nor the table of MindSpeed's flags has it.{hint}")
        elif self._defined[flag] is not None and flag != "--help":
            try:
                if extra := self._parser.parse_known_args([flag, *values], parsed)[1]:
                    raise ValueError(f"these words are left over: {shlex.join(extra)}")
            except Exception as error:  # Megatron's converters raise more than argparse catches
                if self._is_known(flag):
                    yield self._entry(flag, "refused", f"Megatron's parser does not take it ({error}).")

    def _unsupported(self, line: CommandLine, parsed: argparse.Namespace) -> Iterator[Entry]:
        from autopatch.patches.megatron import unsupported_flags  # it imports torch

        for flag in unsupported_flags.FLAGS:
            if flag.name in line and flag.attribute and self._parser is None:
                setattr(parsed, flag.attribute, getattr(parsed, flag.name[2:].replace("-", "_")))
            if flag.as_given(parsed) and not flag.need.is_met():
                yield self._entry(flag.name, "refused", f"It needs {flag.need.what}. {flag.cure}")

    def _entry(self, flag: str, verdict: Verdict, detail: str, becomes: str = "") -> Entry:
        """A flag that a translation has added is shown at the program's line."""
        given = self._given.get(flag)
        place: Place = (given[0] if given else self._launch.program).place
        text = " ".join(word.text for word in given) if given else flag
        return Entry(*place, flag, text, verdict, detail, becomes)


def _by_flag(arguments: Sequence[Argument]) -> dict[str, list[Argument]]:
    """Returns each flag with its values. As in argparse, the last of several counts."""
    flags: dict[str, list[Argument]] = {}
    words: list[Argument] = []
    for argument in arguments:
        if argument.text.startswith("--"):
            words = flags[argument.text.partition("=")[0]] = []
        words.append(argument)
    return flags
