"""Taking every rank's stack, grouping them, and finding the odd one out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..cluster.connection import Connection
from ..common.protocol.host import RankStack
from ..errors import GpulaunchError
from ..formatting import machines_text
from ..parallel import on_all
from ..plan.facts import RunPaths
from ..runs.record import RunRecord
from .cause import COLLECTIVES_HINT, NETWORK_HINT, Cause, ranks_text

UNREACHABLE = "is on a machine that does not answer"
NOT_STARTED = "has not been started"

_TIMEOUT_HINT = "If that is meant to take so long, give a longer --hang-timeout."
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[\d.]*/|/gpulaunch_training/|^<frozen")
_ROOT = re.compile(r".*/(workdir|(site|dist)-packages|lib/python3[\d.]*|library)/")
_JOINING = re.compile(r"init_process_group|_rendezvous_handler|_create_c10d_store")
_COLLECTIVE = re.compile(r"torch/distributed/|torch/nn/parallel/|horovod/")
# A rank also waits here for a collective that was only queued, as NCCL's are.
_SYNCING = re.compile(r"\.(backward|synchronize|item|cpu|tolist|wait)\(")


class Frame(NamedTuple):
    """One call in a stack."""

    file: str
    line: int
    function: str
    source: str = ""

    @property
    def path(self) -> str:
        """The file's path, without what differs from machine to machine."""
        return _ROOT.sub("", self.file)

    def __str__(self) -> str:
        call = f"{self.path}:{self.line} in {self.function}"
        return f"{call}: {self.source}" if self.source else call


@dataclass(frozen=True)
class Stack:
    """Where one rank's Python is."""

    machine: int
    rank: int
    frames: tuple[Frame, ...] = ()  # The outermost first.
    state: str = ""  # Why there are none.
    collectives: int | None = None  # How many it has begun.

    @classmethod
    def of(cls, machine: int, fields: RankStack) -> "Stack":
        frames = tuple(Frame(*frame) for frame in fields.get("frames", ()))
        return cls(
            machine, fields["rank"], frames, fields.get("state", ""), fields.get("collectives")
        )

    @property
    def key(self) -> object:
        return self.state, [(frame.path, frame.line) for frame in self.frames]

    @property
    def is_importing(self) -> bool:
        return any(frame.file.startswith("<frozen importlib") for frame in self.frames)

    @property
    def is_joining(self) -> bool:
        return any(_JOINING.search(frame.function) for frame in self.frames)

    @property
    def is_in_collective(self) -> bool:
        return self.is_joining or any(_COLLECTIVE.search(f.file) for f in self.frames[-1:])

    @property
    def may_be_waiting(self) -> bool:
        return self.is_in_collective or any(_SYNCING.search(f.source) for f in self.frames[-3:])

    @property
    def where(self) -> str:
        """The innermost frame of the user's own code."""
        own = [frame for frame in self.frames if not _LIBRARY.search(frame.file)] or self.frames
        return f"is at {own[-1].path}:{own[-1].line}" if own else self.state


def take(record: RunRecord, conns: Sequence[Connection]) -> list[Stack]:
    """Return a stack for each rank that the last attempt has on these machines."""
    ranks = record.ranks()

    def ask(conn: Connection) -> list[Stack]:
        paths = RunPaths(conn.facts, record.number, record.attempts - 1)
        try:
            # Not `conn.agent`, which would wait for a lost machine to come back.
            found = conn.channel.agent.stacks(paths.attempt_logs, paths.secrets)
            state = NOT_STARTED
        except (GpulaunchError, OSError):
            found, state = [], UNREACHABLE
        known = {fields["rank"]: Stack.of(conn.index, fields) for fields in found}
        return [known.get(r, Stack(conn.index, r, state=state)) for r in ranks.get(conn.index, ())]

    return [stack for stacks in on_all(conns, ask) for stack in stacks]


def have_moved(before: Sequence[Stack], after: Sequence[Stack]) -> bool:
    """Return whether there is progress. One rank that spins alone is none, unless it starts up."""
    pairs = list(zip(before, after, strict=True))
    moved = [(a, b) for a, b in pairs if a.key != b.key]
    has_met = any(a.collectives != b.collectives for a, b in pairs)
    is_starting = any(a.state or b.state or a.is_importing for a, b in moved)
    return has_met or is_starting or len(moved) == len(pairs)


