"""Each check in scripts/exchange.py is one test, on three ranks."""

from pathlib import Path

import pytest

import checks
from support import Project

SCRIPT = Path(__file__).parent / "scripts/exchange.py"

pytestmark = pytest.mark.xdist_group("exchange")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("exchange"))
    project.start("runner", SCRIPT, ranks=3, env=checks.ON_PATH).ok()
    return [project.report(f"results{rank or ''}.json") for rank in range(3)]


@pytest.mark.parametrize("check", checks.names_in(SCRIPT))
def test_on_each_rank(results, check):
    for of_rank in results:
        checks.assert_passed(of_rank[check])
