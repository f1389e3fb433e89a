"""Seeded properties of what reads input, judged by a shell, git, exact sums and the trainer."""

import json
import os
import subprocess
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator

from gpulaunch import UsageError, formatting
from gpulaunch.plan import shell
from gpulaunch.remote.selection import select
from gpulaunch.spec import command, hosts, schedule, units, yaml_file
from gpulaunch.spec.document import Value
from gpulaunch.spec.settings import TABLE
from gpulaunch_training.imagenet.options import ARCHITECTURES
from gpulaunch_training.imagenet.schedule import parse_schedule
from support import write

SCHEMA = Draft7Validator(json.loads(Path(units.__file__).with_name("job.schema.json").read_text()))

# Each example overwrites the files of the one before.
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def joined(*parts, most=8, least=0):
    return st.lists(st.sampled_from(parts), min_size=least, max_size=most).map("".join)


# Quoting

_IN_QUOTES = ("a", " ", "\n", "\\\n", "\\\\", "\\a", "\\$", "\\`", '\\"', "$a", "#", ";", "é")
_shell_text = st.lists(
    st.sampled_from(
        ["a", "-", "=", "#", "$a", ";", " ", "\t", "\\\n", "\\'", "\\\\", "\\ a", *"'\""]
    )
    | joined(*_IN_QUOTES, '"', "`", most=4).map("'{}'".format)
    | joined(*_IN_QUOTES, "'", most=4).map('"{}"'.format),
    max_size=6,
).map("".join)


def printed(script):
    output = subprocess.check_output(["bash", "-c", script], env={"PATH": os.defpath})
    return output.decode().split("\0")[:-1]


@settings(max_examples=200)
@given(_shell_text)
@example(r'"\$a" "\\" "\`"')
@example("'a\\\nb' a\\ ")
def test_a_command_is_split_as_bash_splits_it_or_is_refused(text):
    try:
        words = command.split(f"first {text}")
    except ValueError:
        return
    assert printed(rf"printf '%s\0' first {text}") == words


@given(st.lists(joined(*"a \t\n'\"\\$`#;=~“\xa0é", "\\ \n"), min_size=1))
def test_a_command_that_a_dry_run_shows_can_be_pasted_into_a_job_file(words):
    assert TABLE["command"].kind.parse(Value(shell.join(words), "command")) == words


# Units


@given(st.integers(0, 999), st.integers(0, 23), st.integers(0, 59), st.integers(1, 59), st.data())
def test_a_time_is_the_sum_of_its_parts(days, hours, minutes, seconds, data):
    names = [("d", "Days"), ("h", "HR", "hours"), ("m", "min", "M"), ("s", "sec", "seconds")]
    gap = data.draw(st.sampled_from(["", " ", "\xa0"]))
    parts = zip((days, hours, minutes, seconds), names, strict=True)
    text = gap.join(f"{n}{gap}{data.draw(st.sampled_from(unit))}" for n, unit in parts if n)
    assert units.duration(text) == ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@given(st.decimals(0, 900, places=2), st.integers(1, 4), st.sampled_from(["", "B", "b", "iB", "i"]))
def test_a_size_is_exact_to_the_byte(count, power, suffix):
    exact = count * (1024 if "i" in suffix else 1000) ** power
    assert abs(units.size(f"{count}{' kMGT'[power]}{suffix}") - exact) <= 1


@given(st.integers(0, 10**14), st.integers(1, 86_400 * 999))
def test_sizes_and_times_that_we_print_can_be_typed_back(size, seconds):
    assert units.size(formatting.size_text(size)) == pytest.approx(size, rel=0.006)
    assert abs(units.duration(formatting.duration_text(seconds)) - seconds) < 60


@given(st.decimals("0.01", 10**9, places=2), st.sampled_from(["{}", "${}", "$ {:,}", "{:,}"]))
def test_an_amount_as_americans_write_it(amount, form):
    assert units.money(form.format(amount)) == float(amount)


@settings(max_examples=300)
@given(joined("1", "25", "0", "000", "500", ",", ".", " ", "_", "e", "-", "٣", most=5))
@example("1,000500")
def test_a_number_that_is_taken_is_written_as_python_would_write_it(text):
    for parser in (units.money, units.price, units.whole, units.number):
        try:
            value = parser(text)
        except ValueError:
            continue
        exact = Decimal(text.replace(",", ""))
        assert value == float(exact) and text.strip().isascii() and "_" not in text
        if "," in text:
            assert parser is units.money and text.strip().rstrip(".") == f"{exact:,}"


