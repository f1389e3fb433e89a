"""From the ranks' logs and exits to the first real failure. Pure functions.

A failure that names a peer or a time-out is an effect, whenever it happened. Times only order the
failures that are left, and are all by the client's clock.
"""

import re
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from ..formatting import count_text, machines_text
from . import exceptions, signatures, stacks, xids
from .cause import COLLECTIVES_HINT, NETWORK_HINT, Cause, ranks_text
from .signatures import JOIN_TIMEOUT, PEER, TIMEOUT, LogEnd, hint_for
from .stacks import Stack

_CLOSE_SECONDS = 1.0  # Failures on two machines that lie this near cannot be put in order.
_GPU_TROUBLE = re.compile(r"CUDA|NCCL|cuDNN|CUBLAS|AcceleratorError", re.IGNORECASE)
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


@dataclass(frozen=True)
class RankEvidence:
    """How one rank ended, and the end of its log."""

    machine: int
    rank: int
    tail: bytes = b""
    code: int | None = None  # Negative for a signal; None if no end was seen.
    was_stopped: bool = False  # It had been told to end.
    time: float = 0.0
    out_of_memory: bool = False  # The kernel killed something for memory as it died.
    log: str | None = None

    @cached_property
    def end(self) -> LogEnd:
        return signatures.read(self.tail)

    @property
    def who(self) -> str:
        return f"rank {self.rank} on machine {self.machine}"

    @property
    def signal(self) -> int:
        """The signal that ended it, or 0. A shell in between reports it as 128 more."""
        code = self.code or 0
        if code < 0:
            return -code
        return code - 128 if code - 128 in (*_CRASHES, signal.SIGKILL) else 0

    @property
    def has_failed(self) -> bool:
        # It may be stopped between printing its error and exiting.
        has_spoken = self.end.has_raised or self.is_effect or self.signal in _CRASHES
        was_interrupted = self.end.error.startswith(("KeyboardInterrupt", "SystemExit"))
        return bool(self.code) and (not self.was_stopped or (has_spoken and not was_interrupted))

    @property
    def may_have_survived(self) -> bool:
        """An uncaught exception gives status 1, or an abort as CUDA or NCCL is torn down."""
        return self.end.goes_on and self.code != 1 and self.signal != signal.SIGABRT

    @property
    def is_effect(self) -> bool:
        return self.end.kind in (PEER, TIMEOUT, JOIN_TIMEOUT)


@dataclass(frozen=True)
class MachineEvidence:
    """What a machine showed in its post-mortem."""

    is_full: bool = False
    kernel: Sequence[str] = ()
    stacks: Sequence[Stack] = ()


def root_cause(
    ranks: Sequence[RankEvidence], machines: Mapping[int, MachineEvidence]
) -> Cause | None:
    """Return the first real failure, or None if no rank failed by itself."""
    failed = [rank for rank in ranks if rank.has_failed]
    # A rank that was told to end may fail in doing so, so those that were not come first.
    own = sorted((r for r in failed if not r.is_effect), key=lambda r: (r.was_stopped, r.time))
    if not failed:
        return _full_disk(ranks, machines)
    if broken := broken_gpu(ranks, own, machines):
        cause = broken
    elif own:
        cause = _own_failure(own, ranks, machines.get(own[0].machine, MachineEvidence()))
    else:
        cause = _full_disk(ranks, machines) or _from_effects(failed, ranks, machines)
    effects = [rank for rank in failed if rank.is_effect and rank.rank != cause.rank]
    if effects and cause.rank is not None:
        folded = f"{count_text(len(effects), 'other rank')} failed because of it."
        return replace(cause, notes=[*cause.notes, folded])
    return cause


