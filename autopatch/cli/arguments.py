"""Reads the command line. Everything from the script's name on belongs to the script."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import NoReturn

from autopatch import __version__
from autopatch.base.errors import UsageError, nearest
from autopatch.table.options import Options, parse_assignments, parse_size, split_names

_USAGE = """\
autopatch [OPTIONS] script.py [ARGS...]       run a script; also -m MODULE, -c CODE
       autopatch exec [OPTIONS] -- COMMAND [ARGS...]  run any command, its Python processes patched
       autopatch doctor [OPTIONS] [script.py]         check the rules, and list what needs CUDA
       autopatch doctor [OPTIONS] launch.sh [ARGS...] say what becomes of a launch script's flags
       autopatch verify [OPTIONS] script.py [ARGS...] compare a few steps with and without the rules
       autopatch list [OPTIONS]                       show every rule, and whether it is on
       autopatch explain [OPTIONS] NAME               show a rule or a pack in full
       autopatch path                                 print the folder to put on PYTHONPATH"""
_COMMAND_OF_OPTION = {"json": "doctor", "steps": "verify", "nproc_per_node": "verify", "keep": "verify"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f'{message}. See "autopatch --help".')


def _parser() -> _Parser:
    parser = _Parser(
        prog="autopatch",
        usage=_USAGE,
        description="Run a PyTorch script written for CUDA on an Ascend NPU or a CPU, unedited.",
        epilog="Each option has a variable, such as AUTOPATCH_DEVICE. AUTOPATCH=0 turns autopatch off.",
        allow_abbrev=False,
    )
    option = parser.add_argument
    option("--device", metavar="NAME", help='where "cuda" goes: npu, cuda, cpu, mindspore, or auto (the default)')
    option("--rules", metavar="FILE", action="append", help="a rule file of your own (repeats)")
    option("--enable", metavar="NAME", action="append", help="turn on a pack or rule, whatever its device")
    option("--disable", metavar="NAME", action="append", help="turn off a pack or rule; globs work in both")
    option("--cp", "--context-parallel-size", metavar="N", help="split each sequence over N ranks")
    option("--set", metavar="KEY=VALUE", action="append", default=[], help="a pack's setting (repeats)")
    option("--report", metavar="FILE", help="write a JSON report at exit")
    option("--strict", action="store_const", const=True, help="make every warning about a rule an error")
    option("--check", action="store_const", const=True, help="compare each kernel's first calls with the original")
    option("-v", "--verbose", dest="log", action="store_const", const="verbose", help="a line for each rule")
    option("-q", "--quiet", dest="log", action="store_const", const="quiet", help="no start-up line")
    option("--version", action="version", version=f"autopatch {__version__}")
    option = parser.add_argument_group("options of doctor").add_argument
    option("--json", action="store_const", const=True, help="print JSON")
    option = parser.add_argument_group("options of verify").add_argument
    option("--steps", metavar="K", help="how many optimizer steps to compare (default: 3)")
    option("--nproc-per-node", metavar="N", help="how many ranks to start (default: as many as --cp)")
    option("--keep", metavar="NAME", action="append", help="a pack or rule that the script needs in both runs")
    return parser


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits the arguments into autopatch's leading options and the rest."""
    takes_value = {flag: action.nargs is None for action in _parser()._actions for flag in action.option_strings}
    index = 0
    while index < len(arguments):
        word = arguments[index]
        if word in ("-", "--") or not word.startswith("-") or word[:2] in ("-m", "-c"):
            break
        flag = word.partition("=")[0]
        if flag not in takes_value:
            hint = nearest(flag, takes_value)
            if not flag.startswith("--"):
                hint = f" Options of Python itself go first: python {flag} -m autopatch ..."
            raise UsageError(f"unknown option {flag}.{hint}")
        index += 2 if takes_value.get(word) else 1
    return list(arguments[:index]), list(arguments[index:])


def parse(command: str, flags: Sequence[str]) -> argparse.Namespace:
    given = _parser().parse_args(flags)
    for name, owner in _COMMAND_OF_OPTION.items():
        if getattr(given, name) is not None and owner != command:
            raise UsageError(f'--{name.replace("_", "-")} is an option of "autopatch {owner}".')
    return given


def options_from(given: argparse.Namespace) -> Options:
    return Options(
        device=given.device,
        rules=given.rules and tuple(given.rules),
        enable=given.enable and split_names(given.enable),
        disable=given.disable and split_names(given.disable),
        cp=parse_size(given.cp, "--cp"),
        settings=parse_assignments(given.set, "--set"),
        report=given.report,
        strict=given.strict,
        check=given.check,
        log=given.log,
    ).with_absolute_paths()
