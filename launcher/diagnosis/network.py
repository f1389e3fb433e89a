"""All-reduces between pairs of machines, to find the one with the slow link."""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence

from .. import kept_code
from ..cluster.connection import Connection
from ..parallel import on_all
from ..plan import nccl, python, shell
from .checks import FAILED, OK, Finding
from .health_check import Enter, run_bounded

_SUBJECT = "all-reduce"
_PAIR_SECONDS = 180
_SLOW = 0.4  # Of the usual speed.

Speeds = Mapping[tuple[int, int], float]  # Bits a second. Zero where the pair failed.


def measure(conns: Sequence[Connection], enter: Enter, say: Callable[[str], None]) -> list[Finding]:
    """Time each machine with two others, and one that seems slow with the fastest as well."""
    by_index = {conn.index: conn for conn in conns}
    speeds: dict[tuple[int, int], float] = {}
    backends: set[str] = set()
    errors: dict[int, str] = {}

    def time_pairs(pairs: Sequence[tuple[int, int]]) -> None:
        scripts: dict[int, str] = {}
        for a, b in pairs:
            scripts[a], scripts[b] = _scripts(by_index[a], by_index[b], enter)
        busy = [by_index[index] for index in scripts]
        said = on_all(busy, lambda conn: run_bounded(conn, scripts[conn.index], _PAIR_SECONDS))
        for (a, b), first, second in zip(pairs, said[::2], said[1::2], strict=True):
            found = re.search(r"^gpulaunch speed (\w+) (\S+)$", first, re.MULTILINE)
            speeds[a, b] = float(found[2]) if found else 0
            if found:
                backends.add(found[1])
            else:
                errors.update({a: _last_line(first), b: _last_line(second)})
            say(f"machines {a} and {b}: {_text(speeds[a, b]) if found else 'failed'}")

    for pairs in rounds(list(by_index)):
        time_pairs(pairs)
    best = _best(speeds)
    fastest = max(best, key=lambda index: best[index])
    if len(conns) > 3 and best[fastest]:
        for suspect in slow_ones(speeds):
            if (suspect, fastest) not in speeds and (fastest, suspect) not in speeds:
                time_pairs([(fastest, suspect)])
    return _findings(speeds, " and ".join(sorted(backends)), errors)


def rounds(machines: Sequence[int]) -> list[list[tuple[int, int]]]:
    """Return the pairs of a ring, in rounds in which no machine is in two."""
    ring = list(zip(machines, [*machines[1:], machines[0]], strict=True))
    if len(machines) == 2:
        return [ring[:1]]
    return [ring[:-1:2], ring[1::2], ring[-1:]] if len(ring) % 2 else [ring[::2], ring[1::2]]


def slow_ones(speeds: Speeds) -> list[int]:
    """Return the slow machines. A pair goes at its slower one's speed, so the best pair counts."""
    best = _best(speeds)
    usual = statistics.median_high(best.values())
    return sorted(index for index, speed in best.items() if not speed or speed < _SLOW * usual)


def _findings(speeds: Speeds, backends: str, errors: Mapping[int, str]) -> list[Finding]:
    best, slow = _best(speeds), slow_ones(speeds)
    usual = _text(statistics.median_high(best.values()))
    found = []
    for index in slow:
        text = f"slow, at best {_text(best[index])} against the usual {usual}, with {backends}"
        text = text if best[index] else f"every all-reduce failed: {errors[index]}"
        found.append(Finding(_SUBJECT, FAILED, text, (index,)))
    for pair, speed in speeds.items():
        if speed < _SLOW * min(best[index] for index in pair) and not {*pair} & {*slow}:
            text = f"{_text(speed)} between them, though each is faster with others"
            found.append(Finding(_SUBJECT, FAILED, text if speed else errors[pair[0]], pair))
    alone = "; with two machines there is nothing to compare it with" if len(best) == 2 else ""
    return found or [Finding(_SUBJECT, OK, f"{usual} with {backends}{alone}")]


def _best(speeds: Speeds) -> dict[int, float]:
    machines = {index for pair in speeds for index in pair}
    return {i: max(speed for pair, speed in speeds.items() if i in pair) for i in sorted(machines)}


def _scripts(first: Connection, second: Connection, enter: Enter) -> list[str]:
    gpus = min(first.facts.gpus, second.facts.gpus)
    each = max(1, gpus)
    port = str(first.agent.free_port())
    program = kept_code.read("_pair.py", kept_code.TRAINING)
    scripts = []
    for side, conn in enumerate((first, second)):
        words = [first.facts.address, port, str(side), str(gpus)]
        lines = [
            *shell.exports(nccl.environment(conn.facts, [each, each], "default")),
            f"for ((worker = 0; worker < {each}; worker++)); do",
            f'  {shell.join([*python.code(program), *words])} "$worker" &',
            "done; wait",
        ]
        scripts.append(enter(conn.facts, "\n".join(lines)))
    return scripts


def _text(bits: float) -> str:
    return f"{bits / 1e9:.3g} Gbit/s" if bits >= 999.5e6 else f"{bits / 1e6:.3g} Mbit/s"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]
