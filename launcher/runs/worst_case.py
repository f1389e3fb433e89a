"""What can go worst with a run on rented machines, for the question before it and for a dry run.

The most that the machines can cost is the cloud's part: see `clouds/rented/previews.py`.
"""

from ..clouds import registry
from ..formatting import duration_text, size_text
from ..spec.rental import Rental
from ..spec.run import RunSpec
from .controller.choice import Choice


def lines(spec: RunSpec, is_new_job: bool) -> list[str]:
    """Return what else bills past the idle limit, and what is lost if the client is off."""
    if not registry.capabilities(spec.cloud).bills:
        return []
    rental, _ = _terms(spec, is_new_job)
    return [*_billing(spec, rental), *([] if _has_controller(spec) else [_while_off(spec, rental)])]


def warnings(spec: RunSpec, is_new_job: bool) -> list[str]:
    """Return a warning if the deadline can delete the only copy of the last save."""
    can = registry.capabilities(spec.cloud)
    if not can.bills or _has_lasting_place(spec) or _has_controller(spec):
        return []
    rental, has_deadline = _terms(spec, is_new_job)
    if not (has_deadline and (rental.spot or can.deadline_deletes_disks)):
        return []
    return [
        "the machines' disks are deleted at the deadline. If this computer is off or asleep then, "
        "all work since the last checkpoint that it copied is lost. "
        "--checkpoint-store prevents that."
    ]


def _terms(spec: RunSpec, is_new_job: bool) -> tuple[Rental, bool]:
    """Return what the run's machines are rented with, and whether they have a deadline."""
    job = None if is_new_job else registry.rented_job(spec.cloud, spec.name)
    if job and job.rental:
        return job.rental, bool(job.limits.deadline)
    return spec.rental, bool(spec.rental.max_time or spec.rental.max_cost)


def _billing(spec: RunSpec, rental: Rental) -> list[str]:
    from . import large_results  # Slow to import, and needed only on a paid cloud.
    from .policy_state import Rules

    hang = "A run that hangs is not idle, and there is no --hang-timeout."
    if spec.hang_timeout and _has_controller(spec):
        hang = "A run that hangs is not idle, and bills until --hang-timeout."
    elif spec.hang_timeout:
        hang = "A run that hangs is not idle, and --hang-timeout needs this computer."
    found = [hang]
    if spec.max_recoveries:
        wait = duration_text(spec.recovery_timeout or Rules.recovery_timeout)
        found.append(f"After a loss, the others bill for up to {wait} until a replacement comes.")
    if not _has_lasting_place(spec):
        anyway = ""
        if large_results.has_default_limit(spec):
            anyway = " They are downloaded anyway if that costs less than keeping the machines."
        found.append(
            f"Files in the working folder beyond {size_text(spec.collect_limit)} (--collect-limit) "
            f"stay on the machines, which are then not released.{anyway}"
        )
    return found


def _while_off(spec: RunSpec, rental: Rental) -> str:
    if _has_lasting_place(spec):
        place = "the store" if spec.checkpoint_store else "the shared file system"
        saves = f"Checkpoints still reach {place}."
    elif spec.backup_limit:
        saves = (
            "If the machines go meanwhile, so does all work since the last checkpoint that was "
            f"copied here. One over {size_text(spec.backup_limit)} (--backup-limit) is not copied."
        )
    else:
        saves = "If the machines go meanwhile, so does all of the run's work."
    loss = "a spot machine that is taken back" if rental.spot else "a machine that fails"
    return (
        f"While this computer is off, {loss} stops the training, and nothing is downloaded. {saves}"
    )


def _has_controller(spec: RunSpec) -> bool:
    return Choice(spec.controller).has_controller


def _has_lasting_place(spec: RunSpec) -> bool:
    return bool(spec.checkpoint_store or spec.rental.shared_fs)
