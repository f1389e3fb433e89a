"""docs/limits.md is true: input at each limit is taken, and one past it is refused."""

import itertools
import re
import sys
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch import UsageError
from gpulaunch.remote.selection import select
from gpulaunch.spec import limits, recipes, schedule, settings, yaml_file
from gpulaunch.spec.settings import TABLE
from gpulaunch.timeouts import silence_seconds
from support import write

pytestmark = pytest.mark.usefixtures("project")

_TABLE = (Path(__file__).parents[2] / "docs/limits.md").read_text()
STATED = {
    what: int(most.replace(",", ""))
    for what, most in re.findall(r"^\| (.+?) \| ([0-9,]+) \|", _TABLE, re.MULTILINE)
}


def given(**plain):
    return settings.run_spec(settings.resolve(settings.arguments(**{"command": "a.py", **plain})))


def job_file(text):
    return settings.run_spec(settings.resolve({}, write("job.yaml", f"command: a.py\n{text}")))


def setting(key, form="{}"):
    """As an argument, which is also what a flag becomes, and in a file."""
    return [
        lambda n: given(**{key: form.format(n)}),
        lambda n: job_file(f"{key}: {form.format(n)}"),
    ]


def padded(name, text, size):
    return write(name, f"{text}\n#".ljust(size, "#"))


def phases(size=8, rate=1):
    data = f"data: {{epoch: 0, size: {size}, batch: 1}}"
    return f"workers: 1\n{data}\nrates: {{epochs: [0, 1], rate: {rate}}}"


def nested(levels):
    return "x" if not levels else [nested(levels - 1)]


def read(text):
    return yaml_file.read(write("any.yaml", text))


def aliased_values(n):
    uses, rest = divmod(n - 1, 1000)
    return read(f"[&a [{'x,' * 999}], {'*a,' * (uses - 1)} {'x,' * rest}]")


def aliased_text(n):
    uses, rest = divmod(n, 1000)
    return read(f"[&a {'x' * 1000}, {'*a,' * (uses - 1)} {'x' * rest}]")


def words_of(total):
    count, rest = divmod(total - len("a") - 2 * 9, 100_000 + 9)
    return ["a", *["x" * 100_000] * count, "x" * rest]


TRIALS = {
    "machines in a job or a hosts file": [
        *setting("machines"),
        *setting("machines", "1:{}"),
        lambda n: given(hosts=write("hosts", "\n".join(f"gpu{i}" for i in range(n)))),
    ],
    "workers on a machine": [
        *setting("nproc_per_node"),
        lambda n: given(hosts=write("hosts", f"a slots={n}")),
        lambda n: given(hosts=write("hosts", "a\n" * n)),
    ],
    "characters in a job's name": [lambda n: given(name="x" * n)],
    "bytes in a job file, config, schedule, hosts, ignore or conda file": [
        lambda n: settings.resolve({}, padded("job.yaml", "name: a", n)),
        lambda n: schedule.load(str(padded("own.yaml", phases(), n))),
        lambda n: given(hosts=padded("hosts", "a", n)),
        lambda n: given(conda_env=padded("conda.yml", "dependencies: []", n)),
        lambda n: select(padded("code/.gpulaunchignore", "a", n).parent, 10**9),
    ],
    "levels of nesting": [
        lambda n: read(str(nested(n))),
        lambda n: read(f"[&a {nested(n - 2)}, [*a]]"),
        lambda n: given(conda_env=write("conda.yml", str(nested(n)))),
        lambda n: settings.arguments(setup=nested(n)),
    ],
    "values in a file or an argument, with each use of a YAML alias": [
        aliased_values,
        lambda n: settings.arguments(collect=["x"] * (n - 1)),
    ],
    "characters in a file or an argument, with each use of a YAML alias": [
        aliased_text,
        lambda n: given(setup="x" * n),
    ],
    "characters in a line of a hosts file, less its comment": [
        lambda n: given(hosts=write("hosts", f"a{'slots=1':>{n - 1}} # spare"))
    ],
    "bytes in one argument of the command, or in one `NAME=VALUE`": [
        lambda n: given(command=["a.py", "é" * 1000 + "x" * (n - 2000)]),
        lambda n: job_file(f"env: {{A: {'x' * (n - 2)}}}"),
        lambda n: recipes.imagenet({}, 1, extra=["x" * n]),
    ],
    "bytes in the command and its variables, with 9 more for each": [
        lambda n: given(command=words_of(n))
    ],
    "days in a time": [*setting("max_time", "{}d"), *setting("recovery_timeout", "{}d")],
    "terabytes in a size": setting("sync_limit", "{}TB"),
    "GiB in a root disk": setting("disk_size"),
    "an amount of money": [*setting("max_cost"), *setting("max_price")],
    "pixels in a side of a schedule's pictures": [
        lambda n: schedule.load(str(write("own.yaml", phases(size=n))))
    ],
    "any other count or number": [
        *setting("max_restarts"),
        lambda n: schedule.load(str(write("own.yaml", phases(rate=n)))),
    ],
}


