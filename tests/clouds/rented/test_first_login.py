"""A new machine's agent takes over the Python process of the first login."""

from contextlib import closing

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.base import Observer, Request
from gpulaunch.clouds.rented import boot
from gpulaunch.remote.paramiko_ssh import Login
from support import eventually


@pytest.mark.parametrize("is_late", [False, True])
def test_python_is_started_once_unless_the_agent_is_wanted_late(aws, monkeypatch, is_late):
    sessions, open_session = [], Login.open

    def counted(*arguments, **options):
        sessions.append(open_session(*arguments, **options))
        return sessions[-1]

    monkeypatch.setattr(Login, "open", counted)
    monkeypatch.setattr(boot, "_LINGER_SECONDS", 0 if is_late else 300)
    cloud = registry.get("aws")
    [machine] = cloud.create("job", "id", Request(), Observer())
    if is_late:
        eventually(sessions[0]._session.exit_status_ready)
    with closing(cloud.connect(machine)) as channel:
        assert channel.agent.clock()
    assert len(sessions) == 1 + is_late