def broken_gpu(
    ranks: Sequence[RankEvidence],
    own: Sequence[RankEvidence],
    machines: Mapping[int, MachineEvidence],
) -> Cause | None:
    """Return a GPU's fault, if any. It shows in many ways, so only a plain error outranks it."""
    if own and own[0].end.has_raised and not _GPU_TROUBLE.search(own[0].end.error):
        return None
    if own and own[0].end.kind == "cuda_out_of_memory":
        return None
    hint = hint_for("gpu_fault")
    for index, machine in sorted(machines.items()):
        there = [rank for rank in own if rank.machine == index]
        if xid := xids.of_hardware(machine.kernel):
            hit = there or [r for r in ranks if r.machine == index and not r.has_failed]
            rank = hit[0] if there or len(hit) == 1 else None
            return Cause(
                "gpu_fault",
                f"{rank.who if rank else f'machine {index}'} has a faulty GPU: {xid[0]}",
                hint,
                index,
                rank.rank if rank else None,
                [xid[1], *(rank.end.lines[-8:] if rank else [])],
                log=rank.log if rank else None,
            )
    first = next((rank for rank in own if rank.end.kind == "gpu_fault"), None)
    return _about(first, "gpu_fault", f"{first.who} has a faulty GPU", hint) if first else None


def _own_failure(
    own: Sequence[RankEvidence], ranks: Sequence[RankEvidence], machine: MachineEvidence
) -> Cause:
    first = own[0]
    cause = _classify(first, machine)
    alike = [rank for rank in own[1:] if _gist(rank) == _gist(first)]
    unlike = [rank for rank in own[1:] if _gist(rank) != _gist(first)]
    notes = list(cause.notes)
    if first.may_have_survived and first.signal != signal.SIGKILL and not cause.is_lasting:
        cause = replace(cause, certain=False)
        notes.append("The evidence is thin: it printed more, so it may have caught that error.")
    if alike:
        count, which = count_text(len(alike), "other rank"), ranks_text(r.rank for r in alike)
        notes.append(f"{count} failed in the same way: {which}.")
    if unlike:
        other = unlike[0]
        is_close = other.machine != first.machine and other.time - first.time < _CLOSE_SECONDS
        if is_close and not other.was_stopped:
            cause = replace(cause, certain=False)
            notes.append("The evidence is thin: another failure came too close to tell the order.")
        what = other.end.error[:100] or _how(other)
        notes.append(
            f"{count_text(len(unlike), 'other rank')} failed otherwise; {other.who}: {what}"
        )
    hit = {rank.machine for rank in (first, *alike)}
    # Only a rank that failed for want of its peer is known to have got past its imports.
    if cause.kind == "import_error" and (spared := {r.machine for r in ranks} - hit):
        notes.append(f"It was seen only on {machines_text(hit)}, not on {machines_text(spared)}.")
    return replace(cause, notes=notes)


def _classify(rank: RankEvidence, machine: MachineEvidence) -> Cause:
    end, message = rank.end, f"{rank.who} {_how(rank)}"
    kills = [line for line in machine.kernel if "ut of memory: Kill" in line]
    is_killed = rank.signal == signal.SIGKILL
    lost_loader = bool(re.search("DataLoader worker.*(Killed|unexpectedly)", end.error))
    if (is_killed and rank.out_of_memory) or (kills and (is_killed or lost_loader)):
        hint = hint_for("out_of_memory")
        cause = _about(rank, "out_of_memory", f"{message}: the machine ran out of memory", hint)
        return replace(cause, evidence=[*cause.evidence, *kills[-1:]])
    if is_killed:
        hint = "Look for a person, a scheduler or a watchdog that kills processes there."
        cause = _about(rank, "killed", message, hint)
        return replace(cause, notes=["Nothing shows who sent it, or that memory was short."])
    if machine.is_full and end.kind in ("", "disk_full"):
        message += ": something has filled the machine's disk"
        cause = _about(rank, "disk_full", message, hint_for("disk_full"))
        return replace(cause, is_lasting=True)
    if end.signature:
        return _about(rank, end.kind, message, end.signature.hint)
    if rank.signal in _CRASHES and not end.has_raised:
        hint = "Native code crashed. Suspect an extension, or libraries built for other versions."
        return _about(rank, "crash", message, hint)
    if end.has_raised:
        cause = _about(rank, "exception", message, exceptions.hint(end))
        xid = [line for line in machine.kernel[-1:] if "NVRM: Xid" in line]
        return replace(cause, evidence=[*cause.evidence, *xid])
    if rank.signal:
        return _about(rank, "killed", message, "gpulaunch did not send it. Look for what did.")
    cause = _about(rank, "exit", message, "Look in the script for where it exits with that status.")
    doubt = "It left no traceback." if end.lines else "It printed nothing."
    return replace(cause, notes=[f"The evidence is thin. {doubt}"], certain=False)


