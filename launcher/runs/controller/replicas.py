"""Copies of a controller's records on the run's machines, for the day that the controller is lost.

The client's mirror may be hours old by then. A supervisor that went on from it would know neither
the machines that have joined since, nor the attempts that made the newest checkpoints.
"""

import glob
import json
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from ... import records, state_dir
from ...clouds import mirrored_jobs, registry
from ...clouds.base import STARTING, Machine
from ...cluster.connection import Connection
from ...common.state_files import write_private
from ...errors import GpulaunchError, MachineError
from ...parallel import on_all
from ...plan.facts import RunPaths
from ..record import RunRecord

_NAME = "records"


def of_job(record: RunRecord) -> dict[str, str]:
    """Return the texts of the job's records and the run's smaller ones, by their paths in home."""
    home, files = state_dir.home(), record.files
    patterns = mirrored_jobs.patterns(record.spec.cloud, record.name)
    paths = [home / path for each in patterns for path in glob.glob(each, root_dir=home)]
    found = {}
    for path in (*paths, files.deadline, files.restored, files.model):
        with suppress(FileNotFoundError):
            found[_key(path)] = path.read_text()
    return found


def write(record: RunRecord, others: dict[str, str], conn: Connection) -> None:
    """Put the run's record, and the `others` from `of_job`, on a machine. It is tried once."""
    texts = {**others, _key(record.files.record): record.files.record.read_text()}
    if not (agent := conn.agent_if_connected):
        raise MachineError(f"{conn.machine.label} is not connected")
    replica = {"version": records.FORMAT, "time": time.time(), "texts": texts}
    agent.write(_path(record, conn), json.dumps(replica).encode(), mode=0o600)


def newest(record: RunRecord) -> dict[str, bytes]:
    """Return the texts of the newest replica on any machine that answers; none if there is none."""
    found = []

    def read(conn: Connection) -> None:
        with suppress(GpulaunchError, OSError), closing(conn):
            text = conn.agent.read(_path(record, conn))
            found.append(records.parse_record(text, dict, f"on {conn.machine.label}"))

    with _logins(record):
        on_all(_connections(record), read)
    texts = max(found, key=lambda replica: replica["time"])["texts"] if found else {}
    return {path: text.encode() for path, text in texts.items()}


def record_in(texts: dict[str, bytes], record: RunRecord) -> RunRecord | None:
    """Return the run's record among these texts, unless it is behind the one that is here."""
    if not (text := texts.get(_key(record.files.record))):
        return None
    theirs = records.parse_record(text, RunRecord, f"of {record.name} on its machines")
    is_behind = theirs.attempts < record.attempts or len(theirs.incidents) < len(record.incidents)
    return None if is_behind or theirs.token != record.token else theirs


def store_others(texts: dict[str, bytes], record: RunRecord) -> None:
    """Take in all of these texts but the run's record."""
    cloud, files = record.spec.cloud, record.files
    for path in (files.deadline, files.restored):
        if text := texts.get(_key(path)):
            write_private(str(path), text)
    if text := texts.get(_key(files.model)):
        store_model(record, records.parse_record(text, Machine, f"of {record.name}'s machines"))
    job = {path: text for path, text in texts.items() if not path.startswith("runs/")}
    mirrored_jobs.store(cloud, record.name, record.job_id or record.token, job)


def store_model(record: RunRecord, model: Machine) -> None:
    """Save the machine that replacements are made like, without another computer's way to it."""
    records.write_if_changed(record.files.model, replace(model, job=record.name, access={}))


def release_unreachable(record: RunRecord) -> None:
    """Release what the controller was renting. No key opens those machines, and none has work."""
    cloud = registry.get(record.spec.cloud)
    members = record.policy_state.members if record.policy_state else {}
    with _logins(record):
        machines = [conn.machine for conn in _connections(record)]
    if going := [m for m in machines if m.state == STARTING and m.id not in members]:
        cloud.release(going)


def age(record: RunRecord) -> float | None:
    """Return for how long no machine has got a replica. None unless all of them answer."""

    def ask(conn: Connection) -> Sequence[float]:
        with closing(conn):
            now = conn.agent.clock()
            with suppress(FileNotFoundError):
                return [now - entry.mtime / 1e9 for entry in conn.agent.scan(_path(record, conn))]
            return []

    try:
        return min((s for ages in on_all(_connections(record), ask) for s in ages), default=None)
    except (GpulaunchError, OSError):
        return None


def _logins(record: RunRecord) -> AbstractContextManager[None]:
    if registry.capabilities(record.spec.cloud).provisions:
        return registry.controllers(record.spec.cloud).tagged_logins(record.name)
    return nullcontext()


def _connections(record: RunRecord) -> list[Connection]:
    cloud = registry.get(record.spec.cloud)
    listed = cloud.machines(record.name)
    return [Connection(cloud, m) for m in listed if m.job_id == (record.job_id or record.token)]


def _path(record: RunRecord, conn: Connection) -> str:
    return f"{RunPaths(conn.facts, record.number).root}/{_NAME}"


def _key(path: Path) -> str:
    return str(path.relative_to(state_dir.home()))