@pytest.mark.parametrize("what", TRIALS)
def test_the_stated_limit_is_the_true_one(what):
    for trial in TRIALS[what]:
        trial(STATED[what])
        with pytest.raises(UsageError) as refusal:
            trial(STATED[what] + 1)
        assert len(str(refusal.value)) < 1000


def test_every_limit_of_the_code_is_stated():
    own = {figure for name, figure in vars(limits).items() if name.isupper()}
    assert own - {limits.LARGEST_SIZE} <= {STATED[what] for what in TRIALS}


def test_the_longest_command_reaches_the_script_whole(cli):
    write("a.py", "import sys\nprint('lengths', *map(len, sys.argv[1:]))")
    words = ["x" * limits.LONGEST_WORD] * 7
    taken = sum(len(word) + 9 for word in ["python", "a.py", *words, ""])
    words.append("x" * (limits.LONGEST_COMMAND - taken))
    with pytest.raises(UsageError, match="take more than"):
        given(command=["a.py", *words[:-1], words[-1] + "x"])
    shown = cli("run", write("job.yaml", f"launcher: none\ncommand: a.py {' '.join(words)}"))
    assert f"lengths {' '.join(str(len(word)) for word in words)}" in shown.stdout


_BOMB = "".join(f"  - &n{n + 1} [{f'*n{n},' * 9}]\n" for n in range(15))


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"setup:\n  - &n0 x\n{_BOMB}", r"job.yaml:9: setup: .*more than 100,000 values"),
        (f"setup: [&a {'x' * 500_000}{', *a' * 50_000}]", r"job.yaml:2: .*more than 1 MiB of text"),
        ("env: &a {<<: *a}", r"job.yaml:2: <<: \*a is inside itself"),
        ("setup: " + "[" * 1_000_000, r"job.yaml:2: .*more than 20 levels"),
        ("setup:\n" + "- " * 500_000, r"job.yaml:3: setup: .*more than 20 levels"),
    ],
    ids=["aliases of aliases", "aliases of text", "a loop", "brackets", "dashes"],
)
def test_a_file_that_would_fill_the_memory_is_refused_with_its_line(text, message):
    with pytest.raises(UsageError, match=message):
        job_file(text)


@pytest.mark.parametrize("filler", ["9", " ", "1h", '\\"', "\n"])
def test_a_very_long_value_is_taken_or_refused_in_a_few_lines(filler):
    text = f'a{filler * 50_000}!"' if filler in (" ", "\n") else f"{filler * 50_000}!"
    for key in TABLE:
        try:
            settings.resolve(settings.arguments(**{key: text}))
        except UsageError as error:
            assert len(str(error)) < 1000, key


def test_python_arguments_with_no_end_are_refused_before_anything_is_made(home):
    loop = []
    loop.append(loop)
    for arguments, message in [
        ({"num_tasks": 10**5000}, "num_tasks: the number is too large"),
        ({"num_tasks": 1025}, "num_tasks: .* to 1,024"),
        ({"region": loop}, "region: .*20 levels"),
        ({"zone": itertools.repeat("a")}, "zone: .*100,000 values"),
        ({"max_cost": float("inf")}, "max_cost: expected an amount"),
        ({"max_cost": sys.float_info.max}, "max_cost: expected an amount"),
    ]:
        with pytest.raises(UsageError, match=message):
            gpulaunch.make_job("big", **arguments)
    assert not home.exists()


def test_a_time_out_that_would_overflow_a_system_call_is_refused(monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "1e99")
    with pytest.raises(UsageError, match=r"GPULAUNCH_NETWORK_TIMEOUT: .* to 1,000,000"):
        silence_seconds()
