"""A pytest plugin that runs the tests marked ``patched`` inside a child process that autopatch has patched.

    @pytest.mark.patched(ranks=2, options=["--cp=2"])
    def test_something(target): ...

The device is that of the test's ``target`` or ``npu`` fixture, or else the CPU. The selected tests of one file that
have the same device and marks share a child, which ``forks.py`` starts. The child is pytest too, and its reports are
shown as this run's own. The marks of a test, its parameters and its file add up, and the nearest wins.
A file's tests run in one worker of xdist. Files with the same options can share one too, by an ``xdist_group``.

    options      autopatch's, or None for plain Python
    ranks        every rank runs the test, and it fails if it fails on any
    env          more variables
    library      what is imported before the child is forked: a key of ``forks.PRELOADS``
    stock        the test first runs on one CPU, under plain Python if True, or else with these options: see stock.py
    alone        a child of its own, for a test that cannot undo what it does
    environment  the name of a virtual environment of ``environments.py``
    on           this mark holds only for the device of that name
"""

import hashlib
import json
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import environments
from forks import Interpreter
from support import ROOT
from targets import CPU, chosen

# A child's working directory has this file, which says what it is to do.
_ORDERS = Path("patched-orders.json")
IS_CHILD = _ORDERS.exists()
_orders = json.loads(_ORDERS.read_text()) if IS_CHILD else {}
IS_STOCK = _orders.get("is_stock", False)
_NOT_FOR_STOCK = ("target", "variant")  # tests that differ only in these parameters share one run on stock


def pytest_configure(config):
    config.pluginmanager.register(_InChild() if IS_CHILD else _InParent(config))


def stock_file():
    """In a child, the start of the path of what the running test saves on stock."""
    return _orders["stock_files"][_InChild.running]


@dataclass(frozen=True)
class _Child:
    path: Path
    interpreter: Interpreter
    ranks: int
    stock: bool | tuple[str, ...]
    environment: str | None
    only_test: str | None
    is_stock: bool = False

    def on_stock(self):
        options = None if self.stock is True else self.stock
        interpreter = replace(self.interpreter, target=CPU, options=options)
        return replace(self, interpreter=interpreter, ranks=min(self.ranks, 1), is_stock=True)


