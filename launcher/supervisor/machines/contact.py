"""Naming what on the client keeps it from a run's machines or cloud: keys, network or address."""

from contextlib import suppress

from ...clouds import registry
from ...errors import GpulaunchError
from ..context import RunContext

KEYS, NETWORK, ADDRESS = "keys", "network", "address"

_ANYONE = "0.0.0.0/0"


class ContactRisks:
    """Keeps these three risks in the run's record for as long as they last."""

    def __init__(self, ctx: RunContext) -> None:
        self._ctx = ctx

    def check_keys(self) -> bool:
        """Return whether the cloud refuses the supervisor's keys. The journal says so already."""
        record = self._ctx.record
        if refusal := registry.key_refusal(self._ctx.cloud.name):
            record.note_risk(KEYS, *refusal)
        else:
            record.clear_risk(KEYS)
        return bool(refusal)

    def note_contact(self) -> None:
        """Note that a machine answers."""
        record = self._ctx.record
        if record.risks.keys() & {NETWORK, ADDRESS}:
            record.clear_risk(NETWORK)
            record.clear_risk(ADDRESS)
            self._ctx.journal.say("This computer reaches the machines again.")

    def note_silence(self, does_cloud_answer: bool, are_packets_dropped: bool) -> bool:
        """Note that no machine answers. Return whether --ssh-range is the likely cause."""
        ctx, name = self._ctx, self._ctx.record.name
        if not does_cloud_answer:
            ctx.warn_of_risk(
                NETWORK,
                "this computer reaches none of the machines, and may have lost its network",
                "If so, training goes on and the logs will catch up, but no machine is replaced "
                "or released until it is back.",
            )
            return False
        ctx.record.clear_risk(NETWORK)
        if not (are_packets_dropped and (ranges := self._ssh_ranges())):
            ctx.record.clear_risk(ADDRESS)
            return False
        ctx.warn_of_risk(
            ADDRESS,
            "the machines are up, but none lets this computer in. Its address has most likely "
            f"changed, as --ssh-range admits only {', '.join(ranges)}",
            "Training goes on, but nothing is downloaded or replaced until you add this computer's "
            f"public address: gpulaunch allow {name} ADDRESS",
        )
        return True

    def _ssh_ranges(self) -> list[str]:
        """Return the ranges to which the job's own group limits this computer, if it does."""
        with suppress(GpulaunchError, OSError):
            job = registry.rented_job(self._ctx.cloud.name, self._ctx.record.name)
            if job and job.rental and not (job.rental.is_private or job.rental.security_group):
                return [] if _ANYONE in job.ssh_ranges else list(job.ssh_ranges)
        return []
