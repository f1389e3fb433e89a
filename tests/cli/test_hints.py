"""What a newcomer is told."""

import re

import pytest

from support import write


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["stauts"], "Did you mean 'status'?"),
        (["kill", "job"], "Did you mean 'down'?"),
        (["run", "--nnodes", "2", "--", "train.py"], "Did you mean '--machines'?"),
        (["up", "job", "--num-nodes=2"], "Did you mean '--machines'?"),
    ],
)
def test_a_near_miss_is_pointed_out(cli, words, hint):
    assert hint in cli(*words, status=2).stderr


def test_a_job_that_has_ended_is_not_just_unknown(cli):
    cli("run", "--name", "train", "--launcher", "none", "--", "true")
    assert "gpulaunch ls --all" in cli("ls").stderr
    said = cli("ssh", "train", status=2).stderr
    assert "have been released" in said and "--keep" in said
    assert "Did you mean train?" in cli("logs", "trian", status=2).stderr


def test_long_help_has_headings_with_the_commands_own_options_first(cli):
    shown = cli("run", "--help").stdout
    assert re.findall(r"^(\w[\w ]*):$", shown, re.M)[:3] == ["Options", "Where", "Environment"]
    assert "--max-cost" in shown.partition("\nLimits:\n")[2].partition("\n\n")[0]


def test_a_dry_run_warns_of_an_image_with_no_torch(cli):
    write("train.py")

    def plan(*options):
        return cli("run", "--dry-run", "--machines", 3, *options, "--", "train.py").stdout

    shown = plan("--cloud", "aliyun")
    assert "the image gpu has no torch" in shown
    assert re.findall(r"\$address_\w+ stands", shown) == ["$address_I stands"]
    assert "no torch" not in plan("--cloud", "aliyun", "--setup", "pip install torch")
    assert "no torch" not in plan("--cloud", "aws")


def test_the_question_about_the_price_warns_of_it_too(cli, aliyun):
    write("train.py")
    where = ("--cloud", "aliyun", "--instance-type", aliyun.small)
    assert "has no torch" in cli("run", *where, "--", "train.py", status=2).stderr
    assert not aliyun.instances
