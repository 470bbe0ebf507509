"""Checks that the library code in a rule's ``relies_on`` is still the code that the rule was tested on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from autopatch.base import versions
from autopatch.base.errors import Missing
from autopatch.engine.ledger import Ledger
from autopatch.rebind import descriptors
from autopatch.rebind.slots import Slot
from autopatch.table.rules import Rule, Target


class Comparison(NamedTuple):
    fingerprint: str = ""  # empty if there is no source
    problem: str = ""  # empty if the rule was tested on this code
    advice: str = ""


def compare(rule: Rule, text: str, locate: Callable[[Target], Slot], ledger: Ledger) -> Comparison:
    """Compares the installed source of ``text``, a key of the rule's ``relies_on``, with its known fingerprints."""
    from autopatch.engine import fingerprints  # it imports ast and inspect

    target, known = Target.parse(text), rule.relies_on[text]
    try:
        original = descriptors.inner(ledger.original_at(locate(target)))
    except Missing:
        present = fingerprints.ABSENT
    else:
        try:
            present = fingerprints.of_object(original)
        except (OSError, TypeError, SyntaxError):
            advice = '"relies_on" takes a function or a class that is installed with its Python source.'
            return Comparison("", f"It relies on {text}, whose source cannot be read.", advice)
    if present in known:
        return Comparison(present)
    change = "is gone" if present == fingerprints.ABSENT else "has changed since the rule was tested"
    change = change if known else "has no fingerprint on record"
    found = f" (Found {version}.)" if (version := versions.of_module(target.parts)) else ""
    advice = 'Run "autopatch verify" and --check on your script, or install a tested version.'
    if not rule.built_in:
        advice = f'If the rule is right for the code as it is now, add "{present}" to that list in "relies_on".'
    return Comparison(present, f"It relies on {text}, which {change}.{found}", advice)
