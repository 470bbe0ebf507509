"""Judges each import, kernel and feature that the walk meets, and keeps the gravest entry for each."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

from autopatch.base import versions
from autopatch.base.errors import nearest
from autopatch.doctor.porting import catalogue
from autopatch.doctor.porting.entries import Entry, Kind, Verdict
from autopatch.doctor.porting.libraries import Libraries
from autopatch.doctor.porting.project import Project
from autopatch.doctor.porting.values import Caught, Kernel, Library, Place
from autopatch.patches.transformers import flash_names
from autopatch.table.rules import Rule

_ADD = "Take the import out, or provide it by a rule with add."
_INSTALL = "Install it, or the project's requirements."
_ONLY_DEFINED = "Defining a kernel does no harm, and no launch of these was found. Other kernels may call them."


class Outcome(NamedTuple):
    """Says what becomes of a line if it runs and no ``try`` surrounds it."""

    verdict: Verdict
    detail: str
    advice: str = ""
    rule: str = ""


class Verdicts:
    def __init__(self, project: Project, libraries: Libraries) -> None:
        self._project, self._libraries, self._device = project, libraries, libraries.device
        self._entries: dict[tuple[str, int, str, str], Entry] = {}
        self._kernels: dict[Kernel, tuple[str, int]] = {}

    def add(self, place: Place, line: int, kind: Kind, subject: str, name: str, outcome: Outcome) -> None:
        """Notes an outcome. Code that is never reached, or that a rule replaces, cannot block."""
        if place.owner and (rule := self._libraries.own_rule_for(f"{place.module.name}.{place.owner}")):
            outcome = Outcome("served", f'Your rule "{rule.name}" replaces {rule.target.text}.', rule=rule.name)
        elif place.when == "never":
            outcome = Outcome("falls back", "The program does not get here on this machine.")
        file = shown(place.module.file)
        verdict, detail, advice, rule_name = outcome
        self._keep(Entry(file, line, kind, subject, name, place.when, verdict, rule_name, detail, advice))

    def _keep(self, entry: Entry) -> None:
        key = entry.file, entry.line, entry.subject, entry.name
        self._entries[key] = min(self._entries.get(key, entry), entry, key=Entry.gravity)

    def fail(
        self, place: Place, line: int, kind: Kind, subject: str, name: str, outcome: Outcome, *, is_import: bool = False
    ) -> None:
        """Notes an error, and raises ``Caught`` if the program survives it. That is listed only for CUDA's sake."""
        is_caught = place.survives(is_import)
        is_about_cuda = kind != "source" and (kind != "package" or self._libraries.cuda_package_of(subject))
        if is_caught:
            outcome = Outcome("falls back", "It is not there, and the program catches the error and goes on.")
        elif place.is_in_try and not is_import:
            place = place.at_best("condition")  # a handler for a narrower error may take it
        if is_about_cuda or not (is_caught or place.when == "never"):
            self.add(place, line, kind, subject, name, outcome)
        if is_caught:
            raise Caught

    # Imports

    def imported(self, place: Place, line: int, name: str, value: object = None) -> None:
        """Lists an import that works, if it is of a CUDA-only package or a rule provides it."""
        libraries = self._libraries
        package, own = libraries.cuda_package_of(name), libraries.own_rule_for(name)
        if own and (package or own.adds_module):
            self.add(place, line, "package", package or own.target.path, name, _served_by(own))
        elif package and (refusal := libraries.refusal_of(name, value)):
            self.add(place.at_best("call"), line, "package", package, name, Outcome("blocks", _sentence(refusal)))
        elif package:
            outcome = self._of_package(package)
            self.add(
                place.at_best("call") if outcome.verdict == "blocks" else place, line, "package", package, name, outcome
            )

    def _of_package(self, package: str) -> Outcome:
        libraries, rule = self._libraries, self._libraries.stand_in_rule(package)
        if libraries.has_port(package):
            return Outcome("served", f"The installed package runs on {self._device}.")
        if rule and libraries.has_loaded_stand_in(package):
            return _served_by(rule)
        if rule and not libraries.why_off(rule):
            return Outcome("served", f'The installed package is used, with the pack "{rule.pack}".', rule=rule.pack)
        return Outcome("blocks", "It is installed and imports, but its kernels need a GPU.", self._cure(package))

    def import_failed(self, place: Place, line: int, name: str, error: BaseException) -> None:
        """Lists an import of a library, or of a name in one, that raises."""
        top, package = name.partition(".")[0], self._libraries.cuda_package_of(name)
        missing = getattr(error, "name", None) or ""
        is_absent = isinstance(error, ModuleNotFoundError) and missing in catalogue.prefixes(package or top)
        detail = _sentence(f"It raises {type(error).__name__}: {error}".partition("\n")[0])
        if package and self._libraries.has_loaded_stand_in(package):
            detail, advice = f"autopatch's stand-in for {package} does not serve this.", _ADD
        elif package:
            detail = "It is not installed, and it needs CUDA." if is_absent else detail
            advice = self._cure(package)
        elif is_absent:
            detail, advice = "It is not installed.", _INSTALL
            if self._project.has_unknown_path:
                place, advice = place.at_best("condition"), f"{advice} It may be in a folder that sys.path gains."
        elif needed := self._libraries.cuda_package_of(missing):
            advice = f"It needs {needed}. {self._cure(needed)}"
        elif isinstance(error, ModuleNotFoundError) and missing and missing.partition(".")[0] != top:
            advice = f"Install the package that provides {missing}."
        else:
            found = versions.of_module([top])
            advice = f"Install the version of {top} that the project asks for." + f" (Found {found}.)" * bool(found)
        outcome = Outcome("blocks", detail, advice)
        self.fail(place, line, "package", package or top, name, outcome, is_import=isinstance(error, ImportError))

    def _cure(self, package: str) -> str:
        rule = self._libraries.stand_in_rule(package)
        if self._device == "cuda":
            return f"Install {package}."
        if rule and (reason := self._libraries.why_off(rule)):
            return f'Rule "{rule.name}" would serve it, but is off: {reason}.'
        return catalogue.PACKAGES.get(package, catalogue.OWN_RULE)

    def extension_of(self, name: str) -> str:
        """Returns the CUDA extension of the project that a dotted name is in, or ""."""
        return next((prefix for prefix in catalogue.prefixes(name) if prefix in self._project.extensions), "")

    def imported_extension(self, place: Place, line: int, name: str, *, is_built: bool) -> None:
        file, defined = self._project.extensions[name]
        origin = f"{shown(file)}:{defined} compiles it with CUDA"
        if is_built and self._device == "cuda":
            self.add(place, line, "extension", name, name, Outcome("served", f"{origin}."))
        elif is_built:
            outcome = Outcome("blocks", f"{origin}, so its kernels need a GPU.", catalogue.OWN_RULE)
            self.add(place.at_best("call"), line, "extension", name, name, outcome)
        else:
            advice = "Build it with pip install." if self._device == "cuda" else _ADD
            outcome = Outcome("blocks", f"{origin}, and it is not built.", advice)
            self.fail(place, line, "extension", name, name, outcome, is_import=True)

    # Uses

    def missing_attribute(self, place: Place, line: int, owner: Library, attribute: str) -> None:
        name = f"{owner.name}.{attribute}"
        hint = nearest(attribute, vars(owner.value))
        error = AttributeError(f"{owner.name} has no {attribute!r}." + hint * ("Did you mean" in hint))
        self.import_failed(place, line, name, error)

    def used_absent(self, place: Place, line: int, library: Library) -> None:
        """Lists a use of a name whose import has failed and was caught, which left it undefined or None."""
        extension = self.extension_of(library.name)
        subject = extension or self._libraries.cuda_package_of(library.name)
        if place.when != "never" and not place.is_in_try and (subject or place.is_certain):
            advice = self._cure(subject) if subject else _INSTALL
            outcome = Outcome("blocks", "Its import has a fallback, but this line uses it all the same.", advice)
            subject = subject or library.name.partition(".")[0]
            self.fail(place, line, "extension" if extension else "package", subject, library.name, outcome)

    def called(self, place: Place, line: int, function: Library) -> None:
        """Lists a call of something that autopatch refuses, or of a feature that needs CUDA."""
        name = function.name
        refusal = self._libraries.refusal_of(name, function.value) if function.state == "there" else ""
        package, feature = self._libraries.cuda_package_of(name), _feature_of(name)
        if refusal:
            subject, advice = feature or (package or name, "")
            detail = f"autopatch refuses it on {self._device}." if feature else _sentence(refusal)
            outcome = Outcome("blocks", detail, advice)
            self.fail(place, line, "package" if package else "feature", subject, name, outcome)
        elif feature:
            self.feature(place, line, name)

    def feature(self, place: Place, line: int, name: str) -> None:
        if (feature := _feature_of(name)) is None:
            return
        subject, advice = feature
        if rule := self._libraries.rule_on(name):
            outcome = _served_by(rule)
        elif self._device == "cuda":
            outcome = Outcome("served", "It runs on the GPU.")
        elif subject == catalogue.FP8 and self._device == "cpu" and self._has_fp8(name):
            outcome = Outcome("served", "torch emulates it on the CPU.")
        else:
            outcome = Outcome("blocks", f"No rule serves it on {self._device}.", advice)
            # Naming a dtype is harmless until a tensor is cast to it.
            place = place.at_best("call") if ".float8_" in name else place
        self._add_or_fail(place, line, "feature", subject, name, outcome)

    def _has_fp8(self, name: str) -> bool:
        def multiply(torch: Any) -> None:
            matrix, scale = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
            torch._scaled_mm(matrix, matrix.t(), scale, scale, out_dtype=torch.bfloat16)

        if "_mm" not in name:
            return name.startswith("torch.")
        return "grouped" not in name and not self._libraries.ask(name, multiply, sys.modules.get("torch")).error

    def compiled(self, place: Place, line: int, name: str) -> None:
        """Lists a call of ``cpp_extension.load`` with CUDA sources."""
        if self._device == "cuda":
            outcome = Outcome("served", "It is compiled for the GPU.")
        else:
            outcome = Outcome("blocks", f"CUDA sources cannot be compiled for {self._device}.", catalogue.OWN_RULE)
        self._add_or_fail(place, line, "extension", "CUDA extensions", name, outcome)

    def attention(self, place: Place, line: int, name: str) -> None:
        """Lists a value of transformers' ``attn_implementation``."""
        needed = ["device-attention.flex"] if name == "flex_attention" else []
        if flash_names.is_flash(name):
            needed = ["device-flash-attn.flash-attn-2", "device-transformers.flash-functions"]
        rules = [rule for rule in map(self._libraries.rule_named, needed) if rule]
        if rules and len(rules) == len(needed):
            outcome = Outcome("served", "transformers gets autopatch's attention kernel for it.", rule=rules[-1].name)
        elif self._device == "cuda":
            outcome = Outcome("served", "It runs on the GPU, if its package is installed.")
        else:
            outcome = Outcome("blocks", f"No rule serves it on {self._device}.", 'Ask for "sdpa".')
            place = place.at_best("condition")  # it may be only a default
        self.add(place, line, "feature", "attn_implementation", name, outcome)

    def option(self, place: Place, line: int, keyword: str, value: object) -> None:
        """Lists a keyword argument that makes a library use a CUDA-only package."""
        pattern, name = catalogue.OPTIONS[keyword]
        if not re.fullmatch(pattern, str(value)):
            return
        package, (module, _, attribute) = self._libraries.cuda_package_of(name), name.rpartition(".")
        answer = self._libraries.load(module, attribute) if module else self._libraries.load(name)
        if answer.error:
            outcome = Outcome("blocks", f"This option needs {package}, which does not import.", self._cure(package))
        elif refusal := self._libraries.refusal_of(name, answer.value):
            outcome = Outcome("blocks", _sentence(refusal))
        else:
            outcome = self._of_package(package)
        place = place.at_best("condition") if outcome.verdict == "blocks" else place  # the library may ignore it
        self.add(place, line, "package", package, f"{keyword}={value!r}", outcome)

    # Kernels

    def defined(self, place: Place, line: int, kernel: Kernel) -> None:
        self._kernels[kernel] = shown(place.module.file), line

    def launched(self, place: Place, line: int, kernel: Kernel) -> None:
        if rule := self._libraries.own_rule_for(kernel.name):
            outcome = _served_by(rule)
        elif self._libraries.has_port(kernel.language.lower()):
            outcome = Outcome("served", f"{kernel.language} compiles them for {self._device}.")
        elif (
            kernel.language == "Triton"
            and os.environ.get("TRITON_INTERPRET") == "1"
            and self._libraries.is_installed("triton")
        ):
            outcome = Outcome("served", "Triton's interpreter runs them, slowly.")
        else:
            advice = "Take the project's plain PyTorch path, or give the launching function a rule with replace."
            if self._device == "npu" and kernel.language == "Triton":
                advice += " triton-ascend can compile some kernels for the NPU."
            outcome = Outcome("blocks", f"A kernel can be defined on {self._device}, but not launched.", advice)
        self._add_or_fail(place, line, "kernel", f"{kernel.language} kernels", f"launch of {kernel.name}", outcome)

    def _add_or_fail(self, place: Place, line: int, kind: Kind, subject: str, name: str, outcome: Outcome) -> None:
        (self.fail if outcome.verdict == "blocks" else self.add)(place, line, kind, subject, name, outcome)

    def entries(self) -> list[Entry]:
        """Returns all entries, with one more for the definition of each kernel and extension."""
        gravest: dict[str, Entry] = {}
        for entry in sorted(self._entries.values(), key=Entry.gravity):
            gravest.setdefault(entry.name, entry)
        for kernel, (file, line) in self._kernels.items():
            subject = f"{kernel.language} kernels that are only defined"
            idle = Entry("", 0, "kernel", subject, "", "never", "served", "", _ONLY_DEFINED, "")
            launch = gravest.get(f"launch of {kernel.name}", idle)
            self._keep(launch._replace(file=file, line=line, name=f"definition of {kernel.name}"))
        for name, (file, line) in self._project.extensions.items():
            if name in gravest or self._project.is_built_with_the_script(file):
                self._keep(self._build_of(name, file, line))
        return _merged(self._entries.values())

    def _build_of(self, name: str, file: str, line: int) -> Entry:
        outcome = Outcome("served", "It is compiled for the GPU.")
        if self._device != "cuda":
            advice = "Leave it out of the build, or put the project on PYTHONPATH in place of installing it."
            outcome = Outcome("blocks", f"A CUDAExtension cannot be compiled for {self._device}.", advice)
        verdict, detail, advice, _ = outcome
        return Entry(shown(file), line, "extension", "CUDA extensions", name, "build", verdict, "", detail, advice)


