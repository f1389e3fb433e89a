"""Mistakes that a dry run shows, since a real one would find them only after renting."""

import pytest

from support import write

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def plan(cli):
    write("train.py")
    return lambda *words, **how: cli("run", "--dry-run", *words, **how)


@pytest.mark.parametrize("word", ["train.py --lr 0.1", "train.py 3", "make all", "a/b --lr=1"])
def test_a_whole_command_as_one_word(plan, word):
    refused = plan("--cloud=aws", "--setup=true", "--", word, status=2)
    assert f"{word.split()[0]} and what follows it are given as one word" in refused.stderr


def test_a_script_with_such_a_name_runs(plan):
    write("my -best.py")
    assert "'my -best.py'" in plan("--", "my -best.py").stdout


def test_arguments_that_are_probably_not_what_was_meant(plan):
    sound = ("--note", "a b", "--tag=a b", "{output_dir}", "${OUTPUT_DIR}")
    assert "warning" not in plan("--", "train.py", *sound).stdout
    shown = plan("--", "train.py", "--lr 0.1", "{checkpoint-dir}/a", "{OUTPUT_DIR}").stdout
    assert "--lr and what follows it reach the script as one argument" in shown
    assert "{checkpoint-dir} is not replaced; {checkpoint_dir} would be" in shown
    assert "{OUTPUT_DIR} is not replaced; {output_dir} would be" in shown


@pytest.mark.parametrize(
    ("provider", "region"),
    [("aws", "us-east-1a"), ("aws", "cn-hangzhou"), ("aliyun", "cn-beijing-h"), ("aliyun", "a")],
)
def test_what_cannot_be_a_region(plan, provider, region):
    refused = plan("--cloud", provider, "--region", region, "--", "train.py", status=2)
    assert f"'{region}' is not a region of" in refused.stderr


@pytest.mark.parametrize(
    ("provider", "regions"),
    [("aws", "us-gov-west-1,cn-north-1,all"), ("aliyun", "cn-shanghai-finance-1,ap-southeast-1")],
)
def test_less_usual_regions_are_taken(plan, provider, regions):
    shown = plan("--cloud", provider, "--region", regions, "--", "train.py").stdout
    assert f"RunInstances in {regions.split(',')[0]}" in shown


def test_an_image_in_another_case_or_misspelt(plan):
    shown = plan("--cloud=aws", "--image=PyTorch", "--", "train.py").stdout
    assert "source /opt/pytorch/bin/activate" in shown
    assert "not a named image" not in shown
    shown = plan("--cloud=aws", "--image=pytroch", "--", "train.py").stdout
    assert '"pytroch" is not a named image (pytorch, base, base-arm64, controller)' in shown
