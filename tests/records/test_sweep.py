"""What a sweep has stored."""

import json

from records.samples import ROOT, lay_out

from gpulaunch.clouds.rented import tags


def test_an_ended_sweep_is_shown_and_resumed(cli, home, project):
    lay_out(ROOT / "6-sweep/sweep", home, project)
    trials = cli.json("status", "tried")["trials"]
    assert [(trial["parameters"], trial["state"], trial["run"]) for trial in trials] == [
        ({"how": "end"}, "succeeded", 1),
        ({"how": "fail"}, "failed", 2),
    ]
    assert "[t2 m0 r0]" in cli("logs", "tried").stdout
    again = ("--name", "tried", "--resume", "--dry-run", "--grid", "how=fail,end")
    planned = cli.json("sweep", *again, "--launcher", "none", "--", "python3", "count.py", "{how}")
    assert [trial["parameters"] for trial in planned["trials"]] == [{"how": "fail"}]


def test_the_tags_of_its_job_name_it():
    made = json.loads((ROOT / "8-container-and-marks/sweep/tags.json").read_text())
    assert tags.sweep_of(made["tags"]) == ("tried", made["token"])