_pieces = joined(
    *("1", "0", "9" * 30, ".", ",", ":", "/", "=", "-", "~", "$", "[", "]", "@", "#", "\\", "'"),
    *("a", "h", "GB", "e", " ", "\n", "\0", "\ud800", "²", "s3://", "https://", "remote:", ".yml"),
    most=5,
)


@settings(max_examples=200)
@given(_pieces | st.lists(_pieces, max_size=2) | st.dictionaries(_pieces, _pieces, max_size=1))
def test_any_value_is_refused_under_its_key_or_is_one_that_the_schema_and_records_take(plain):
    for key, row in TABLE.items():
        try:
            parsed = row.kind.parse(Value.of(plain, key))
        except UsageError as error:
            assert str(error).startswith((f"{key}: ", "cannot read /"))
            continue
        assert SCHEMA.is_valid({key: plain}), key
        stored = json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
        assert rb"\u0000" not in stored, key


# Files


def contents(value):
    if isinstance(value.content, dict):
        return {key: contents(item) for key, item in value.content.items()}
    return [*map(contents, value.content)] if isinstance(value.content, list) else value.content


_texts = joined(*"a1 \n\t:#-'\"\\&*!|>[{,~é", "null", "1:30", "no", " word" * 9)
_trees = st.recursive(
    _texts,
    lambda part: st.lists(part, max_size=3) | st.dictionaries(_texts, part, max_size=3),
    max_leaves=6,
)


@settings(in_one_folder, max_examples=80)
@given(_trees, st.sampled_from([None, "'", '"', "|", ">"]), st.booleans())
def test_yaml_that_a_library_wrote_has_the_same_text(tmp_path, tree, style, is_flow):
    twice = {"first": tree, "alias": tree}
    text = yaml.safe_dump(
        twice, default_style=style, default_flow_style=is_flow, allow_unicode=True
    )
    assume(style == '"' or not ("\\ " in str(tree) and "\\\n" in text))  # Refused as ambiguous.
    (tmp_path / "a.yaml").write_text(text)
    assert contents(yaml_file.read(tmp_path / "a.yaml")) == twice


@settings(in_one_folder, max_examples=200)
@given(joined(*"a \n\t:#'\"\\|>[]{},?%", "- ", ": ", "&x ", "*x", "<<: ", "---\n", "!!", most=12))
def test_any_text_is_read_or_refused_with_a_line_that_it_has(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    try:
        yaml_file.read(tmp_path / "a.yaml")
    except UsageError as error:
        assert 1 <= int(str(error).split(":")[1]) <= text.count("\n") + 1


@given(
    st.builds(
        hosts.Host,
        st.sampled_from(["a", "gpu-1.example.org"]) | st.ip_addresses().map(str),
        st.sampled_from([None, "me", "me@corp"]),
        st.none() | st.integers(17, 65535),
        st.none() | st.integers(1, 1024),
        st.none() | st.lists(st.integers(0, 15), min_size=1, unique=True).map(tuple),
        st.none() | st.ip_addresses(v=4).map(str),
    )
)
def test_a_host_is_read_back_from_its_line(host):
    assert hosts.parse(host.line) == host


# File lists

_NAMES = ("a", "b", "a.log", "b c", "é", "#a", "!a")
_patterns = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", "!"]),
    st.sampled_from(["", "", "/"]),
    st.lists(
        st.sampled_from([*_NAMES[:5], "*", "**", "*.log", "[ab]", r"\#a", r"\!a"]),
        min_size=1,
        max_size=3,
    ).map("/".join),
    st.sampled_from(["", "", "/", " "]),
)
_rules = st.lists(_patterns, min_size=1, max_size=4).map("\n".join)
_TREE = [f"{a}{b}{c}" for a in ("", "a/", "b/") for b in ("", "a/", "b/") for c in _NAMES[2:]]


@pytest.fixture
def tree(project, git, tmp_path):
    """A folder that is no repository, and git's list of its files."""
    git("init", "--bare", tmp_path / "apart")
    for path in [*_TREE, "a/a/a", "b/a/b", "a/b/b/a"]:
        write(path)
    apart = ["git", "--git-dir", tmp_path / "apart", "--work-tree", project]
    listing = [*apart, "ls-files", "-z", "--others", "--exclude-standard"]
    return lambda: set(subprocess.check_output(listing, text=True).split("\0")[:-1])


def selected():
    return {entry.path for entry in select(Path(), 10**9).entries}


