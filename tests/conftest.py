import pytest

from support import MODES, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param
