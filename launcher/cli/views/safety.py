"""What a loss would cost a run, and what puts work or money at risk, in words and as JSON."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...clouds.base import STOPPED
from ...cluster.connection import Connection
from ...formatting import duration_text, machines_text
from ...lines import printable
from ...runs import protection, risks
from ...runs.protection import Checkpoint, Protection
from ...runs.record import CLIENT, CONTROLLER, SHARED_FS, STORE, Risk, RunRecord

_PLACES = {
    CLIENT: "this computer",
    CONTROLLER: "the controller",
    STORE: "the store",
    SHARED_FS: "the shared file system",
}


def existing(conns: Sequence[Connection]) -> set[str]:
    """Return the ids of those of a job's machines from which a copy could be read."""
    return {conn.machine.id for conn in conns if conn.machine.state != STOPPED}


def risks_of(record: RunRecord) -> dict[str, Risk]:
    return risks.of_job(record.spec.cloud, record.name, record)


def as_json(record: RunRecord, existing: Collection[str] | None = None) -> dict[str, Any]:
    """Return the run's `checkpoint` and `risks`. For `existing`, see `protection.assess`."""
    checkpoint = None
    if not record.is_over:
        found = protection.assess(record, existing)
        checkpoint = {
            "is_protected": bool(found.protected),
            "reason": found.reason,
            "remedy": found.remedy,
            "as_of": found.as_of,
            "protected": _checkpoint_json(found.protected),
            "off_machines": _checkpoint_json(found.off_machines),
            "newest": _checkpoint_json(found.newest),
        }
    return {"checkpoint": checkpoint, "risks": risks_json(risks_of(record))}


def risks_json(found: Mapping[str, Risk]) -> list[dict[str, Any]]:
    return [{"kind": kind, **risk} for kind, risk in found.items()]


def lines(record: RunRecord, existing: Collection[str] | None = None) -> list[str]:
    """Lay out the run's checkpoints and risks, as rows of its summary."""
    found = risks_of(record)
    if record.is_over or not record.launched:
        return risk_lines(found)
    state = protection.assess(record, existing)
    if state.protected:
        rows = _row("protected", protection_text(state))
        if state.off_machines is not state.protected:
            left = checkpoint_text(state.off_machines) if state.off_machines else "no checkpoint"
            rows += _row("", f"A loss of all machines at once leaves {left}.")
    else:
        rows = _row("UNPROTECTED", protection_text(state), state.remedy or "")
    return rows + risk_lines({k: risk for k, risk in found.items() if risk["text"] != state.reason})


def risk_lines(found: Mapping[str, Risk]) -> list[str]:
    rows = []
    for risk in found.values():
        rows += _row("AT RISK", f"{risk['text']} (for {_age(risk['since'])})", risk["remedy"])
    return rows


def protection_text(state: Protection) -> str:
    """Name the protected checkpoint, or say why there is none."""
    text = checkpoint_text(state.protected) if state.protected else state.reason or ""
    return f"{text}, as last seen {_age(state.as_of)} ago" if state.as_of else text


def checkpoint_text(checkpoint: Checkpoint) -> str:
    if not checkpoint.generation:
        return "the checkpoint that the run resumed from, on this computer"
    name = f"the save {checkpoint.commit}" if checkpoint.commit else "the save"
    places = [machines_text(checkpoint.machines)] if checkpoint.machines else []
    places += [text for place, text in _PLACES.items() if place in checkpoint.places]
    return f"{name} of {_age(checkpoint.taken)} ago, on {' and '.join(places)}"


def _checkpoint_json(checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    if not checkpoint:
        return None
    taken = checkpoint.taken if checkpoint.generation else None
    return {
        "generation": checkpoint.generation,
        "commit": checkpoint.commit,
        "taken": taken,
        "age": round(max(0, time.time() - taken), 3) if taken else None,
        "machines": checkpoint.machines,
        **{place: place in checkpoint.places for place in _PLACES},
        "survives": checkpoint.survives,
    }


def _row(label: str, *texts: str) -> list[str]:
    first, *rest = [line.strip() for text in texts for line in printable(text).split("\n")]
    return [f"  {label:<12} {first}", *(f"{'':<15}{line}" for line in rest if line)]


def _age(moment: float) -> str:
    return duration_text(max(0, time.time() - moment))
