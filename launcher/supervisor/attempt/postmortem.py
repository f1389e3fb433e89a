"""Gathering the evidence on an attempt that has failed."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...diagnosis import exceptions, root_cause, unsent, xids
from ...diagnosis.cause import Cause
from ...diagnosis.checks import NO_DISK
from ...diagnosis.root_cause import MachineEvidence, RankEvidence
from ...diagnosis.stacks import Stack
from ...errors import GpulaunchError
from ...parallel import on_live
from ...runs.journal import WORKER, Source, tail
from ...runs.record import RunRecord
from ..logs import LogFollower


def find_cause(
    record: RunRecord, followers: Sequence[LogFollower], hang: Cause | None
) -> Cause | None:
    """Return the root cause of a failed rank, a full disk or a hang. The logs must be complete."""
    by_conn = {follower.conn: follower for follower in followers}
    found = on_live(list(by_conn), lambda conn: _machine_evidence(record, by_conn[conn]))
    machines = {conn.index: machine for conn, machine in found.items()}
    ranks = [rank for follower in followers for rank in _rank_evidence(record, follower)]
    if hang:  # How the ranks then ended is our own doing.
        return root_cause.broken_gpu(ranks, [], machines) or hang
    if cause := root_cause.root_cause(ranks, machines):
        cause = exceptions.after_loss(record, cause)
        with suppress(GpulaunchError, OSError):  # The user's folder may have changed in any way.
            cause = unsent.explain(record, cause)
    return cause


def _rank_evidence(record: RunRecord, follower: LogFollower) -> list[RankEvidence]:
    exits = {end.source.rank: end for end in follower.exits}
    planned = record.ranks().get(follower.index, ())
    ranks = []
    for number in sorted({*planned, *(rank for rank in exits if rank is not None)}):
        source = Source(WORKER, follower.index, number, follower.source.attempt)
        path = source.path(record.outputs.logs)
        rank = RankEvidence(follower.index, number, tail(path), log=str(path))
        if end := exits.get(number):
            rank = replace(
                rank,
                code=end.code,
                was_stopped=end.was_stopped,
                time=end.time,
                out_of_memory=end.is_out_of_memory,
            )
        ranks.append(rank)
    return ranks


def _machine_evidence(record: RunRecord, follower: LogFollower) -> MachineEvidence:
    conn, span = follower.conn, record.last_attempt()
    age = time.time() - (span["began"] if span else record.started)
    with suppress(GpulaunchError, OSError):
        folder, secrets = follower.paths.attempt_logs, follower.paths.secrets
        found = conn.agent.postmortem(folder, secrets, age, conn.cloud.capabilities.may_sudo)
        stacks = [Stack.of(conn.index, fields) for fields in found["stacks"]]
        chosen = {**conn.facts.identity, **record.spec.env}.get("CUDA_VISIBLE_DEVICES")
        kernel = xids.of_own_gpus(found["kernel"], found["buses"], chosen)
        return MachineEvidence(found["free"] < NO_DISK, kernel, stacks)
    return MachineEvidence()
