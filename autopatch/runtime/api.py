"""Implements the Python interface, which ``autopatch/__init__.py`` exports."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace as changed
from typing import Any, cast

from autopatch.base import process
from autopatch.base.errors import AutopatchError, Missing, UsageError, Wait
from autopatch.base.types import Requested
from autopatch.engine.resolve import Resolver
from autopatch.rebind.slots import ABSENT
from autopatch.runtime import boot, current, job, report
from autopatch.runtime.host import TrainingHost
from autopatch.table.options import Options, split_names, switched_off
from autopatch.table.rule_files import located, registered_rule
from autopatch.table.rules import Rule, Target
from autopatch.table.table import Table

__all__ = ["AutopatchError", "activate", "deactivate", "original", "register", "status"]

_Path = str | os.PathLike[str]
_registered: list[Rule] = []
_saved_variables: dict[str, str | None] = {}


def activate(
    *,
    device: str | None = None,
    rules: _Path | Iterable[_Path] | None = None,
    enable: str | Iterable[str] | None = None,
    disable: str | Iterable[str] | None = None,
    cp: int | None = None,
    settings: Mapping[str, object] | None = None,
    report: _Path | None = None,
    strict: bool | None = None,
    check: bool | None = None,
    log: str | None = None,
) -> None:
    """Patches this process, and the Python processes that it starts.

    Each argument is the command-line option of that name, and overrides its environment variable. If autopatch is
    active already, the arguments change its options, and ``rules`` adds to its rule files.
    """
    if switched_off():
        return
    if isinstance(rules, (str, os.PathLike)):
        rules = [rules]
    options = Options(
        device=cast(Requested | None, device),  # Options checks it
        rules=None if rules is None else tuple(os.fspath(path) for path in rules),
        enable=_names(enable),
        disable=_names(disable),
        cp=cp,
        settings=dict(settings or {}),
        report=None if report is None else os.fspath(report),
        strict=strict,
        check=check,
        log=log,
    ).with_absolute_paths()
    active = current.ready()
    present = active.table.chosen if active else Options.from_environment()
    if active and options.rules:
        options = changed(options, rules=(*(present.rules or ()), *options.rules)).with_absolute_paths()
    options = options.over(present)
    if active and options == present:
        return
    run = current.Run(Table(options, _registered), TrainingHost)
    run.device.check()
    try:
        _switch_to(run)
    except BaseException:
        # The caller may go on, so leave things as they were.
        if active:
            _switch_to(current.Run(active.table, TrainingHost))
        else:
            deactivate()
        raise


def deactivate() -> None:
    """Undoes every patch, forgets the registered rules, and restores the variables that ``activate`` set."""
    current.end()
    _registered.clear()
    for name, value in _saved_variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _saved_variables.clear()


def register(
    target: str,
    *,
    wrap: Any = ABSENT,
    replace: Any = ABSENT,
    add: Any = ABSENT,
    after_import: Any = ABSENT,
    id: str | None = None,
    pack: str = "registered",
    requires: Mapping[str, str] | None = None,
    device: str | Sequence[str] | None = None,
    when: Mapping[str, object] | None = None,
    optional: bool = False,
    override: bool = False,
    aliases: bool | str = True,
    check: bool = False,
    why: str = "",
) -> str:
    """Adds one rule, with the keys of a rule file, and returns its full name. Activates if need be.

    An action is the object itself, or a string "module:name" that is imported when the target loads.
    """
    actions = {"wrap": wrap, "replace": replace, "add": add, "after_import": after_import}
    fields: dict[str, Any] = {name: code for name, code in actions.items() if code is not ABSENT}
    fields.update(target=target, optional=optional, override=override, aliases=aliases, check=check, why=why)
    fields.update(id=f"rule-{len(_registered) + 1}" if id is None else id)
    fields.update(requires=dict(requires or {}), when=dict(when or {}))
    if device is not None:
        fields["device"] = [device] if isinstance(device, str) else list(device)
    rule = registered_rule(fields, pack)
    add_rules([rule])
    return rule.name


def add_rules(rules: Sequence[Rule]) -> None:
    """Adds rules to the run, and activates if need be. If one cannot apply, those not yet applied are dropped."""
    if current.ready() is None:
        activate()
    if (run := current.run) is None:
        return
    try:
        for rule in rules:
            run.table.add(rule)
            run.session.watch([rule])
        run.session.catch_up(rules)
    except AutopatchError:
        run.forget(rule for rule in rules if is_registered(rule) and not has_applied(rule))
        raise
    finally:
        _registered.extend(filter(is_registered, rules))


def is_registered(rule: Rule) -> bool:
    return current.run is not None and rule in current.run.session.states


def has_applied(rule: Rule) -> bool:
    state = current.run.session.states.get(rule) if current.run else None
    return state is not None and state.status == "applied"


def remove_rules(rules: Iterable[Rule]) -> None:
    present = dict.fromkeys(filter(is_registered, rules))
    _registered[:] = [rule for rule in _registered if rule not in present]
    if current.run is not None and present:
        current.run.forget(present)


def original(target: str) -> Any:
    """Returns what ``target`` would be without autopatch, and imports its module if need be."""
    with located("original()"):
        parsed = Target.parse(target)
        if len(parsed.parts) == 1:
            raise ValueError(f"{target!r} is a whole module. Name something in it.")
    while True:
        try:
            slot = Resolver(lambda _: False).slot(parsed)
            break
        except Wait as wait:
            importlib.import_module(wait.module)
        except Missing as missing:
            raise UsageError(f"original(): {missing}{missing.hint()}") from None
    value = current.run.session.ledger.original_at(slot) if current.run else slot.read()
    if slot.in_class and isinstance(value, (staticmethod, classmethod)):
        return value.__get__(None, slot.owner)
    return value


def status() -> dict[str, Any]:
    """Returns the report as it stands now. While autopatch is not active, the report has no device and no rules."""
    run = current.ready()
    return dict(report.while_inactive() if run is None else report.build(run))


def _names(names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else split_names([names] if isinstance(names, str) else names)


def _switch_to(run: current.Run) -> None:
    variables = {**boot.checked_environment(run.table), "PYTHONPATH": boot.python_path()}
    for name in (*variables, process.OWNER_VARIABLE, process.ANNOUNCED_VARIABLE, job.VARIABLE):
        _saved_variables.setdefault(name, os.environ.get(name))
    current.end()
    os.environ.update(variables)
    current.begin(run, run.table.rules.values())
    run.session.catch_up(run.table.rules.values())