def _parameters(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def _target(item):
    if "npu" in item.fixturenames:
        return next((target for target in chosen(item.config) if target.name == "npu"), None)
    return _parameters(item).get("target", CPU)


def _child_of(item):
    """None for a test that runs in this process."""
    marks, target = [mark.kwargs for mark in item.iter_markers("patched")], _target(item)
    if not marks or target is None or item.get_closest_marker("skip"):
        return None
    given = {
        name: tuple(value) if isinstance(value, list) else value
        for mark in reversed(marks)
        for name, value in mark.items()
        if mark.get("on", target.name) == target.name and name != "on"
    }
    variables = tuple(given.pop("env", {}).items())
    interpreter = Interpreter(target, given.pop("options", ()), given.pop("library", "transformers"), variables)
    ranks, stock, environment = given.pop("ranks", 0), given.pop("stock", False), given.pop("environment", None)
    only_test = _plain_id(item) if given.pop("alone", False) else None
    if given:
        raise pytest.UsageError(f"{item.nodeid}: the mark patched has no argument {min(given)}")
    return _Child(item.path, interpreter, ranks, stock, environment, only_test)


def _plain_id(item):
    group = item.get_closest_marker("xdist_group")  # xdist adds its name
    return item.nodeid.removesuffix(f"@{group.args[0]}")


def _stock_case(item):
    places = {name: item.callspec.indices[name] for name in _parameters(item) if name not in _NOT_FOR_STOCK}
    return hashlib.sha256(f"{item.path} {item.originalname} {places}".encode()).hexdigest()[:16]


def _has_failed(reports):
    return any(report.failed for report in reports)


class _InParent:
    def __init__(self, config):
        self._config, self._children, self._reports, self._stock_reports = config, defaultdict(list), {}, {}
        config.add_cleanup((stack := ExitStack()).close)
        self._stock_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="autopatch-stock-")))

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        for item in items:
            if item.get_closest_marker("patched") and not item.get_closest_marker("xdist_group"):
                item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
        yield
        for item in items:
            self._children[_child_of(item)].append(item)

    def pytest_runtest_protocol(self, item):
        if (child := _child_of(item)) is None:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        if item not in self._reports:
            self._reports.update(self._run_after_stock(child, self._children[child]))
        for report in self._reports[item]:
            report.nodeid = item.nodeid
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        item.session._setupstate.teardown_exact(None)  # the last test of this process kept its fixtures for this one
        return True

    def _run_after_stock(self, child, items):
        failed = {}
        if child.stock:
            new = [item for item in items if _stock_case(item) not in self._stock_reports]
            for item, reports in self._run(child.on_stock(), new).items():
                self._stock_reports[_stock_case(item)] = reports
            failed = {item: self._stock_reports[_stock_case(item)] for item in items}
            failed = {item: reports for item, reports in failed.items() if _has_failed(reports)}
        return {**failed, **self._run(child, [item for item in items if item not in failed])}

    def _run(self, child, items):
        """Gives each test's reports. After a failure ranks are out of step, so new ones run the remaining tests."""
        settled = {}
        while remaining := [item for item in items if item not in settled]:
            by_rank, crash = self._launch(child, remaining)
            has_stopped = child.ranks > 1 and any(_has_failed(one) for rank in by_rank for one in rank.values())
            for item in remaining:
                candidates = [reports[_plain_id(item)] for reports in by_rank]
                has_ended = all(reports and reports[-1].when == "teardown" for reports in candidates)
                if failed := list(filter(_has_failed, candidates)):
                    # A rank that fails later has only lost its peer.
                    settled[item] = min(failed, key=lambda reports: reports[-1].stop)
                    if has_stopped:
                        break
                elif has_ended and not (crash and item is remaining[-1]):
                    settled[item] = candidates[0]
                elif not has_stopped:
                    text = crash or "The child did not run this test."
                    settled[item] = [pytest.TestReport(item.nodeid, item.location, {}, "failed", text, "call")]
        return settled

    def _launch(self, child, items):
        """Gives each rank's reports by test, and the child's output if it has ended badly."""
        config, interpreter = self._config, child.interpreter
        arguments = [child.path, f"--rootdir={ROOT}", "--slow", f"--tb={config.getoption('tbstyle')}"]
        arguments += ["-p", "no:cacheprovider", "-p", "no:unraisableexception"]  # the second collects garbage at length
        arguments += ["-v"] * config.getoption("verbose") + ["--showlocals"] * config.getoption("showlocals")
        arguments += [f"--device={device}"] if (device := config.getoption("--device")) else []
        if child.environment:
            interpreter = replace(interpreter, library=None, python=str(environments.python(child.environment)))
        with tempfile.TemporaryDirectory() as folder:
            files = {_plain_id(item): str(self._stock_folder / _stock_case(item)) for item in items}
            orders = {"folder": folder, "is_stock": child.is_stock, "ranks": child.ranks, "stock_files": files}
            Path(folder, _ORDERS).write_text(json.dumps(orders))
            try:
                interpreter.run(folder, "-m", "pytest", *arguments, ranks=child.ranks, timeout=600).ok()
                crash = ""
            except AssertionError as error:
                crash = f"The child{' on stock' * child.is_stock} has ended badly: {error}"
            return [self._read(Path(folder, f"{rank}.jsonl")) for rank in range(child.ranks or 1)], crash

    def _read(self, path):
        reports = defaultdict(list)
        for line in path.read_text().split("\n")[:-1] if path.exists() else ():  # a killed rank leaves half a line
            report = self._config.hook.pytest_report_from_serializable(config=self._config, data=json.loads(line))
            if isinstance(report.longrepr, list):  # the reason of a skip
                report.longrepr = tuple(report.longrepr)
            reports[report.nodeid].append(report)
        return reports


class _InChild:
    running = None

    def __init__(self):
        self._rank = os.environ.get("RANK", "0")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        yield
        by_id = {item.nodeid: item for item in items}
        items[:] = [by_id[name] for name in _orders["stock_files"] if name in by_id]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        _InChild.running = item.nodeid

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.failed and (IS_STOCK or _orders["ranks"] > 1):
            report.sections.append(("Where it failed", "on stock" if IS_STOCK else f"on rank {self._rank}"))
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        with open(Path(_orders["folder"], f"{self._rank}.jsonl"), "a") as file:
            file.write(json.dumps(data, default=str) + "\n")
        if report.failed and _orders["ranks"] > 1:
            sys.stdout.flush()
            os._exit(1)  # which ends the other ranks: they may be waiting for this one
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:  # the reports say so, and a status means a crash
            session.exitstatus = pytest.ExitCode.OK