def _full_disk(
    ranks: Sequence[RankEvidence], machines: Mapping[int, MachineEvidence]
) -> Cause | None:
    """There may have been no room to say so, or even to note the exit."""
    for index, machine in sorted(machines.items()):
        if machine.is_full:
            there = [rank.rank for rank in ranks if rank.machine == index]
            message = f"machine {index}: something has filled the machine's disk"
            rank = there[0] if len(there) == 1 else None
            return Cause("disk_full", message, hint_for("disk_full"), index, rank, is_lasting=True)
    return None


def _from_effects(
    failed: Sequence[RankEvidence],
    ranks: Sequence[RankEvidence],
    machines: Mapping[int, MachineEvidence],
) -> Cause:
    """Every failure points at another rank. Suspect those that did not complain."""
    waited = [rank for rank in failed if rank.end.kind != PEER]
    reporter = min(waited or failed, key=lambda rank: rank.time)
    is_joining = reporter.end.kind == JOIN_TIMEOUT
    last = {stack.rank: stack for machine in machines.values() for stack in machine.stacks}
    quiet = [rank for rank in ranks if not rank.has_failed]
    left = [rank for rank in quiet if rank.code == 0 and not rank.was_stopped]
    busy = [rank for rank in quiet if rank.rank in last and not last[rank.rank].may_be_waiting]
    suspects = left or busy or quiet
    said = [f"rank {reporter.rank}: {reporter.end.error}"]
    kind = "never_joined" if is_joining else "collective_timeout" if waited else "network"
    if not (left or busy) and len({rank.machine for rank in quiet}) != 1:
        what = "timed out waiting for each other" if waited else "lost their connections"
        hint = f"{NETWORK_HINT} "
        hint += "A --hang-timeout below the collectives' own takes every rank's stack in time."
        note = f"The evidence is thin: no rank stands out. The first to say so was {reporter.who}."
        cause = Cause(kind, f"the ranks {what}", hint, evidence=said, log=reporter.log)
        return replace(cause, notes=[note], certain=False)
    first = suspects[0]
    hint = COLLECTIVES_HINT
    if left:
        kind = "never_joined" if is_joining else "early_exit"
        what = "exited with status 0 while the others still needed it"
    elif is_joining:
        what, hint = "never joined the others", "Look at what it does before init_process_group."
    else:
        what = f"did not take part in a collective, which {'timed out' if waited else 'broke'}"
    shown = stacks.lines([last[first.rank]], most_frames=5) if first.rank in last else []
    certain = bool(left or busy) or (len(suspects) == 1 and bool(waited))
    notes = []
    if len(suspects) > 1:
        notes.append(f"The same goes for {ranks_text(r.rank for r in suspects[1:])}.")
    if not certain:
        notes.append("The evidence is thin: it is named because it reported no error.")
    cause = _about(first, kind, f"{first.who} {what}", hint)
    evidence = [*(shown or first.end.lines[-4:]), *said]
    return replace(cause, evidence=evidence, notes=notes, certain=certain)


def _about(rank: RankEvidence, kind: str, message: str, hint: str) -> Cause:
    lines, said = rank.end.lines, rank.end.error
    log = rank.log if rank.tail else None
    return Cause(kind, message, hint, rank.machine, rank.rank, lines, log=log, said=said)


def _gist(rank: RankEvidence) -> str:
    """Return a text that is the same for ranks whose errors differ only in numbers."""
    return re.sub(r"0x[0-9a-f]+|[\d.]+", "", rank.end.error) or str(rank.code)


def _how(rank: RankEvidence) -> str:
    code = rank.code or 0
    if rank.was_stopped and rank.end.has_raised:
        return "raised an exception"
    if code > 0:
        return f"failed with status {code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
