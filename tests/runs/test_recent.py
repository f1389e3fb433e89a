"""Reading a long run from its end: `logs --tail` and `attach`."""

import random
import re

import pytest

from gpulaunch.runs import recent
from gpulaunch.runs.journal import LAUNCHER, SETUP, WORKER, Journal, Source
from gpulaunch.runs.record import RunFiles

FIRST, SECOND = Source(WORKER, 0, 0), Source(WORKER, 1, 1)


@pytest.fixture
def record(cli):
    cli("run", "--name", "job", "--launcher", "none", "--", "true")
    return RunFiles("job", 1).load()


def shown(record, wanted=lambda source: True, is_live=None, pattern=None, tail=None):
    outputs = recent.log_lines(record, wanted, is_live, pattern, tail)
    return [(output.source, line) for output in outputs for line in output.lines]


def test_attach_to_a_long_run_shows_its_warnings_and_its_end(cli, record):
    journal = Journal(record)
    journal.store(FIRST, b"the first line\n")
    assert "the first line" in cli("attach", "job").stdout
    for _ in range(2):
        journal.warn("the disk is nearly full")
    for start in range(0, 7000, 70):
        journal.store(FIRST, "".join(f"step {start + n}\n" for n in range(70)).encode())
    with record.files.journal.open("a") as file:
        file.write('{"progress": ""}\n' * 20_000)
    journal.say("Something recent.")
    journal.store(SECOND, b"\r10%\r20%")
    done = cli("attach", "job")
    assert "Earlier output is left out" in done.stderr
    assert done.stderr.count("warning: the disk is nearly full") == 1
    assert "Something recent." in done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith("[")]
    assert lines == [*(f"[m0 r0] step {step}" for step in range(6800, 7000)), "[m1 r1] 20%"]
    assert len(cli("logs", "job").stdout.splitlines()) == 7002
    assert cli("logs", "job", "--tail", 2).stdout == "[m0 r0] step 6999\n[m1 r1] 20%\n"


def test_the_tail_is_the_end_of_the_whole_output(record):
    sources = [FIRST, SECOND, Source(WORKER, 1, 11), Source(WORKER, 0, 0, 1)]
    sources += [Source(SETUP, 0), Source(LAUNCHER, 0)]
    journal, chance = Journal(record), random.Random(0)
    for turn in range(25):
        some = chance.sample(sources, chance.randint(1, 3))
        texts = chance.choice([["\rbar {}"], ["é {}\n", "a {}\r\n\nb\n", "part {}", "\r{}\r"]])
        for step in range(chance.choice([1, 5, 150])):
            journal.store(chance.choice(some), chance.choice(texts).format(step).encode())
        journal.size(chance.choice(sources))
        journal.say(
            'like an entry: {"log": ["worker", 0, 0, 0], "end": 1}\n' * (turn % 9) ** 2 + "."
        )
        if turn % 12:
            continue
        for source in sources:
            journal.store(source, b"\n")
        with record.files.journal.open("a") as file:
            file.write('{"log": ["worker", 0, 0, 0], "end": 1')  # The supervisor was killed.
        for wanted in (lambda source: True, lambda source: source.machine == 1):
            for pattern in (None, re.compile("^a")):
                whole = shown(record, wanted, pattern=pattern)
                for count in (0, 1, 10, 300, 10**9):
                    last = whole[-count:] if count else []
                    assert shown(record, wanted, pattern=pattern, tail=count) == last
        journal = Journal(record)


def test_following_from_the_tail_loses_and_repeats_nothing(record):
    journal = Journal(record)
    journal.store(FIRST, b"one\ntwo\nthr")
    writes = [(SECOND, b"new\n"), (FIRST, b"ee\nfour")]

    def is_live():
        if writes:
            journal.store(*writes.pop())
        return bool(writes)

    lines = [line for _, line in shown(record, is_live=is_live, tail=1)]
    assert lines == ["two", "three", "new", "four"]


def test_unended_lines_have_the_same_order_from_either_end(record):
    for source in (SECOND, FIRST):
        Journal(record).store(source, b"open")
    assert shown(record, tail=2) == shown(record) == [(FIRST, "open"), (SECOND, "open")]


def test_a_line_that_is_too_long_comes_in_parts(record):
    Journal(record).store(FIRST, b"one\n" + b"x" * 3_000_000 + b"\nlast\n")
    assert "".join(line for _, line in shown(record, tail=99)) == f"one{'x' * 3_000_000}last"
