"""Gives Megatron's parser the command line with MindSpeed's flags translated, and says what became of each."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser
from collections import defaultdict
from functools import wraps
from typing import Any

import torch

from autopatch.base.types import Function
from autopatch.patches import context

_RULE = "megatron-flags.parse"
features: dict[str, Any] = {}  # what the parsed flags ask of the model, beyond Megatron's own arguments
_unreported: list[Any] = []  # the findings of the latest parse


def change_the_model() -> bool:
    return bool(features.keys() - {"end_as_pad", "rounded_moments"})


def with_flags(original: Function) -> Function:
    @wraps(original)
    def parse_args(
        extra_args_provider: Function | None = None, ignore_unknown_args: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if "mindspeed.features_manager" in sys.modules or "mindspeed.arguments" in sys.modules:
            return original(extra_args_provider, ignore_unknown_args, *args, **kwargs)  # the real one is at work
        # Megatron looks at a few flags before the program's own are defined, and one of those may be in the table too.
        is_first_look = ignore_unknown_args and extra_args_provider is None

        def provider(parser: ArgumentParser) -> ArgumentParser:
            return _translating(extra_args_provider(parser) if extra_args_provider else parser, not is_first_look)

        return original(provider, ignore_unknown_args, *args, **kwargs)

    return parse_args


def _translating(parser: ArgumentParser, reports: bool) -> ArgumentParser:
    parse = parser.parse_known_args

    def parse_known_args(args: list[str] | None = None, namespace: Any = None) -> Any:
        reading = context.read_flags(sys.argv[1:] if args is None else args, parser._option_string_actions)
        _unreported[:] = reading.findings
        if reports:
            _report()
        parsed, unknown = parse(reading.argv, namespace)
        vars(parsed).update(reading.attributes)
        _choose_attention_under_cp(parser, parsed)
        features.clear()
        features.update(reading.features)
        if features.pop("deterministic", False):
            os.environ.update(HCCL_DETERMINISTIC="true", CLOSE_MATMUL_K_SHIFT="1")
            torch.use_deterministic_algorithms(True)
        for flag in ("use_legacy_models", "yaml_cfg"):
            if change_the_model() and getattr(parsed, flag, None):
                raise refusal(f"--{flag.replace('_', '-')}")
        return parsed, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[method-assign,assignment]
    return parser


def _choose_attention_under_cp(parser: ArgumentParser, parsed: Any) -> None:
    """Settles ``cp_comm_type`` where ``--cp`` gives the context-parallel size, and the command line has none."""
    if (size := context.cp_size()) == 1 or getattr(parsed, "context_parallel_size", None) != 1:
        return
    if degree := getattr(parsed, "ulysses_degree_in_cp", None):
        if size % degree:
            raise context.refusal(_RULE, f"--ulysses-degree-in-cp {degree} does not divide --cp {size}.")
        parsed.cp_comm_type, parsed.hierarchical_context_parallel_sizes = ["a2a+p2p"], [degree, size // degree]
    elif hasattr(parsed, "cp_comm_type") and parsed.cp_comm_type is parser.get_default("cp_comm_type"):
        parsed.cp_comm_type = [None]  # nobody has asked for Megatron's default, p2p


def refusal(what: str) -> Exception:
    return context.refusal(_RULE, f"MindSpeed's flags ask for {', '.join(features)}, which is not built for {what}.")


def after_reporting(original: Function) -> Function:
    @wraps(original)
    def validate_args(*args: Any, **kwargs: Any) -> Any:
        _report()
        return original(*args, **kwargs)

    return validate_args


def _report() -> None:
    findings, _unreported[:] = list(_unreported), []
    if refused := [finding for finding in findings if finding.kind == "refused"]:
        raise context.refusal(_RULE, f"these flags of MindSpeed's cannot be honoured.{_by_reason(refused)}")
    translated = [finding for finding in findings if finding.kind == "translated"]
    if translated:
        changes = "".join(f"\n  {each.given} -> {each.becomes}" for each in translated if each.becomes)
        context.inform(f"translated {len(translated)} of MindSpeed's flags; -v says what each means.{changes}")
        context.note(f"the translated flags mean this.{_by_reason(translated)}")
    if doubtful := [finding for finding in findings if finding.kind == "ignored" or finding.warn]:
        verb = "ignored, or differ as stated" if any(finding.warn for finding in doubtful) else "ignored"
        context.warn(f"these flags of MindSpeed's are {verb}.{_by_reason(doubtful)}")


def _by_reason(findings: list[Any]) -> str:
    flags = defaultdict(list)
    for finding in findings:
        flags[finding.why].append(finding.given)
    return "".join(f"\n  {', '.join(given)}: {why}" for why, given in flags.items())