def _merged(entries: Collection[Entry]) -> list[Entry]:
    """Makes one entry of the names that one line imports with the same result."""
    names: dict[Entry, list[str]] = {}
    caught = {entry[:4]: entry for entry in entries if entry.verdict == "falls back" and entry.when != "never"}
    for entry in entries:
        like = caught.get(entry[:4], entry) if entry.when == "never" else entry
        names.setdefault(like._replace(name=""), []).append(entry.name)
    return sorted(entry._replace(name=", ".join(found)) for entry, found in names.items())


def _feature_of(name: str) -> tuple[str, str] | None:
    return next(filter(None, map(catalogue.FEATURES.get, catalogue.prefixes(name))), None)


def _served_by(rule: Rule) -> Outcome:
    if rule.finder:
        return Outcome("served", f'Rule "{rule.name}" gives a stand-in for it.', rule=rule.name)
    whose = "Rule" if rule.built_in else "Your rule"
    return Outcome("served", f'{whose} "{rule.name}" serves it.', rule=rule.name)


def _sentence(text: str) -> str:
    text = " ".join(text.split())
    return text[:1].upper() + text[1:] + "." * (not text.endswith((".", "?")))


def shown(file: str) -> str:
    relative = os.path.relpath(file)
    return file if relative.startswith(os.pardir) else relative