@settings(in_one_folder, max_examples=80)
@given(_rules, _rules | st.just(""))
@example("a.log", "!a")
@example("a/**\n!a/b", "")
def test_without_git_the_files_are_those_that_git_would_list(tree, outer, inner):
    Path(".gitignore").write_text(outer)
    Path("a/.gitignore").write_text(inner)
    assert selected() == tree()


@settings(in_one_folder, max_examples=40)
@given(_rules)
def test_our_ignore_file_means_what_it_would_mean_to_git(tree, rules):
    Path(".gitignore").write_text(rules)
    expected = tree() - {".gitignore"}
    os.rename(".gitignore", ".gpulaunchignore")
    found = selected() - {".gpulaunchignore"}
    os.remove(".gpulaunchignore")
    assert found == expected


# Schedules


@st.composite
def _schedules(draw):
    def starts():
        return [0, *sorted(draw(st.sets(st.integers(1, 12), min_size=1, max_size=3)))]

    counts, rates = st.integers(1, 512), st.floats(0, 10).map(lambda rate: round(rate, 7))
    looks = st.fixed_dictionaries(
        {"size": counts}, optional={"flip": st.booleans(), "folder": st.just("-sz/160")}
    )
    return {
        "workers": draw(counts),
        "data": [
            {"epoch": at, "batch": draw(counts), **draw(looks | st.just({}) if at else looks)}
            for at in starts()
        ],
        "rates": [
            {"epochs": list(span), "rate": draw(rates | st.lists(rates, min_size=2, max_size=2))}
            for span in pairwise(starts())
        ],
    }


def trained(tmp_path, text):
    (tmp_path / "own.yaml").write_text(text)
    return parse_schedule(json.dumps(schedule.load(str(tmp_path / "own.yaml")).phases))


@settings(in_one_folder, max_examples=40)
@given(_schedules())
def test_the_trainer_does_in_each_epoch_what_the_schedule_says(tmp_path, written):
    found = trained(tmp_path, yaml.safe_dump(written))
    assert found.epochs == written["rates"][-1]["epochs"][1]
    for epoch in range(found.epochs):
        begun = [entry for entry in written["data"] if entry["epoch"] <= epoch]
        look, phase = [entry for entry in begun if "size" in entry][-1], found.data_phase(epoch)
        assert (phase.batch, phase.size) == (begun[-1]["batch"], look["size"])
        assert (phase.flip, phase.train_suffix) == (look.get("flip", True), look.get("folder", ""))
    for entry in written["rates"]:
        (start, end), rate = entry["epochs"], entry["rate"]
        ends = found.rate(start, 0, 10), found.rate(end - 1, 10, 10)
        assert ends == pytest.approx(rate if isinstance(rate, list) else [rate, rate], abs=1e-9)


_ANY = [None, 0, 1, 5, -1, 0.5, 9000, 1e39, [3, 3], [0], "a"]
# Those of them that each key may have. None leaves the key out.
_FITTING = {
    "epoch": [0, 1, 5, 9000],
    "batch": [1, 5, 9000],
    "size": [None, 1, 5],
    "flip": [None, 0, 1],
    "folder": [None, 0, 1, 5, -1, 0.5, 9000, 1e39, "a"],
    "min_scale": [None, 1, 0.5],
    "epochs": [],
    "rate": [0, 1, 5, 0.5, 9000, [3, 3], [0]],
}


def are_in_order_and_sized(phases):
    """Only a later phase that changes nothing but the batch may leave out the size."""
    epochs = [phase["epoch"] for phase in phases]
    keys = [{key for key in phase if phase[key] is not None} for phase in phases]
    is_sized = "size" in keys[0] and all("size" in k or k == {"epoch", "batch"} for k in keys)
    return is_sized and epochs == sorted({0, *epochs})


@settings(in_one_folder, max_examples=100)
@given(_schedules(), st.data())
def test_a_changed_schedule_is_refused_here_or_is_sound_and_trains(tmp_path, written, data):
    entry = data.draw(st.sampled_from(written["data"] + written["rates"]))
    key = data.draw(st.sampled_from([*entry, "min_scale"]))
    entry[key] = data.draw(st.sampled_from(_ANY))
    is_fitting = entry[key] in _FITTING[key] and not (key == "min_scale" and "rate" in entry)
    if is_fitting and are_in_order_and_sized(written["data"]):
        found = trained(tmp_path, yaml.safe_dump(written))
        assert found.epochs == written["rates"][-1]["epochs"][1]
    else:
        with pytest.raises(UsageError, match=r"own.yaml:\d+: "):
            trained(tmp_path, yaml.safe_dump(written))


def test_a_schedule_can_name_each_of_the_trainers_models():
    assert schedule.ARCHITECTURES == ARCHITECTURES
