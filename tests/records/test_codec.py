"""The codec reads every stored record, keeps what a later release adds, and names damage."""

import json
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace

import pytest
from records.samples import ROOT, SECOND

from gpulaunch.clouds.base import Machine
from gpulaunch.clouds.billing import Bill, Limits
from gpulaunch.clouds.rented.access import Pin, Secrets
from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.diagnosis.cause import Cause
from gpulaunch.errors import GpulaunchError
from gpulaunch.records import decode, encode, read_record, stored_as, write_record
from gpulaunch.runs import limits
from gpulaunch.runs.record import RunRecord, latest_run

KINDS = {
    "run.json": RunRecord,
    "machine.json": Machine,
    "model.json": Machine,
    "job.json": Ledger,
    "aws/*/secrets.json": Secrets,  # A run has a file of that name too, which is no record.
    "aliyun/*/secrets.json": Secrets,
    "controllers/*/*/*/secrets.json": Secrets,
    "i-*.json": Pin,
    "bills/*/*.json": Bill,
    "deadline.json": Limits,
    "cause-*.json": Cause,
}
NEWER = {"newer": [1, {"deep": None}]}
# The keys of these objects are data, such as ids, and not fields.
TABLES = {"members", "seen", "indexes", "places", "salvaged", "env", "identity", "buckets"}


@dataclass(frozen=True)
class Inner:
    words: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outer:
    name: str
    inner: Inner | None = field(default=None, metadata=stored_as("old"))
    parts: dict[str, Inner] = field(default_factory=dict)


def with_newer(data, key=""):
    """The same JSON, with a field from a later release at every level."""
    if isinstance(data, list):
        return [with_newer(item) for item in data]
    if not isinstance(data, dict):
        return data
    inside = {name: with_newer(item, name) for name, item in data.items()}
    return inside if key in TABLES else inside | NEWER


def holds(whole, part):
    """Whether all of `part` is in `whole`, which may also have defaults that it left out."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], item) for key, item in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def make_newer(path):
    path.write_text(json.dumps(with_newer(json.loads(path.read_text()))))


@pytest.mark.parametrize("pattern", KINDS)
def test_a_newer_field_at_each_level_survives_a_load_and_a_save(pattern, tmp_path):
    samples = list(ROOT.glob(f"**/{pattern}"))
    assert samples
    path = tmp_path / "record.json"
    for sample in samples:
        newer = with_newer(json.loads(sample.read_text()))
        path.write_text(json.dumps(newer))
        write_record(path, replace(deepcopy(read_record(path, KINDS[pattern]))))
        assert holds(json.loads(path.read_text()), newer), sample


def test_newer_fields_survive_changes_and_show_in_no_output(cli, far_away, home):
    far_away(SECOND / "aws")
    record = latest_run("spot")
    write_record(record.files.deadline, Limits(ends=4e9))
    ledger = Ledger.load("aws", "spot")
    paths = [record.files.record, record.files.deadline, ledger.folder / "job.json"]
    for path in paths:
        make_newer(path)
    assert '"newer"' not in json.dumps([cli.json("status", "spot"), cli.json("cost", "spot")])

    latest_run("spot").enter("recovering")
    limits.extend(record, 60, 0)
    with ledger.edit():  # It was loaded before the later release wrote.
        ledger.idle_timeout = 60
    run, own, job = map(read_record, paths)
    assert (run["state"], own["ends"], job["idle_timeout"]) == ("recovering", 4e9 + 60, 60)
    assert all(holds(one, NEWER) for one in (run, run["spec"]["rental"], own, job, job["bill"]))


def test_unknown_keys_are_no_part_of_the_value():
    plain = Outer("a", Inner(("b",)))
    read = decode(Outer, with_newer({"name": "a", "old": {"words": ["b"]}}))
    assert read == plain == read and read != replace(plain, name="c")
    assert (repr(read), asdict(read)) == (repr(plain), asdict(plain))
    assert hash(read.inner) == hash(plain.inner)
    assert encode(plain) == {"name": "a", "old": {"words": ["b"]}, "parts": {}}
    assert encode(replace(read, name="c"))["newer"] == NEWER["newer"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"name": "a", "old": 1}, {"name": "a", "old": {"words": "b"}}, {"name": "a", "parts": []}],
)
def test_a_record_that_does_not_fit_is_damaged(fields, tmp_path):
    write_record(tmp_path / "record.json", fields)
    with pytest.raises(GpulaunchError, match=r"record\.json is damaged"):
        read_record(tmp_path / "record.json", Outer)
