"""A pytest plugin that runs the tests marked ``patched`` inside a child process that autopatch has patched.

    @pytest.mark.patched(ranks=2, options=["--cp=2"], env={"NAME": "value"})
    def test_something(target): ...

The device is that of the test's ``target`` or ``npu`` fixture, or else the CPU. The selected tests of one file that
have the same device and mark share a child, as importing torch is slow. The child is pytest too, and its reports are
shown as this run's own. With ``ranks``, every rank runs the tests, and a test fails if it fails on any.
"""

import json
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest

from support import ROOT, execute, torchrun
from targets import CPU, chosen

IS_CHILD = "_PATCHED_TESTS" in os.environ
_CHILDREN, _REPORTS = pytest.StashKey(), pytest.StashKey()


def _target(item):
    if "npu" in item.fixturenames:
        return next((target for target in chosen(item.config) if target.name == "npu"), None)
    return getattr(getattr(item, "callspec", None), "params", {}).get("target", CPU)


def _child_of(item):
    """Tests with equal names for their child share it. None for a test that runs in this process."""
    mark = item.get_closest_marker("patched")
    if IS_CHILD or mark is None or item.get_closest_marker("skip") or _target(item) is None:
        return None
    return f"{item.path} {_target(item)} {mark.kwargs}"


def _plain_id(item):
    return item.nodeid.removesuffix(f"@{item.path.stem}")  # xdist adds the group


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("patched"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    yield
    if IS_CHILD:
        wanted = json.loads(Path(os.environ["_PATCHED_TESTS"], "wanted.json").read_text())
        items[:] = [item for item in items if item.nodeid in wanted]
    config.stash[_CHILDREN], config.stash[_REPORTS] = defaultdict(list), {}
    for item in items:
        config.stash[_CHILDREN][_child_of(item)].append(item)


def pytest_runtest_protocol(item):
    if (child := _child_of(item)) is None:
        return None
    reports = item.config.stash[_REPORTS]
    if item not in reports:
        reports.update(_run(item.config.stash[_CHILDREN][child]))
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports[item]:
        report.nodeid = item.nodeid
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    item.session._setupstate.teardown_exact(None)  # the last test of this process kept its fixtures for this one
    return True


def _run(items):
    """Gives each test's reports, from the first rank on which it failed or else from rank 0."""
    first, config = items[0], items[0].config
    mark = first.get_closest_marker("patched").kwargs
    ranks, device = mark.get("ranks", 0), config.getoption("--device")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "wanted.json").write_text(json.dumps([_plain_id(item) for item in items]))
        command = [sys.executable, *(torchrun(ranks) if ranks else []), "-m", "autopatch", *mark.get("options", [])]
        command += ["-m", "pytest", first.path, f"--rootdir={ROOT}", "--slow", "-p", "no:cacheprovider"]
        command += [f"--tb={config.getoption('tbstyle')}", *([f"--device={device}"] if device else [])]
        variables = {**_target(first).env, **mark.get("env", {}), "_PATCHED_TESTS": folder}
        try:
            result = execute(command, folder, {**variables, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}, timeout=600)
            output = f"The child ended with status {result.status}.\n{result.out}\n{result.err}"
            has_crashed = result.status != 0
        except AssertionError as timeout:
            output, has_crashed = str(timeout), True
        by_rank = [_read(config, Path(folder, f"{rank}.jsonl")) for rank in range(ranks or 1)]

    def reports_of(item):
        candidates = [reports[_plain_id(item)] for reports in by_rank]
        if failed := [reports for reports in candidates if any(report.failed for report in reports)]:
            return failed[0]
        has_ended = all(reports and reports[-1].when == "teardown" for reports in candidates)
        if has_ended and not (has_crashed and item is items[-1]):
            return candidates[0]
        return [pytest.TestReport(item.nodeid, item.location, {}, "failed", output, "call")]

    return {item: reports_of(item) for item in items}


def _read(config, path):
    reports = defaultdict(list)
    for line in path.read_text().splitlines() if path.exists() else ():
        report = config.hook.pytest_report_from_serializable(config=config, data=json.loads(line))
        if isinstance(report.longrepr, list):  # the reason of a skip
            report.longrepr = tuple(report.longrepr)
        reports[report.nodeid].append(report)
    return reports


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if IS_CHILD:
        data = item.config.hook.pytest_report_to_serializable(config=item.config, report=report)
        with open(Path(os.environ["_PATCHED_TESTS"], f"{os.environ.get('RANK', 0)}.jsonl"), "a") as file:
            file.write(json.dumps(data, default=str) + "\n")
    return report


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    # torchrun would end the other ranks before they had reported.
    if IS_CHILD and session.exitstatus == pytest.ExitCode.TESTS_FAILED:
        session.exitstatus = pytest.ExitCode.OK
