"""What a loss of machines would cost: a run's newest checkpoints, and where their copies are.

The supervisor records the copies that it has seen. This module counts those that are still there.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..formatting import machines_text
from .controller.mirror import in_charge
from .record import CLIENT, CONTROLLER, DAEMON, MACHINES, SHARED_FS, STORE, Copy, RunRecord

# The kind of risk that stands while the script saves elsewhere, and not in the checkpoint folder.
SAVED_ELSEWHERE = "unprotected_checkpoint"
# Kinds of risk that explain why a run has no protected checkpoint, the likeliest first.
_OBSTACLES = (
    SAVED_ELSEWHERE,
    *(DAEMON + kind for kind in ("replication", "disk", "peers", "commit", "store")),
    "backup",
)


@dataclass
class Checkpoint:
    """One version of the checkpoint, and the places that have it."""

    generation: str | None  # None for the folder that the run resumed from.
    commit: str | None
    taken: float
    places: set[str] = field(default_factory=set)  # Those that outlast the machines.
    machines: list[int] = field(default_factory=list)  # Together they have all of its files.
    replicas: int = 0  # On how many machines each file is, at the least.

    @property
    def survives(self) -> int | None:
        """How many machines may be lost at once. None if all of them may."""
        return None if self.places else self.replicas - 1


@dataclass(frozen=True)
class Protection:
    """The newest checkpoint of all, and the newest that each kind of loss would leave."""

    newest: Checkpoint | None
    protected: Checkpoint | None  # It survives the loss of any one machine.
    off_machines: Checkpoint | None  # It survives the loss of all.
    reason: str | None = None  # Why none is protected.
    remedy: str | None = None
    as_of: float | None = None  # If no supervisor is awake: when the last one was.


def assess(record: RunRecord, existing: Collection[str] | None = None) -> Protection:
    """Work out a live run's protection from the client's records: no machine is asked.

    `existing` has the ids of the machines that the cloud lists, if it has been asked.
    """
    members = record.policy_state.members if record.policy_state else {}
    staying = {
        key: member.index
        for key, member in members.items()
        if member.is_staying and (existing is None or key in existing)
    }
    # A generation of settings and logs alone brings no training back.
    found = [] if SAVED_ELSEWHERE in record.risks else _checkpoints(record, staying)
    newest = found[0] if found else None
    protected = next((each for each in found if each.survives != 0), None)
    off_machines = next((each for each in found if each.places), None)
    reason, remedy = (None, None) if protected else _why_unprotected(record, newest)
    return Protection(newest, protected, off_machines, reason, remedy, record.files.unwatched_since)


def _checkpoints(record: RunRecord, staying: Mapping[str, int]) -> list[Checkpoint]:
    """Return those that a restart could use, newest first."""
    by_name: dict[str, Checkpoint] = {}
    is_mirror = bool(in_charge(record.files))
    for place, copy in record.copies.items():
        if place == CLIENT and is_mirror:  # The supervisor's own computer.
            place = CONTROLLER
        name = copy["generation"]
        if not (record.may_restore(name) and _is_there(record, place, copy, staying)):
            continue
        checkpoint = by_name.setdefault(name, Checkpoint(name, copy["commit"], copy["taken"]))
        if place == MACHINES:
            holders = [[staying[key] for key in keys if key in staying] for keys in copy["holders"]]
            checkpoint.machines = sorted({index for indexes in holders for index in indexes})
            checkpoint.replicas = min(map(len, holders))
        else:
            checkpoint.places.add(place)
    found = [by_name[name] for name in sorted(by_name, reverse=True)]
    if record.resume_from and Path(record.resume_from).is_dir():
        found.append(Checkpoint(None, None, record.started, {CLIENT}))
    return found


def _is_there(record: RunRecord, place: str, copy: Copy, staying: Collection[str]) -> bool:
    if place == MACHINES:
        return all(any(key in staying for key in keys) for keys in copy["holders"])
    if place == CLIENT:  # The user may have deleted the output folder.
        return record.outputs.has_generation(copy["generation"])
    return place in (STORE, SHARED_FS, CONTROLLER)


def _why_unprotected(record: RunRecord, newest: Checkpoint | None) -> tuple[str, str]:
    if not record.spec.takes_generations:
        return "copies of the checkpoint are turned off", "Launch with --backup-limit above 0."
    if risk := next((record.risks[kind] for kind in _OBSTACLES if kind in record.risks), None):
        return risk["text"], risk["remedy"]
    if newest:
        only = f"some of its files are on one machine only, of {machines_text(newest.machines)}"
        if len(newest.machines) == 1:
            only = f"its only copy is on {machines_text(newest.machines)}"
        if record.spec.backup_limit or record.spec.checkpoint_store:
            return only, "Another copy is made as soon as it can be."
        return only, "Launch with --checkpoint-store, or with --backup-limit above its size."
    if not record.newest_generation:
        remedy = "The script has to save in $GPULAUNCH_CHECKPOINT_DIR."
        if record.spec.auto_resume:
            remedy = (
                "Trainer and Lightning scripts are saved at a notice, and every 5 minutes. "
                "Others have to save in $GPULAUNCH_CHECKPOINT_DIR."
            )
        return "no save has finished yet", remedy
    return (
        "no complete save is known to be left",
        "The script's next save is copied again.",
    )
