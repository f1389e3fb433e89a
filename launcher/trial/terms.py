"""What a trial rents, and the most that it can cost."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..clouds import registry
from ..clouds.account import Offer
from ..errors import UsageError
from ..formatting import count_text, duration_text, money_text
from ..spec import settings, table
from ..spec.rental import Rental
from ..spec.run import RunSpec
from ..spec.settings import Settings

MACHINES = 2
SCRIPT = "trial.py"

_MAX_TIME = 40 * 60
_IDLE_SECONDS = 30 * 60
# The config describes the user's real jobs. These would make a trial as dear as one of those.
_ONLY_AS_FLAGS = (
    *("gpus", "instance_type", "reservation", "wait_for_capacity", "max_time", "idle_timeout"),
    *("disk_size", "fast_disk", "efa", "efa_cards", "volumes", "shared_fs", "checkpoint_store"),
)
_FOR_BUCKETS = ("checkpoint_store", "secret", "s3_endpoint", "oss_endpoint", "rclone_source")


@dataclass(frozen=True)
class Terms:
    """A trial's job and its settings."""

    name: str
    cloud: str
    chosen: Settings
    is_type_named: bool

    @classmethod
    def of(cls, cloud: str, resolved: Settings, flags: Collection[str]) -> "Terms":
        """Take from the settings how to rent and reach machines. `flags` were typed out."""
        if "machines" in flags:
            raise UsageError(f"--trial rents {MACHINES} machines, so it takes no --machines")
        for key in ("volumes", "shared_fs"):  # They would outlast the trial, and bill.
            if key in flags and resolved[key]:
                raise UsageError(f"--trial takes no --{key.replace('_', '-')}")
        chosen = {
            key: value
            for key, value in resolved.items()
            if key in (*table.rows(Rental), *_FOR_BUCKETS)
            and (key in flags or key not in _ONLY_AS_FLAGS)
        }
        if not chosen.setdefault("max_time", _MAX_TIME):
            raise UsageError("--trial needs a deadline, so --max-time cannot be off")
        chosen["idle_timeout"] = chosen.get("idle_timeout") or _IDLE_SECONDS
        chosen.setdefault("spot", "reservation" not in chosen)
        is_type_named = bool(chosen.keys() & {"gpus", "instance_type"})
        if not is_type_named:
            chosen["gpus"] = "1"
        return cls(f"trial-{os.urandom(3).hex()}", cloud, chosen, is_type_named)

    @property
    def rental(self) -> Rental:
        return Rental.of(self.chosen)

    @property
    def store(self) -> str | None:
        return self.chosen.get("checkpoint_store")

    def with_types(self, types: Sequence[str]) -> "Terms":
        """Return them for these instance types only; with none, for the cloud's default."""
        chosen = {**self.chosen, "gpus": "", "instance_type": tuple(types)}
        return Terms(self.name, self.cloud, chosen, is_type_named=True)

    def spec(self, workdir: Path | None, *arguments: str, with_store: bool) -> RunSpec:
        """Return a run of the trial's script. The job has the limits, so the run has none."""
        left_out = ("max_time", "max_cost", *(() if with_store else _FOR_BUCKETS))
        own = {
            "name": self.name,
            "cloud": self.cloud,
            "machines": MACHINES,
            "workdir": workdir and str(workdir),
            "command": ["python3", SCRIPT, *arguments],
            "launcher": "none",
            "controller": "local",
            "max_recoveries": 2,
            "allow_missing_gpus": True,  # CUDA has a step of its own, and the rest goes on.
        }
        return settings.run_spec({k: v for k, v in self.chosen.items() if k not in left_out} | own)

    def cost(self, cloud: "registry.TrialCloud", offers: Sequence[Offer]) -> list[str]:
        """Return what the user has to agree to. A dry run has no `offers`."""
        rental = self.rental
        assert rental.max_time
        limit = rental.max_price
        offers = [o for o in offers if not (limit and o.price and o.price > limit)]
        what = offers[0].label if offers else "machines"
        others = f", or one of {count_text(len(offers) - 1, 'other offer')}" if offers[1:] else ""
        prices = [offer.price or limit or 0 for offer in offers] or [limit or 0]
        hours = (MACHINES + 1) * (rental.max_time + cloud.overrun) / 3600
        most = f"{hours:.3g} machine-hours"
        if all(prices):
            most = money_text(max(prices) * hours, offers[0].currency if offers else "")
        lines = [
            f"{MACHINES} x {what}{others}, and a third to replace one of them.",
            f"All are released at the end, after {duration_text(rental.max_time)} at most.",
        ]
        if cloud.overrun:
            overrun = duration_text(cloud.overrun)
            lines.append(f"If this computer is off then, the cloud may take {overrun} more.")
        elif not rental.spot or rental.on_demand_fallback:
            lines.append(
                "If this computer is off then, on-demand machines only stop, and their disks "
                f"bill until: gpulaunch down {self.name}"
            )
        rise = " A rise in the spot price adds to that." if rental.spot else ""
        lines.append(f"At worst, compute costs {most}.{rise}")
        lines.append("Disks, public addresses and traffic are billed besides.")
        if self.store:
            lines.append(f"Under 1 MB is written to {self.store}/{self.name}/, and stays there.")
        return lines
