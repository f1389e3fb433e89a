"""`logs --tail`, `status` and `attach` after a million journal entries, and after a thousand."""

import json
import sys
from contextlib import ExitStack
from functools import partial

from measuring import compare, medians, missed, scratch, together

from gpulaunch.runs.journal import WORKER, Source
from gpulaunch.runs.record import RunFiles

RANKS = 8
# What is written at each step, and by how many ranks in turn. The others said one line long ago.
SHAPES = {
    "bar": ("\r 42%|########            | {}/1000000 [10:00<14:00, 10.00it/s, loss=2.345]", 1),
    "lines": ("step {} loss 2.345\n", RANKS),
}


def make_run(name: str, entries: int, text: str, writers: int) -> None:
    """Make a run that has ended, so that `attach` exits after its first screen."""
    together(["gpulaunch", "run", "--name", name, "--launcher", "none", "--", "true"])
    record = RunFiles(name, 1).load()
    paths = [Source(WORKER, 0, rank).path(record.outputs.logs) for rank in range(RANKS)]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        journal = stack.enter_context(record.files.journal.open("a"))
        logs = [stack.enter_context(path.open("ab")) for path in paths]
        for step in range(entries):
            rank = step if step < RANKS else step % writers
            logs[rank].write(b"started\n" if step < RANKS else text.format(step).encode())
            print(json.dumps({"log": [WORKER, 0, rank, 0], "end": logs[rank].tell()}), file=journal)


if __name__ == "__main__":
    with scratch():
        for shape, (text, writers) in SHAPES.items():
            sizes = {f"{shape}-long": 1_000_000, f"{shape}-short": 1000}
            for name, entries in sizes.items():
                make_run(name, entries, text, writers)
            for command in (["logs", "--tail", "10"], ["status"], ["attach"]):
                actions = [partial(together, ["gpulaunch", *command, name]) for name in sizes]
                long, short = medians(5, *actions)
                compare(f"{' '.join(command)}, 1M entries, {shape}", long, "1,000", short, 2)
    sys.exit(bool(missed))
