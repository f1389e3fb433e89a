"""One damaged record stops no command that can do without it."""

import os
import shutil

from gpulaunch.runs.record import latest_run
from support import write


def run(cli, *options, **how):
    return cli("run", "--name", "exp", "--launcher", "none", *options, "--", "true", **how)


def test_a_runs_record(cli):
    run(cli)
    path = latest_run("exp").files.record
    os.truncate(path, path.stat().st_size // 2)
    assert str(path) in cli("cost", "exp").stderr
    assert "it is now a copy" in run(cli).stderr
    os.truncate(latest_run("exp").files.record, 0)
    assert "--fresh" in run(cli, status=3).stderr
    run(cli, "--fresh")
    assert [receipt["run"] for receipt in cli.json("cost", "exp")["runs"]] == [1, 3]


def test_another_jobs_records(cli, aws, home):
    cli("up", "good", "--cloud", "aws", "--instance-type", aws.small, "--yes")
    paths = ("aws/bad/job.json", "hosts/worse/0/machine.json", "bills/old/1.json")
    damaged = [write(home / path, "{") for path in paths]
    cost = cli("cost")
    assert "good" in cost.stdout and all(str(path) in cost.stderr for path in damaged)
    assert "What bad has is left alone" in cli("gc", "--cloud", "aws", "--yes").stderr
    assert "Did you mean good?" in cli("status", "goood", status=2).stderr
    for name in ("aws/bad", "hosts"):
        shutil.rmtree(home / name)
