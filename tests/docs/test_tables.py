"""The tables that are written by hand list what the product has."""

import inspect
import json
import re

import pytest

import gpulaunch
import gpulaunch_training
from docs import manual
from docs.manual import ROOT
from gpulaunch_training.imagenet import options, prepare


def words(page):
    return {w for span in manual.spans(ROOT / page) for w in re.findall(r"[\w-]+", span)}


def members(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def test_every_public_name_is_described():
    names = set(gpulaunch.__all__).union(
        *map(members, (gpulaunch.Job, gpulaunch.Task, gpulaunch.Run))
    )
    assert not names - words("docs/python.md")
    text = (ROOT / "docs/training.md").read_text()
    assert not set(gpulaunch_training.__all__) - set(re.findall(r"\w+", text))


def test_signatures_are_the_real_ones():
    owners, checked = (gpulaunch, gpulaunch.Task, gpulaunch.Job, gpulaunch.Run), 0
    for span in manual.spans(ROOT / "docs/python.md"):
        if found := re.fullmatch(r"(\w+)\(([\w*, ]+)\)", span):
            function = next(
                getattr(owner, found[1]) for owner in owners if hasattr(owner, found[1])
            )
            real = [name for name in inspect.signature(function).parameters if name != "self"]
            shown = re.findall(r"\w+", found[2])
            assert shown == [name for name in real if name in shown], span
            missing = set(real) - words("docs/python.md")  # The rest may be in sentences.
            assert not missing, f"docs/python.md lacks {missing} of {found[1]}"
            checked += 1
    assert checked > 10


@pytest.mark.parametrize("module", [options, prepare])
def test_every_option_of_the_trainer_is_described(module):
    flags = {flag for action in module._parser()._actions for flag in action.option_strings}
    assert not flags - words("docs/imagenet.md") - {"-h", "--help"}


def test_every_field_of_the_json_is_described(cli):
    page = (ROOT / "docs/commands.md").read_text().partition("## JSON")[2]

    def check(opening, value):
        row = next(line for line in page.splitlines() if line.startswith(f"| {opening}"))
        assert value and not value.keys() - set(re.findall(r"`(\w+)`", row)), row

    check("a job", cli.json("up", "job"))
    command = ("--name", "job", "--launcher", "none", "--", "echo", "hello")
    check("a dry run |", plan := cli.json("run", "--dry-run", *command))
    check("a dry run |", plan["machines"][0])
    check("a run", run := cli.json("run", *command))
    check("a receipt", run["receipt"])
    check("a job", job := cli.json("status", "job"))
    check("a job", job["tasks"][0])
    check("`logs`", json.loads(cli("logs", "job", "--json").stdout))
    check("`exec`", cli.json("exec", "job", "--", "true")[0])
    check("`sync`", cli.json("sync", "job"))
    check("`cost`", cli.json("cost", "job"))
    check("`images`", cli.json("images")[0])
    assert not cli.json("why", "job").keys() - words("docs/diagnosis.md")
