"""A command that starts with horovodrun. It stands for --horovod, and `-np` for the workers."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..errors import UsageError
from ..formatting import count_text
from . import command_options as options
from .command import Command
from .run import RunSpec

_LONG_NAMES = {
    "-np": "--num-proc",
    "-H": "--hosts",
    "-hostfile": "--hostfile",
    "-prefix-timestamp": "--prefix-output-with-timestamp",
}
_SWITCHES = (
    *("--gloo", "--mpi", "--jsrun", "--tcp", "--verbose", "--disable-cache", "--autotune"),
    *("--hierarchical-allreduce", "--hierarchical-allgather", "--torus-allreduce"),
    *("--timeline-mark-cycles", "--stall-check", "--mpi-threads-disable", "--log-hide-timestamp"),
    *("--log-with-timestamp", "--log-without-timestamp", "--prefix-output-with-timestamp"),
)
_RANGE = "--blacklist-cooldown-range"  # It has two values.
_ELASTIC = ("--min-np", "--min-num-proc", "--max-np", "--max-num-proc", "--host-discovery-script")


def starts(words: Sequence[str]) -> bool:
    return bool(words) and os.path.basename(words[0]) == "horovodrun"


def split(command: Command) -> Command:
    """Return the command with horovodrun and its options split off."""
    found, words = options.split("horovodrun", _regular(command.arguments), _takes_value)
    script = Command.parse(words)
    return replace(
        command,
        program=script.program,
        arguments=script.arguments,
        launcher=command.program,
        launcher_options=tuple(found),
    )


def fitted(spec: RunSpec, machines: int) -> RunSpec:
    """Return the spec with horovodrun's options taken over. Raises UsageError for a misfit."""
    found = spec.command.launcher_options
    workers = _workers(spec, machines)
    _check_hosts(found, machines, workers)
    return replace(
        spec,
        horovod=True,
        nproc_per_node=workers,
        command=replace(spec.command, launcher=("torchrun",), launcher_options=()),
        notes=(*spec.notes, *_notes(spec)),
    )


def _regular(words: Sequence[str]) -> list[str]:
    """Return the words with each leading option as one word, under its long name."""
    done, rest = [], list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        name, equals, value = rest.pop(0).partition("=")
        name = _LONG_NAMES.get(name, name)
        if not equals and _takes_value(name):
            count = 2 if name == _RANGE else 1
            equals, value, rest = "=", " ".join(rest[:count]), rest[count:]
        done.append(name + equals + value)
    return done + rest


def _takes_value(name: str) -> bool:
    return name not in _SWITCHES and not name.startswith("--no-")


def _workers(spec: RunSpec, machines: int) -> int | None:
    """Return the workers on each machine."""
    text = options.value(spec.command.launcher_options, "--num-proc")
    if text is None:
        return spec.nproc_per_node
    if not (text.isascii() and text.isdigit() and len(text) < 7 and int(text)):
        raise UsageError(f"horovodrun's -np must be a whole number from 1, not {text!r}")
    workers, rest = divmod(int(text), machines)
    if rest:
        raise UsageError(
            f"horovodrun's -np {text} cannot be divided evenly among {machines} machines",
            "Leave -np out to get one worker for each GPU, or for each of a host's slots=N.",
        )
    if spec.nproc_per_node not in (None, workers):
        raise UsageError(
            f"horovodrun's -np {text} means {count_text(workers, 'worker')} a machine, "
            f"but --nproc-per-node is {spec.nproc_per_node}",
            "Leave one of them out.",
        )
    return workers


def _check_hosts(found: Sequence[str], machines: int, workers: int | None) -> None:
    """The run's machines stand for horovodrun's hosts, so they must be of the same shape."""
    remedy = "Leave it out, and choose the machines with gpulaunch's --hosts FILE or --machines N."
    if machines == 1 and options.value(found, "--hostfile"):
        raise UsageError("horovodrun's --hostfile is not read, and the run has 1 machine", remedy)
    text = options.value(found, "--hosts")
    if not text:
        return
    hosts = [host.partition(":") for host in text.split(",")]
    has_room = all(not slots.isdecimal() or int(slots) >= (workers or 1) for *_, slots in hosts)
    if len(hosts) != machines or not has_room:
        each = f" with {count_text(workers, 'worker')} on each" if workers else ""
        has = count_text(machines, "machine") + each
        raise UsageError(f"horovodrun's hosts are {text}, but the run has {has}", remedy)


def _notes(spec: RunSpec) -> Iterator[str]:
    names = [options.name(o) for o in options.without(spec.command.launcher_options, "--num-proc")]
    if names:
        yield f"gpulaunch starts the workers itself, so it leaves out {', '.join(names)}."
    if set(names) & set(_ELASTIC) and not spec.min_machines:
        yield "warning: the number of workers is fixed. To let it change, pass --machines MIN:MAX."
    if "--timeline-filename" in names:
        yield "warning: gpulaunch does not provide Horovod's timeline; use torch.profiler."