def groups(stacks: Sequence[Stack]) -> list[list[Stack]]:
    """Group the ranks that are in the same place. The likeliest culprits come first."""
    found: dict[str, list[Stack]] = {}
    for stack in stacks:
        found.setdefault(repr(stack.key), []).append(stack)
    return sorted(found.values(), key=lambda group: (*_innocence(group), group[0].rank))


def odd_ones(stacks: Sequence[Stack]) -> tuple[list[Stack], bool]:
    """Return the ranks that the others seem to wait for, and whether that is plain."""
    first, *others = groups(stacks)
    counts = {stack.collectives for stack in stacks if stack.collectives is not None}
    if not others:
        behind = [stack for stack in first if len(counts) > 1 and stack.collectives == min(counts)]
        return (behind, False) if 0 < 2 * len(behind) <= len(first) else ([], False)
    if _innocence(first) == _innocence(others[0]) and first[0].may_be_waiting:
        return [], False
    rest_wait = all(group[0].may_be_waiting for group in others)
    return first, rest_wait and not first[0].may_be_waiting


def hang(stacks: Sequence[Stack], opening: str) -> Cause:
    """Return the cause of a hang. `opening` says how long nothing has happened."""
    odd, certain = odd_ones(stacks)
    evidence = lines(stacks, most_groups=3, most_frames=4)
    if not odd:
        return _without_culprit(stacks, opening, evidence)
    first, rest = odd[0], [stack for stack in stacks if stack not in odd]
    who = f"rank {first.rank} on machine {first.machine}"
    like = [f"The same goes for {ranks_text(s.rank for s in odd[1:])}."] if odd[1:] else []
    waiting = ranks_text(stack.rank for stack in rest)
    if any(s.is_joining for s in rest) and not first.is_joining and first.collectives is None:
        kind, what = "never_joined", f"{who} has not joined the others: it {first.where}"
        hint = "Every rank must reach init_process_group. Look at what this one does before it."
    else:
        kind, what = "hang", f"{who} holds up the others: it {first.where}"
        hint = COLLECTIVES_HINT
    doubt = f"The evidence is thin: it differs from {waiting}, but may not be what they wait for."
    notes = [*like, f"Waiting for it: {waiting}." if certain else doubt]
    return Cause(
        kind, f"{opening}; {what}", hint, first.machine, first.rank, evidence, notes, certain
    )


def lines(stacks: Sequence[Stack], most_groups: int = 1 << 20, most_frames: int = 99) -> list[str]:
    """Return the grouped stacks as lines of text."""
    found = groups(stacks)
    text = []
    for group in found[:most_groups]:
        first = group[0]
        who = f"{ranks_text(s.rank for s in group)} on {machines_text({s.machine for s in group})}"
        text.append(f"{who}: {first.state}" if first.state else f"{who}:")
        text += [f"  {frame}" for frame in _telling(first.frames, most_frames)]
    if more := found[most_groups:]:
        text.append(f"... and {sum(map(len, more))} more ranks, in {len(more)} other places")
    return text


def _telling(frames: Sequence[Frame], most: int) -> Sequence[Frame]:
    """Return the innermost frames, among them always the last of the user's own."""
    own = [frame for frame in frames if not _LIBRARY.search(frame.file)][-1:]
    last = list(frames[-most:])
    return last if not own or own[0] in last else [*own, *last[1:]]


def _innocence(group: Sequence[Stack]) -> tuple[bool, bool, int]:
    return group[0].is_in_collective, group[0].may_be_waiting, len(group)


def _without_culprit(stacks: Sequence[Stack], opening: str, evidence: list[str]) -> Cause:
    first = stacks[0]
    places = len(groups(stacks))
    if len(stacks) == 1:
        message = f"{opening}; rank 0 {first.where}"
        return Cause("hang", message, _TIMEOUT_HINT, first.machine, 0, evidence)
    kind = "never_joined" if first.is_joining or first.state == NOT_STARTED else "hang"
    what = f"every rank {first.where}" if places == 1 else f"the ranks wait in {places} places"
    hint = NETWORK_HINT
    if places > 1:
        hint = COLLECTIVES_HINT
    elif first.is_joining:
        hint = f"If the script sets its own world size or ranks, take that out. {NETWORK_HINT}"
    elif not first.may_be_waiting and first.state != NOT_STARTED:
        hint = _TIMEOUT_HINT
    notes = ["The evidence is thin: no rank stands out."]
    return Cause(kind, f"{opening}; {what}", hint, None, None, evidence, notes, certain=False)
