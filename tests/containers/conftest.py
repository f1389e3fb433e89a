import sys
from pathlib import Path

import pytest

from gpulaunch.common.containers import PASSWORD_VARIABLE, USER_VARIABLE
from supervisor.drill import Drill
from support import require
from testbed.containers import LOGIN, Engines, Registry
from testbed.containers import control_group as new_group


@pytest.fixture
def drill(cli):
    return Drill(cli)


@pytest.fixture(scope="module")
def control_group():
    """As it is made before the bed, it is removed after the hosts have gone."""
    with new_group() as group:
        yield group


@pytest.fixture
def engines(bed, control_group):
    folder = Path(sys.prefix, "tools/containers")
    require(
        folder.with_suffix(".done").exists(), "needs Debian's Docker, which scripts/test unpacks"
    )
    return Engines(bed, folder, control_group)


@pytest.fixture
def registry(bed, engines, monkeypatch):
    """The client trusts it, and has its login."""
    with Registry(bed, engines.tools) as registry:
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(registry.certificate))
        monkeypatch.setenv(USER_VARIABLE, LOGIN[0])
        monkeypatch.setenv(PASSWORD_VARIABLE, LOGIN[1])
        for name in ("HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"):
            monkeypatch.delenv(name, raising=False)
        yield registry
