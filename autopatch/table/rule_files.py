"""Reads a TOML rule file into a pack of rules, and validates every key. It accepts UTF-8 and UTF-16."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, get_args

from autopatch.base.errors import UsageError, nearest
from autopatch.table.rules import ACTIONS, DEVICES, Pack, Reference, Rule, Setting, Target, TorchScript, Traits

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
MAX_BYTES = 4_000_000
_MAX_KEY_PARTS = 100
_KEY_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[{{,\[])(?:[ \t]*{_KEY_PART}[ \t]*\.){{{_MAX_KEY_PARTS}}}")

_Key = TypeVar("_Key", bound=str)
_Types = Mapping[str, tuple[type, ...]]
_SCALARS = (bool, int, float, str)
_FILE_KEYS: _Types = {
    "format": (int,),
    "pack": (dict,),
    "rule": (list,),
    "setting": (list,),
    "settings": (dict,),
}
_TRAIT_KEYS: _Types = {key: (type(default),) for key, default in vars(Traits()).items()}
_PACK_KEYS: _Types = {"name": (str,), "summary": (str,), **_TRAIT_KEYS}
_SETTING_KEYS: _Types = {"name": (str,), "default": _SCALARS, "why": (str,)}
_RULE_KEYS: _Types = {
    "id": (str,),
    "target": (str,),
    "targets": (list,),
    **dict.fromkeys(ACTIONS, (str,)),
    "requires": (dict,),
    "device": (list, str),
    "when": (dict,),
    "optional": (bool,),
    "override": (bool,),
    "aliases": (bool, str),
    "check": (bool,),
    "relies_on": (dict,),
    "why": (str,),
}
_BUILT_IN_RULE_KEYS: _Types = {**_RULE_KEYS, "finder": (str,)}
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "a table",
}


@contextmanager
def located(place: str) -> Iterator[None]:
    """Turns a ``ValueError`` or ``UsageError`` into a ``UsageError`` whose message starts with ``place``."""
    try:
        yield
    except (ValueError, UsageError) as error:
        raise UsageError(f"{place}: {error}") from None
    except RecursionError:
        raise UsageError(f"{place}: not valid TOML: values are nested too deeply.") from None


def read_pack(path: str, *, built_in: bool = False) -> Pack:
    source = f"rules/{os.path.basename(path)}" if built_in else path
    with located(source):
        document = _parse(_decode(_read(path)))
        _check_format(document)
        _check_keys(document, _FILE_KEYS, required=("format",))
        with located("[pack]"):
            header = document.get("pack", {})
            _check_keys(header, _PACK_KEYS, required=("name",) if "rule" in document else ())
            name = check_name(header["name"]) if "name" in header else ""
            traits = _traits(header)
        rules: dict[str, Rule] = {}
        ids: set[str] = set()
        for number, fields in enumerate(_tables(document, "rule"), 1):
            with located(f'rule "{fields["id"]}"' if "id" in fields else f"rule number {number}"):
                _check_keys(fields, _BUILT_IN_RULE_KEYS if built_in else _RULE_KEYS, required=("id",))
                if fields["id"] in ids:
                    raise ValueError("duplicate id: an earlier rule in this file has it too.")
                ids.add(fields["id"])
                for rule in build_rules(fields, name, source, os.path.dirname(path), built_in, traits):
                    if rules.setdefault(rule.name, rule) is not rule:
                        raise ValueError(f'two targets would both be called "{rule.name}". Use two rules.')
        settings = [_setting(fields, source) for fields in _tables(document, "setting")]
        values = flatten(document.get("settings", {}))
    return Pack(name, header.get("summary", ""), source, traits, list(rules.values()), settings, values)


def _read(path: str) -> bytes:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("not a regular file. Each process of a job reads the rule file for itself.")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the rule file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ValueError("the file is over 4 MB, the limit for a rule file.")
    return data


def _decode(data: bytes) -> str:
    try:
        return re.sub("\r+\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None


def _parse(text: str) -> dict[str, Any]:
    if long_key := _LONG_KEY.search(text):  # tomllib's time grows with the square of its parts
        line = text.count("\n", 0, long_key.start()) + 1
        raise ValueError(f"line {line} has a key with more than {_MAX_KEY_PARTS} dotted parts.")
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except ValueError as error:
        raise ValueError(_describe_syntax_error(text, str(error))) from None
    return document


def _describe_syntax_error(text: str, error: str) -> str:
    lines = text.rstrip("\n").split("\n")
    position = re.search(r"line (\d+)", error)
    number = min(int(position[1]), len(lines)) if position else len(lines)
    line = lines[number - 1]
    last_table = re.split(r"(?m)^\s*\[", "\n".join(lines[:number]))[-1]
    rule = re.search(r"""(?m)^\s*id\s*=\s*["']([^"']+)["']""", last_table)
    message = (f'rule "{rule[1]}": ' if rule else "") + f"not valid TOML: {error}\n  {line.strip()[:120]}"
    if odd := re.search("[\u2018\u2019\u201c\u201d\u00a0\u200b\ufeff\u3000\uff0c\uff1d\x00\x1a]", line):
        import unicodedata

        name = unicodedata.name(odd[0], "control character").lower()
        message += f"\n  This line has a {name} (U+{ord(odd[0]):04X}), which TOML does not take there."
    return message


def _check_format(document: Mapping[str, Any]) -> None:
    # This comes before other checks: a newer format may well have keys that we do not know.
    version = document.get("format")
    if type(version) is int and version > FORMAT:
        raise ValueError(f"format {version} is newer than this autopatch reads ({FORMAT}). Upgrade autopatch.")
    if type(version) is int and version < 1:
        raise ValueError(f"there is no format {version}. Write format = {FORMAT}.")


def _tables(document: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    tables: list[dict[str, Any]] = document.get(key, [])
    if not all(isinstance(table, dict) for table in tables):
        raise ValueError(f'"{key}" must be written as [[{key}]] tables.')
    return tables


def _check_keys(table: Mapping[str, Any], types: _Types, required: tuple[str, ...]) -> None:
    for key, value in table.items():
        if key not in types:
            raise ValueError(f'unknown key "{key}".{nearest(key, types)}')
        if type(value) not in types[key]:
            expected = " or ".join(_TYPE_NAMES[kind] for kind in types[key])
            hint = f" Write [[{key}]], with two brackets." if key in ("rule", "setting") else ""
            hint = ' For one target, write "target".' if key == "targets" else hint
            raise ValueError(f'"{key}" must be {expected}, not {repr(value)[:80]}.{hint}')
    for key in required:
        if key not in table:
            raise ValueError(f'"{key}" is missing.' + (f" Start with format = {FORMAT}." * (key == "format")))


def check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError(f'{name!r} is not a name. Use letters, digits, "-" and "_".')
    return name


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested tables into dotted names, since TOML reads the setting ``a.b = 1`` as ``{"a": {"b": 1}}``."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def _traits(header: Mapping[str, Any]) -> Traits:
    traits = Traits(**{key: header[key] for key in _TRAIT_KEYS if key in header})
    if traits.torchscript not in get_args(TorchScript):
        raise ValueError(f'"torchscript" must be "patched", "either" or "stock", not {traits.torchscript!r}.')
    return traits


def _setting(fields: Mapping[str, Any], source: str) -> Setting:
    with located(f'setting "{fields.get("name", "")}"'):
        _check_keys(fields, _SETTING_KEYS, required=("name", "default"))
        for part in fields["name"].split("."):
            check_name(part)
    return Setting(fields["name"], fields["default"], fields.get("why", ""), source)


def registered_rule(fields: Mapping[str, Any], pack: str) -> Rule:
    """Builds the rule for a call of ``autopatch.register``, whose code may be an object as well as a string."""
    with located(f'register(): rule "{fields["id"]}"'):
        _check_keys({key: value for key, value in fields.items() if key not in ACTIONS}, _RULE_KEYS, ())
        return build_rules(fields, check_name(pack), "register()", None, False, Traits())[0]


def build_rules(
    fields: Mapping[str, Any], pack: str, source: str, folder: str | None, built_in: bool, traits: Traits
) -> list[Rule]:
    """Returns one rule for ``target``, or one for each entry of ``targets``."""
    name = f"{pack}.{check_name(fields['id'])}"
    action = _exactly_one(fields, ACTIONS)
    code = fields[action]
    if isinstance(code, str):
        code = Reference.parse(code)
        if not code.attribute and action != "add":
            raise ValueError(f'"{action}" must be written "module:name", not {str(code)!r}.')
    elif action in ("wrap", "after_import") and not callable(code):
        raise ValueError(f'"{action}" must be a function, not {code!r}.')
    if fields.get("aliases", True) not in (True, False, "names"):
        raise ValueError(f'"aliases" must be true, false or "names", not {fields["aliases"]!r}.')
    if fields.get("override") and action != "replace":
        raise ValueError('"override" goes with "replace" only.')
    if fields.get("check") and action not in ("wrap", "replace"):
        raise ValueError('"check" goes with "wrap" or "replace" only: it needs an original.')
    common = {key: fields[key] for key in ("optional", "override", "aliases", "check", "why") if key in fields}
    common.update(
        requires=_requirements(fields.get("requires", {})),
        device=_devices(fields["device"]) if "device" in fields else None,
        when=flatten(fields.get("when", {})),
        relies_on=_fingerprints(fields.get("relies_on", {})),
        finder=Reference.parse(fields["finder"]) if "finder" in fields else None,
    )
    if _exactly_one(fields, ("target", "targets")) == "target":
        named = [(name, _target(fields["target"], action, code))]
    else:
        targets = [_target(text, action, code) for text in fields["targets"]]
        named = [(f"{name}.{_name_suffix(target)}", target) for target in targets]
        if not named:
            raise ValueError('"targets" is empty.')
    return [
        Rule(name, pack, target, action, code, source, folder, built_in, traits, **common) for name, target in named
    ]


def _name_suffix(target: Target) -> str:
    if target.key is not None:
        return re.sub(r"[^\w-]", "_", target.key)
    special = target.parts[-1] in ("__init__", "__new__") and len(target.parts) > 1
    return target.parts[-2 if special else -1]


def _exactly_one(fields: Mapping[str, Any], keys: tuple[_Key, ...]) -> _Key:
    given = [key for key in keys if key in fields]
    if len(given) != 1:
        raise ValueError(f"give exactly one of {', '.join(keys)}; this rule has {' and '.join(given) or 'none'}.")
    return given[0]


def _target(text: object, action: str, code: object) -> Target:
    if not isinstance(text, str):
        raise ValueError(f"a target must be a string, not {text!r}.")
    target = Target.parse(text)
    is_plain_path = target.key is None and target.module_length is None
    adds_module = action == "add" and isinstance(code, Reference) and not code.attribute
    if (action == "after_import" or adds_module) and not is_plain_path:
        raise ValueError(f"the target of this rule must be a module, not {text!r}.")
    if action in ("wrap", "replace") and len(target.parts) == 1:
        raise ValueError(f'{text!r} is a whole module. Name something in it, or use "after_import".')
    return target


def _devices(value: str | list[object]) -> tuple[str, ...]:
    names = tuple(map(str, [value] if isinstance(value, str) else value))
    for name in names:
        if name not in DEVICES:
            raise ValueError(f'unknown device "{name}".{nearest(name, DEVICES)}')
    return names


def _fingerprints(table: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    relied_on = flatten(table)
    for text, known in relied_on.items():
        if len(Target.parse(text).parts) == 1:
            raise ValueError(f'"relies_on": {text!r} is a whole module. Name a function or a class in it.')
        if not isinstance(known, list) or not all(isinstance(item, str) for item in known):
            raise ValueError(f'"relies_on": {text} takes a list of fingerprints. Write [], and doctor gives the first.')
    return {text: tuple(known) for text, known in relied_on.items()}


def _requirements(table: Mapping[str, Any]) -> dict[str, str]:
    requirements = flatten(table)
    for package, wanted in requirements.items():
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        try:
            SpecifierSet(wanted if isinstance(wanted, str) else "?")
        except InvalidSpecifier:
            raise ValueError(f'"requires" of {package} must be a range such as ">=4.54", not {wanted!r}.') from None
    return requirements
