import json

import pytest

from gpulaunch_training._errors import InputError
from gpulaunch_training.imagenet.schedule import DataPhase, parse_schedule

DATA = {"ep": 0, "sz": 32, "bs": 8}
RATE = {"ep": [0, 2], "lr": 0.1}


def schedule_of(*phases):
    return parse_schedule(json.dumps(phases))


def test_a_python_literal_reads_as_its_json():
    literal = "[{'ep': 0, 'sz': 32, 'bs': 8, 'rect_val': True}, {'ep': (0, 2), 'lr': 0.1}]"
    assert parse_schedule(literal) == schedule_of(DATA | {"rect_val": True}, RATE)


def test_only_keep_dl_inherits_and_it_changes_only_the_training_batch():
    first = {"ep": 0, "sz": 128, "bs": 256, "trndir": "-sz/160", "min_scale": 0.5, "flip": False}
    keep = {"ep": 6, "sz": 64, "bs": 1024, "keep_dl": True}
    schedule = schedule_of(first, keep, {"ep": 13, "sz": 224, "bs": 224}, RATE)
    kept = DataPhase(6, 128, 1024, 512, "-sz/160", "-sz/160", 0.5, rectangular=False, flip=False)
    assert schedule.data_phase(5).batch == 256
    assert schedule.data_phase(12) == kept
    assert schedule.data_phase(13) == DataPhase(13, 224, 224, 256, "", "", 0.08, False, True)


@pytest.mark.parametrize(
    ("size", "batch", "expected"), [(128, 64, 512), (224, 64, 256), (288, 64, 128), (224, 300, 300)]
)
def test_the_validation_batch_depends_on_the_size(size, batch, expected):
    schedule = schedule_of({"ep": 0, "sz": size, "bs": batch}, RATE)
    assert schedule.data[0].validation_batch == expected


@pytest.mark.parametrize(
    ("epoch", "step", "expected"),
    [
        (0, 1, 1.025),
        (1, 10, 1.5),
        (3, 10, 2.0),
        (4, 1, 2.0),  # In the gap between two phases.
        (5, 7, 0.5),
        (6, 9, 0.4),
        (7, 1, 0.3),
        (7, 10, 0.3),
        (50, 1, 0.2),  # Past the end.
    ],
)
def test_rates_ramp_by_step_or_by_epoch_and_then_hold(epoch, step, expected):
    schedule = schedule_of(
        DATA | {"ep": [0, 4], "lr": [1, 2]},
        {"ep": 5, "lr": 0.5},
        {"ep": [6, 8], "lr": [0.4, 0.2], "epoch_step": True},
    )
    assert schedule.epochs == 8
    assert schedule.rate(epoch, step, 10) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([DATA], "needs a rate phase"),
        ([DATA | {"ep": 1}, RATE], "needs a data phase"),
        ([DATA, RATE, 7], "phase 3 .* expected keys and values"),
        ([DATA | {"size": 3}], "unknown key 'size'"),
        ([DATA | {"bs": 0}], "bs must be a whole number"),
        ([DATA | {"bs": True}], "bs must be a whole number"),
        ([DATA | {"sz": 1.5}], "sz must be a whole number"),
        ([DATA | {"min_scale": 2}], "min_scale must be above 0"),
        ([DATA | {"rect_val": "no"}], "rect_val must be true or false"),
        ([DATA | {"trndir": 160}], "trndir must be text"),
        ([DATA | {"keep_dl": True}], "keep_dl needs an earlier"),
        ([DATA, DATA], "phase 2 .* must come after 0"),
        ([{"ep": 0, "bs": 8}], "sz is missing"),
        ([{"sz": 8, "bs": 8}], "ep is missing"),
        ([{"ep": 0}], "neither bs nor lr"),
        ([RATE | {"sz": 8}], "sz has no effect without bs"),
        ([{"ep": 0, "lr": [1, 2]}], "a pair of rates needs a pair of epochs"),
        ([RATE | {"ep": [2, 2]}], "must end after it starts"),
        ([RATE | {"lr": [1, 2, 3]}], "a number or a pair"),
        ([RATE | {"lr": float("nan")}], "lr must be a finite number"),
        ([RATE | {"lr": -1}], "lr must be a finite number"),
    ],
)
def test_a_bad_phase_is_explained(phases, message):
    with pytest.raises(InputError, match=message):
        schedule_of(*phases)


@pytest.mark.parametrize("text", ["", "[{", "[print(1)]", "{}", "{[]: 1}", "[" * 5000])
def test_other_text_is_refused(text):
    with pytest.raises(InputError, match="--phases"):
        parse_schedule(text)
