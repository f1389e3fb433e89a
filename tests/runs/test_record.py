"""A run's record changes only through its own methods."""

import json
from dataclasses import FrozenInstanceError, fields

import pytest

from gpulaunch.runs.policy_state import Failure, Member, PolicyState, Rules
from gpulaunch.runs.record import BOOT, FINISHING, RunRecord
from gpulaunch.spec import settings


@pytest.fixture
def record(home, tmp_path):
    spec = settings.run_spec({"command": ["train.py"]})
    record = RunRecord("job", 1, spec, str(tmp_path), ["."], 1, "token", False, started=100)
    record.files.folder.mkdir(parents=True)
    record.save()
    return record


def test_no_field_can_be_assigned(record):
    for field in fields(record):
        with pytest.raises(FrozenInstanceError):
            setattr(record, field.name, None)


def test_no_field_has_a_type_that_may_be_changed_in_place():
    assert not [f.name for f in fields(RunRecord) if str(f.type).startswith(("list", "dict"))]


def test_a_reader_keeps_the_list_that_it_took(record):
    timeline, incidents = record.timeline, record.incidents
    with record.span(BOOT):
        record.note_incident("lost", "id", 0, "it is gone", is_training=False)
    assert timeline == incidents == []
    assert len(record.timeline) == len(record.files.load().incidents) == 1


def test_the_policy_is_stored_under_the_keys_of_the_first_release(record):
    record.note_policy(PolicyState(Rules(1, 2), {"id": Member(0)}))
    stored = json.loads(record.files.record.read_text())
    assert {"seats", "places", "salvaged", "is_torn"} < stored.keys()
    policy = stored["policy"]
    assert {"least", "most", "patience"} < policy["rules"].keys()
    member = {"is_borrowed", "is_seated", "until", "is_refuge", "is_witness"}
    assert member < policy["members"]["id"].keys()
    assert {"wary_until", "is_securing", "stray_stops", "unfit", "unfit_failure"} < policy.keys()
    assert {"order", "doubted_since"} < policy.keys()


def test_a_failed_release_is_no_part_of_the_outcome_once_it_is_tried_again(record):
    record.note_policy(PolicyState(Rules(1, 1), is_over=True))
    record.note_release_failed(True)
    record.note_failure(Failure(3, "the cloud is down"))
    record.reopen()
    stored = record.files.load()
    assert (stored.state, stored.exit_status, stored.error) == (FINISHING, 0, None)
