import json

import pytest

from gpulaunch import UsageError
from gpulaunch.spec import recipes, schedule
from gpulaunch_training.imagenet.cli import main as trainer
from support import write


@pytest.mark.parametrize(
    ("name", "global_batches", "epochs", "peak_rate"),
    [
        ("1-machine", [4096, 1792, 1024], 35, 2.0),
        ("2-machines", [4096, 8192, 3584, 2048], 30, 3.0),
        ("4-machines", [8192, 16384, 7168, 4096], 30, 4.0),
        ("8-machines", [8192, 16384, 8192, 14336, 8192], 35, 3.76),
        ("16-machines", [8192, 16384, 8192, 24576, 16384], 50, 3.76),
    ],
)
def test_the_tuned_schedules(name, global_batches, epochs, peak_rate):
    found = schedule.load(name)
    rates = [phase for phase in found.phases if "lr" in phase]
    assert [found.workers * batch for batch in found.batches] == global_batches
    assert (rates[-1]["ep"][1], rates[0]["lr"][1]) == (epochs, peak_rate)
    assert not trainer(["--check", "--synthetic-data", "--phases", json.dumps(found.phases)])


def test_an_entry_with_only_a_batch_keeps_the_rest():
    assert schedule.load("2-machines").phases[1:3] == (
        {"ep": 6, "bs": 512, "keep_dl": True},
        {"ep": 13, "sz": 224, "bs": 224, "trndir": "-sz/352", "min_scale": 0.087},
    )


@pytest.mark.parametrize(
    ("workers", "name", "remark"),
    [
        (1, "1-machine", "accumulating gradients over 8 passes"),
        (11, "1-machine", "a smaller share"),
        (12, "2-machines", "(2048 to 8192) by accumulating gradients over 2 passes"),
        (64, "8-machines", "Schedule: 8-machines."),
        (1000, "16-machines", "a smaller share"),
    ],
)
def test_any_worker_count_takes_the_nearest_and_says_so(workers, name, remark):
    spec = recipes.imagenet({"data": "/data"}, workers)
    [note] = spec.notes
    assert name in note and remark in note
    arguments = spec.command.arguments
    assert arguments[arguments.index("--schedule-workers") + 1] == str(schedule.load(name).workers)


GOOD = """\
workers: 4
data:
  - {epoch: 0, size: 64, batch: 16}
  - {epoch: 2, batch: 32}
rates:
  - {epochs: [0, 2], rate: [0, 1e-1]}
  - {epochs: [2, 5], rate: 0.01}
"""


def test_the_users_own_schedule(tmp_path):
    found = schedule.load(str(write(tmp_path / "own.yaml", GOOD)))
    assert found.phases[2:] == ({"ep": [0, 2], "lr": [0, 0.1]}, {"ep": [2, 5], "lr": 0.01})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("workers: 4\n", "", ":1: the key 'workers' is missing"),
        ("epoch: 0", "epoch: 1", ":3: epoch: the first data phase must start at epoch 0"),
        ("epoch: 2", "epoch: 0", ":4: epoch: expected an epoch after 0"),
        ("size: 64, ", "", ":3: data: the key 'size' is missing"),
        ("batch: 32", "batch: 32, min_scale: 0.5", ":4: data: the key 'size' is missing"),
        ("batch: 32", "btach: 32", ":4: btach: unknown key"),
        ("[2, 5]", "[3, 5]", r":7: epochs: expected \[2, END\]"),
        ("0.01", "nan", ":7: rate: expected a number"),
        ("0.01", "[1, 2, 3]", ":7: rate: expected one rate"),
    ],
)
def test_a_bad_schedule_names_its_line(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=f"own.yaml{message}"):
        schedule.load(str(write(tmp_path / "own.yaml", GOOD.replace(old, new))))
