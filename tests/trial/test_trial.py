"""`doctor --trial`, on the simulated clouds."""

import json
import re
import signal
from pathlib import Path

import pytest

from docs import manual
from gpulaunch import state_dir
from gpulaunch.common.state_files import is_held
from support import eventually, write
from testbed.cloud import gpus

ROOT = Path(__file__).parents[2]
# The stand-ins for CUDA compute nothing, so an all-reduce would fail on them.
NO_TORCH = {"aws": ("--image", "base"), "aliyun": ()}
ALWAYS = ("machines", "login", "software", "watchdog", "CUDA", "traffic", "sync", "checkpoint")


def trial(cloud, *more):
    return "doctor", "--cloud", cloud.name, "--trial", *more


def levels(done):
    return {step["step"]: step["level"] for step in json.loads(done.stdout)["steps"]}


def report(project):
    [path] = project.glob("gpulaunch-trial-*.txt")
    return path.read_text()


def await_cleanup():
    [lock] = state_dir.home().glob("trials/*/lock")
    eventually(lambda: not is_held(str(lock)))


def allow_only_the_first_policy(cloud):
    """Enforce what the first release documented, which users still have."""
    if cloud.name == "aws":
        cloud.policy = json.loads((ROOT / "tests/clouds/aws/first_policy.json").read_text())
        return
    policy = manual.policy("aliyun")
    actions = {name for part in policy["Statement"] for name in part["Action"]}
    cloud.access.allowed = actions - {"quotas:ListProductQuotas", "ecs:GetInstanceConsoleOutput"}


@pytest.mark.default_cloud("aws")
def test_a_trial_passes_and_leaves_nothing_but_its_report(cli, cloud, project, home, monkeypatch):
    gpus.install(cloud, monkeypatch)
    allow_only_the_first_policy(cloud)
    write(home / "config.yaml", f"instance_type: {cloud.large}\nsetup: exit 1\nmax_time: 12h\n")
    done = cli(*trial(cloud, *NO_TORCH[cloud.name], "--yes", "--json"))

    found = levels(done)
    own = ["deadline"] if cloud.name == "aws" else ["release time", "limit enforcer"]
    for step in (*ALWAYS, "replacement", *own, "release", "nothing left"):
        assert found[step] == "ok", done.stdout
    assert found["bucket"] == found["all-reduce"] == "skipped"
    assert (found["deadline"] == "skipped") == (cloud.name == "aliyun")
    rented = list(cloud.instances.values())
    cheapest = min((kind for kind in cloud.types.values() if kind.gpus), key=lambda k: k.price)
    assert [(i.type, i.market) for i in rented] == [(cheapest.name, "spot")] * 3
    assert cloud.leftovers() == [] and cli.json("ls") == []
    await_cleanup()

    text = report(project)
    assert re.search(r"^ok +replacement ", text, re.MULTILINE) and "did not reach" not in text
    account = re.search(r"in account (\d+)", done.stdout)[1]
    assert not any(word in text for word in (account, str(home), *(i.id for i in rented)))
    assert not re.search(r"\d+\.\d+\.\d+\.\d+", text)


def test_it_says_the_most_that_it_can_cost_and_rents_only_with_consent(cli, aws, project):
    aws.set_price(0.5)
    aws.set_price(0.6, zone=aws.zones[1])
    said = cli(*trial(aws, "--instance-type", aws.small), status=2).stderr
    assert "At worst, compute costs $1.20." in said and "--yes" in said  # 3 x 40 min x $0.60.
    assert not aws.instances and not list(project.iterdir())

    aws.set_quota(0)
    assert "FAILED" in cli(*trial(aws, "--yes"), status=3).stdout
    assert not aws.instances and "FAILED" in report(project)


def test_a_dry_run_needs_no_credentials_and_bad_options_are_refused(cli, project):
    on_aws = ("doctor", "--cloud", "aws", "--trial")
    assert "compute costs 2 machine-hours" in cli(*on_aws, "--dry-run").stdout
    plan = cli.json("doctor", "--cloud", "aliyun", "--trial", "--dry-run", "--max-price", 2)
    assert "release time" in plan["steps"] and plan["requests"]
    assert "compute costs 7.30." in " ".join(plan["cost"])  # 3 x (40 + 33) min x 2.
    for arguments, cause in [
        (("doctor", "--trial"), "needs --cloud"),
        (("doctor", "--dry-run"), "need --trial"),
        ((*on_aws, "job"), "takes no NAME"),
        ((*on_aws, "--machines", 8), "takes no --machines"),
        ((*on_aws, "--shared-fs"), "takes no --shared-fs"),
        ((*on_aws, "--max-time", "off"), "needs a deadline"),
        ((*on_aws, "--checkpoint-store", "s3://any/f", "--secret", "UNSET"), "UNSET is not set"),
    ]:
        assert cause in cli(*arguments, status=2).stderr
    assert not list(project.iterdir())


@pytest.mark.full
def test_steps_fail_each_by_itself_and_the_others_go_on(cli, aws, project, monkeypatch):
    """The machines have torch, but no GPU driver and no watchdog, and cannot be released."""
    monkeypatch.setenv("GPULAUNCH_CUDA_TIMEOUT", "1")
    process, found = cli.start(*trial(aws, "--yes")), {}
    for line in process.stdout:
        level, step = line[:9].strip(), line[9:25].strip()
        found[step] = level
        if step in ("machines", "replacement"):
            process.send_signal(signal.SIGSTOP)
            for instance in aws.living():
                if instance.state == "running":
                    instance.host.root("systemctl stop gpulaunch-guard.service")
            if step == "replacement":
                aws.fail(aws.TERMINATE, "denied", times=1000)
            process.send_signal(signal.SIGCONT)
    errors = process.communicate()[1]
    assert process.returncode == 3 and "5 checks failed" in errors, report(project)
    failed = [step for step, level in found.items() if level == "FAILED"]
    assert failed == ["watchdog", "CUDA", "deadline", "release", "nothing left"]
    assert found["all-reduce"] == found["replacement"] == "ok"
    assert "these still bill: instance <id>" in report(project)
    await_cleanup()


@pytest.mark.full
def test_no_capacity_fails_the_first_step_and_skips_the_others(cli, cloud):
    cloud.no_capacity()
    found = levels(cli(*trial(cloud, "--yes", "--json"), status=3))
    assert found["machines"] == "failed" and found["nothing left"] == "ok"
    assert {found[step] for step in (*ALWAYS[1:], "replacement", "deadline")} == {"skipped"}


@pytest.mark.full
@pytest.mark.parametrize(
    ("number", "after"),
    [(signal.SIGINT, "sync"), (signal.SIGKILL, "sync"), (signal.SIGKILL, "request")],
    ids=["ctrl_c", "killed", "killed_while_renting"],
)
def test_an_interrupted_trial_leaves_nothing(cli, cloud, project, monkeypatch, number, after):
    gpus.install(cloud, monkeypatch)
    process = cli.start(*trial(cloud, *NO_TORCH[cloud.name], "--yes", "--no-spot"))
    if after == "request":
        eventually(cloud.living)
    else:
        assert any(re.match(f"ok +{after} ", line) for line in process.stdout)
    process.send_signal(number)
    output, errors = process.communicate()
    if number == signal.SIGINT:
        assert process.returncode == 130 and re.search("ok +nothing left", output), output + errors
    else:
        await_cleanup()
    assert cloud.leftovers() == [] and cli.json("ls") == []
    assert "did not reach its end" in report(project)
