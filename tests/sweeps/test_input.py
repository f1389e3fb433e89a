"""What a sweep is given, and what it reads of a trial."""

import json
from pathlib import Path

import pytest

from gpulaunch.report import curves
from gpulaunch.sweeps import scores
from support import write

TEN = ",".join("0123456789")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("-- train.py", "the sweep has no trials"),
        ("--grid a=1 --grid b=2 -- train.py {a}", "the command never uses b"),
        ("--grid a=1 -- train.py {a} {lr}", "has {lr}, but there is no such key"),
        ("--grid a=1 --env A={a} -- train.py {a}", "{a} would not be replaced in --env"),
        ("--grid a=1 -- {a}.py {a}", "would not be replaced in the script's name"),
        ("--grid a -- train.py {a}", "expected KEY=A,B"),
        ("--grid a=1,,2 -- train.py {a}", "a has an empty value"),
        ("--grid a=1,1 -- train.py {a}", "the trial a=1 is given twice"),
        ("--grid a=1 --grid a=2 -- train.py {a}", "a is given twice"),
        ("--grid output_dir=1 -- train.py", "cannot be a key"),
        (" ".join(f"--grid {key}={TEN}" for key in "abcde") + " -- train.py", "most is 10,000"),
        ("--grid a=1 --minimize x --maximize y -- train.py {a}", "does not go with --minimize"),
        ("--grid a=1 --hosts hosts.txt --parallel 2 -- train.py {a}", "needs 4 hosts"),
        ("--grid a=1 --resume -- train.py {a}", "there has been no such sweep"),
        ("--grid a=1 --keep -- train.py {a}", "--keep"),
        ("--grid a=1 --spares 1 -- train.py {a}", "--spares"),
        ("--grid a=1 -- missing.py {a}", "there is no missing.py"),
        ("odd.yaml -- train.py {a}", "b is in only some of the trials"),
    ],
)
def test_bad_input_is_refused_before_anything_is_made(cli, home, line, problem):
    write("train.py")
    write("hosts.txt", "h1.invalid\nh2.invalid\n")
    write("odd.yaml", "trials:\n- {a: 1}\n- {a: 2, b: 3}\n")
    assert problem in cli("sweep", *line.split(), status=2).stderr
    assert not (home / "sweeps").exists() and not Path("gpulaunch-runs").exists()


def test_a_dry_run_lists_the_trials_with_their_values_as_typed(cli, home):
    write("train.py")
    write("job.yaml", "grid:\n  a: [1]\n  on: [0.10, no]\ntrials:\n- {c: 1e-3}\n")
    words = ("{a}/{on}", "{c}", "{{a}}", "${a}", '{"x": 1}', "{output_dir}")
    arguments = ("--dry-run", "job.yaml", "--grid", r"a=[1\,2]", "--", "train.py", *words)
    rest = ["1e-3", "{a}", "${a}", '{"x": 1}', "{output_dir}"]
    assert [trial["command"] for trial in cli.json("sweep", *arguments)["trials"]] == [
        ["python", "train.py", "[1,2]/0.10", *rest],
        ["python", "train.py", "[1,2]/no", *rest],
    ]
    assert "trial 2: python train.py '[1,2]/no' 1e-3" in cli("sweep", *arguments).stdout
    assert not (home / "sweeps").exists()


def test_a_dry_run_gives_the_whole_budget_and_not_only_one_jobs_share(cli):
    write("train.py")
    where = ("--cloud", "aws", "--instance-type", "g6.xlarge", "--parallel", 3, "--max-cost", 60)
    shown = cli("sweep", "--dry-run", *where, "--grid", "a=1,2,3", "--", "train.py", "{a}").stdout
    whole, _, each = shown.partition("For each job:")
    assert "Up to 3 jobs" in whole and "--max-cost of 60" in whole and "20.00" in each
    local = cli("sweep", "--dry-run", "--parallel", 2, "--grid", "a=1,2", "--", "train.py", "{a}")
    assert "bill" not in local.stdout


@pytest.mark.parametrize(
    ("text", "goal", "score"),
    [
        ('{"val": {"loss": 2}, "val.acc": 3}', "val.loss", 2),
        ('{"val": {"acc": 2}, "val.acc": 3}', "val.acc", 3),
        ('{"loss": "0.5"}', "loss", 0.5),
        ('{"loss": NaN, "other": 1e999}', "loss", None),
        ('{"loss": [1]}', "loss", None),
        ('["loss"]', "loss", None),
        ("{", "loss", None),
    ],
)
def test_only_a_finite_number_is_a_score(tmp_path, text, goal, score):
    write(tmp_path / "outputs/result.json", text)
    assert scores.score(tmp_path, goal) == score
    json.dumps(scores.result(tmp_path), allow_nan=False)


def test_the_score_comes_from_tensorboard_before_the_log(cli, monkeypatch):
    from torch.utils.tensorboard import SummaryWriter

    command = ("--launcher", "none", "--", "echo", "val/f1 9 loss 1 loss=nan")
    output = Path(cli.json("run", *command)["output"])
    assert (scores.score(output, "val/f1"), scores.score(output, "loss")) == (9, None)
    steps = "step 1 took a while\n" * 500_000  # A chart samples so long a log.
    last = "{'ppl': np.float64(0.5)}\n\x1b[1mf1\x1b[0m: 7\nacc 0.9\n"
    log = f"first 1\nacc 0.1\n{steps}middle 2\n{steps}{last}"
    write(output / "logs/attempt-0/machine-0-rank-0.log", log)
    expected = {"first": 1, "middle": 2, "ppl": 0.5, "f1": 7, "acc": 0.9}
    assert {goal: scores.score(output, goal) for goal in expected} == expected
    monkeypatch.setattr(curves, "_MOST_EVENTS", 2)  # That too is only for charts.
    with SummaryWriter(output / "outputs/board") as writer:
        for step, value in enumerate((0.75, 0.25)):
            writer.add_scalar("val/f1", value, step)
    assert scores.score(output, "val/f1") == 0.25
