import pytest

from supervisor.drill import Drill


@pytest.fixture
def drill(cli):
    return Drill(cli)
