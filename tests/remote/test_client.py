"""The agent's client agrees with the handlers that it calls."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch.remote.client import HANDLERS, AgentClient


@pytest.mark.parametrize("name", HANDLERS)
def test_a_method_has_the_signature_of_its_handler(name):
    module, _, function = HANDLERS[name].rpartition(".")
    handler = inspect.signature(getattr(import_module(f"gpulaunch.agent.{module}"), function))
    method = inspect.signature(getattr(AgentClient, name))
    first, *parameters = handler.parameters.values()

    assert list(method.parameters.values())[1:] == parameters
    if method.return_annotation.startswith("LongOperation"):
        assert first.annotation == "OperationContext"
        assert method.return_annotation == f"LongOperation[{handler.return_annotation}]"
    else:
        assert first.annotation == "AgentPaths"
        assert method.return_annotation == handler.return_annotation


def test_every_method_is_a_documented_operation():
    methods = {name for name in vars(AgentClient) if not name.startswith("_")}
    assert methods == set(HANDLERS)
    assert all(getattr(AgentClient, name).__doc__ for name in methods)


def test_every_operation_is_used():
    launcher = Path(gpulaunch.__file__).parent
    callers = [p for p in launcher.rglob("*.py") if not p.is_relative_to(launcher / "agent")]
    text = "\n".join(path.read_text() for path in callers)
    used = re.findall(r"(?:\bagent|AgentClient\(.*\))\.(\w+)", text)
    assert set(HANDLERS) - set(used) == set()


@pytest.fixture
def conn(project):
    job = gpulaunch.make_job("job")
    yield job.tasks[0]._conn
    job.kill()


def test_bytes_entries_and_file_errors_arrive_as_what_they_were(conn):
    folder = conn.path("folder")
    conn.agent.make_folders([folder])
    for content in (b"", b"\0\xff"):
        conn.agent.write(f"{folder}/file", content)
        assert conn.agent.read(path=f"{folder}/file") == content
    assert [(e.path, e.size) for e in conn.agent.scan(folder)] == [("", 0), ("file", 2)]
    with pytest.raises(FileNotFoundError, match=conn.machine.label):
        conn.agent.read(f"{folder}/missing")


def test_only_a_connections_client_survives_the_loss_of_its_channel(conn):
    once = conn.channel.agent
    conn.close()
    assert conn.agent_if_connected is None
    with pytest.raises(gpulaunch.MachineError):
        once.clock()
    assert conn.agent.clock() and conn.agent_if_connected.clock()
