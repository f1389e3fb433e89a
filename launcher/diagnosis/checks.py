"""Whether machines are fit to train, from what they report. Pure functions."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..common.protocol.host import Health
from ..formatting import count_text, machines_text, size_text
from ..plan.facts import Facts
from . import xids

OK, WARNING, FAILED = "ok", "warning", "failed"
GPU_HEALTH, GPU_COUNT, GPU_USERS = "GPU health", "GPU count", "GPU processes"
LOCKED = "locked memory"

NO_DISK, _LOW_DISK = 10**6, 2 * 10**9
_LOW_SHM = 512 * 10**6
_ENOUGH_LOCKED_KB = 1 << 20


@dataclass(frozen=True)
class Finding:
    """The result of one check, and the machines that it is about."""

    subject: str
    level: str
    text: str
    machines: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{machines_text(self.machines)}: {self.text}" if self.machines else self.text


@dataclass(frozen=True)
class HealthReport:
    """All that a health check learned about one machine."""

    facts: Facts
    health: Health
    expected_gpus: int = 0
    software: Mapping[str, str] = field(default_factory=dict)
    unreached: Mapping[int, str] = field(default_factory=dict)  # Other machines, and why.

    @property
    def gpus(self) -> list[list[str]]:
        """Index, UUID, name, driver and uncorrected errors of each that the job may use."""
        return own_gpus(self.facts, self.health["gpus"]["text"]) if "gpus" in self.health else []


def own_gpus(facts: Facts, text: str) -> list[list[str]]:
    """Return nvidia-smi's rows, which start with index and UUID, less other people's GPUs."""
    rows = [row for row in _rows(text) if len(row) == 5 and row[0].isdigit()]
    chosen = facts.identity.get("CUDA_VISIBLE_DEVICES")
    return [row for row in rows if chosen is None or {*row[:2]} & {*chosen.split(",")}]


def findings(reports: Sequence[HealthReport]) -> list[Finding]:
    """Judge the reports. Machines share a finding, and a subject with no fault gets an OK."""
    found: list[Finding] = []
    for subject, check in _OF_EACH.items():
        groups: dict[tuple[str, str], list[int]] = {}
        for report in reports:
            for result in check(report):
                groups.setdefault(result, []).append(report.facts.index)
        faults = [Finding(subject, *key, tuple(who)) for key, who in groups.items() if key[0] != OK]
        found += faults or [Finding(subject, OK, text) for _, text in list(groups)[:1]]
    for subject, value in _ALIKE.items():
        found += _compare(subject, {report.facts.index: value(report) for report in reports})
    return found + _reachability(reports)


_Results = Iterator[tuple[str, str]]


def _gpu_count(report: HealthReport) -> _Results:
    count, expected = len(report.gpus), report.expected_gpus
    if not (answer := report.health.get("gpus")):
        yield OK, "there are no GPUs"
    elif answer["code"] == 0 and 0 < count < expected:
        yield FAILED, f"only {count} of its {expected} GPUs are there. Reboot or replace it."
    elif count:
        yield OK, f"{count} x {report.gpus[0][2]}"


def _gpu_health(report: HealthReport) -> _Results:
    if not (answer := report.health.get("gpus")):
        return
    if answer["code"] is None:
        yield FAILED, "nvidia-smi does not answer, so a GPU or its driver is stuck. Reboot it."
    elif answer["code"]:
        said = answer["text"].strip().split("\n")[0][:200]
        # The GPU that it complains of may be another user's.
        is_ours = len(report.gpus) < report.expected_gpus
        yield FAILED if is_ours else WARNING, f"nvidia-smi fails: {said}"
    for index, *_, errors in report.gpus:
        if re.search("requires reset|is lost|Unknown Error", errors):
            yield FAILED, f"GPU {index} is out of order: {errors}. Reboot or replace the machine."
        elif errors.isdigit() and int(errors):
            yield WARNING, f"GPU {index} has had {count_text(int(errors), 'uncorrected ECC error')}"
    chosen = report.facts.identity.get("CUDA_VISIBLE_DEVICES")
    kernel = xids.of_own_gpus(report.health["kernel"], report.health.get("buses", ""), chosen)
    if xid := xids.of_hardware(kernel[::-1]):
        yield WARNING, f"since the machine started, {xid[0]}"
    yield OK, "no errors"


def _gpu_users(report: HealthReport) -> _Results:
    if report.gpus:
        indexes = {row[1]: row[0] for row in report.gpus}
        rows = [r for r in _rows(report.health["users"]["text"]) if len(r) > 3 and r[0] in indexes]
        each = [f"{r[3]} (pid {r[1]}, {r[2]} MiB on GPU {indexes[r[0]]})" for r in rows]
        more = f" and {len(each) - 3} more" if len(each) > 3 else ""
        yield (WARNING, f"GPUs are in use by {', '.join(each[:3])}{more}") if each else (OK, "none")


def _disk(report: HealthReport) -> _Results:
    free = report.health["disk"][0]
    if free < _LOW_DISK:
        yield FAILED if free < NO_DISK else WARNING, f"its disk has only {size_text(free)} free"
    yield OK, f"at least {size_text(_LOW_DISK)} free"


def _shared_memory(report: HealthReport) -> _Results:
    if room := report.health["shm"]:
        if room[0] < _LOW_SHM:
            need = "data loaders and NCCL need more"
            yield WARNING, f"/dev/shm has only {size_text(room[0])} free; {need}"
        yield OK, f"at least {size_text(_LOW_SHM)} free"


def _locked_memory(report: HealthReport) -> _Results:
    limit = report.software.get("locked", "")
    if not report.health["rdma"]:
        yield OK, "not needed without EFA or InfiniBand"
    elif limit.isdigit() and int(limit) < _ENOUGH_LOCKED_KB:
        advice = "Set memlock to unlimited in /etc/security/limits.conf there."
        yield WARNING, f"`ulimit -l` is only {limit} kB, so NCCL may fail. {advice}"
    elif limit:
        yield OK, f"`ulimit -l` is {limit}"


def _efa(report: HealthReport) -> _Results:
    if report.facts.efa and not report.health["efa"]:
        yield WARNING, "it should have EFA but shows no such device, so NCCL will use TCP"
    elif down := report.health["efa_down"]:
        yield WARNING, f"EFA is down on {', '.join(down)}"
    elif report.health["efa"]:
        yield OK, "all devices are active"


_OF_EACH: dict[str, Callable[[HealthReport], _Results]] = {
    GPU_COUNT: _gpu_count,
    GPU_HEALTH: _gpu_health,
    GPU_USERS: _gpu_users,
    "disk": _disk,
    "/dev/shm": _shared_memory,
    LOCKED: _locked_memory,
    "EFA": _efa,
}
# None where a machine is not to be compared.
_ALIKE: dict[str, Callable[[HealthReport], str | None]] = {
    "torch": lambda report: report.software.get("torch"),
    "CUDA": lambda report: report.software.get("cuda"),
    "driver": lambda report: report.gpus[0][3] if report.gpus else None,
    "GPUs": lambda report: (
        None if "CUDA_VISIBLE_DEVICES" in report.facts.identity else str(len(report.gpus) or "")
    ),
    "EFA devices": lambda report: str(report.health["efa"] or ""),
}


def _compare(subject: str, values: Mapping[int, str | None]) -> list[Finding]:
    known = {index: value or "none" for index, value in values.items() if value is not None}
    if set(known.values()) <= {"none"}:
        return []
    counts = Counter(known.values())
    # In a tie the larger is taken as right: a machine loses a GPU, and does not gain one.
    usual = max(counts, key=lambda value: (counts[value], value != "none", value))
    holders = {value: tuple(i for i in known if known[i] == value) for value in counts}
    against = f"against {usual} on {machines_text(holders[usual])}"
    odd = [
        Finding(subject, WARNING, f"it has {_named(subject, value)}, {against}", who)
        for value, who in holders.items()
        if value != usual
    ]
    return odd or [Finding(subject, OK, f"{usual} on every machine")]


def _named(subject: str, value: str) -> str:
    if value == "none":
        return f"no {subject}"
    return f"{value} {subject}" if subject.endswith("s") else f"{subject} {value}"


def _reachability(reports: Sequence[HealthReport]) -> list[Finding]:
    """Blame the machine that is in the most broken pairs, set those aside, and repeat."""
    broken = {(r.facts.index, other): why for r in reports for other, why in r.unreached.items()}
    found = []
    while broken:
        counts = Counter(index for pair in broken for index in pair)
        worst = max(counts, key=lambda index: (counts[index], index))
        pairs = {pair: why for pair, why in broken.items() if worst in pair}
        others = machines_text({index for pair in pairs for index in pair} - {worst})
        advice = "The machines must reach each other on all TCP ports; check the firewall."
        text = f"no connection with {others} ({next(iter(pairs.values()))}). {advice}"
        found.append(Finding("network", FAILED, text, (worst,)))
        broken = {pair: why for pair, why in broken.items() if pair not in pairs}
    if found or len(reports) < 2:
        return found
    return [Finding("network", OK, "the machines reach each other")]


def _rows(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]
