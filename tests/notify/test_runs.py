"""What --notify tells of a run."""

import os
import threading

import pytest

import gpulaunch
from gpulaunch.runs.record import latest_run
from supervisor.drill import Drill, on
from support import eventually, find, write
from testbed.webhook import TOKEN

RUN = ("run", "--name", "job", "--launcher", "none")


def files_with_the_secret(*roots):
    files = (path for root in roots for path in find(root) if path.is_file())
    return [path.name for path in files if TOKEN.encode() in path.read_bytes()]


@pytest.mark.default_cloud("aws")
def test_each_event_is_sent_once_with_its_cause_and_cost(cli, cloud, webhook, home, project):
    drill = Drill(cli).start(*on(cloud), "--machines", 2, "--notify", webhook.url)
    drill.training()
    drill.wait(lambda: drill.record.notified)
    assert files_with_the_secret(home, project) == ["notify.json"]
    assert drill.record.files.notify_urls.stat().st_mode & 0o777 == 0o600
    drill.kill_supervisor()
    drill.pick_up()
    drill.preempt(1)
    drill.training(1)
    run = drill.finish()
    last = eventually(lambda: webhook.first("succeeded"))
    events = [event for event in webhook.events if event != "at_risk"]
    assert events == ["started", "machine_lost", "recovered", "succeeded"]
    assert webhook.first("machine_lost")["message"] == "machine 1 was taken back"
    assert "on 2 machines, from a checkpoint" in webhook.first("recovered")["message"]
    assert (last["name"], last["run"], last["currency"]) == ("job", 1, run["receipt"]["currency"])
    assert 0 < webhook.taken[0]["cost"] < last["cost"] == pytest.approx(run["receipt"]["cost"])
    assert "have been released" in last["message"] and TOKEN not in str(webhook.taken)
    eventually(lambda: not drill.record.files.notify_urls.exists())
    assert files_with_the_secret(home, project) == []


def test_a_service_that_hangs_and_then_fails_delays_nothing(cli, project, webhook):
    has_ended = threading.Event()
    answers = iter([503, 503])
    webhook.status = lambda body: has_ended.wait() and next(answers, 200)
    script = 'echo "ValueError: $PASS is wrong" >&2; exit 1'
    options = ("--secret", "PASS", "--", "bash", "-c", script)
    try:
        done = cli(
            *RUN, *options, env={"GPULAUNCH_NOTIFY": webhook.url, "PASS": "hunter22"}, status=1
        )
    finally:
        has_ended.set()
    assert TOKEN not in done.stdout + done.stderr
    failed = eventually(lambda: webhook.first("failed"))
    assert webhook.events == ["started", "failed"]
    assert "ValueError: ******** is wrong" in failed["message"] and failed["cost"] is None


def test_a_hang_is_sent_and_a_refusal_stays_on_show(cli, project, webhook, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_HANG_WARNING", "2")
    write("train.py", "import time; time.sleep(900)")
    webhook.status = lambda body: 404
    job = gpulaunch.make_job("job", cloud="local")
    job.sync()
    run = job.launch(["train.py"], launcher="none", notify=webhook.url)
    eventually(lambda: latest_run("job").risks)
    shown = cli("status", "job").stdout
    assert "http://127.0.0.1/..." in shown and "404" in shown and TOKEN not in shown
    webhook.status = lambda body: 200
    assert "no progress" in eventually(lambda: webhook.first("hang"))["message"]
    eventually(lambda: not latest_run("job").risks)
    run.cancel()
    eventually(lambda: webhook.first("cancelled"))
    assert webhook.events == ["started", "hang", "cancelled"]


@pytest.mark.full
def test_a_limit_is_announced_and_other_urls_hear_of_one_that_fails(cli, project, webhook):
    urls = ("--notify", "http://127.0.0.1:9/gone", "--notify", webhook.url)
    cli(*RUN, *urls, "--max-time", "40s", "--", "sleep", "900", status=4)
    assert "limit" in eventually(lambda: webhook.first("failed"))["message"]
    assert webhook.events == ["started", "at_risk", "limit_near", "failed"]
    assert "was not sent" in webhook.first("at_risk")["message"]
    assert "gpulaunch extend job" in webhook.first("limit_near")["message"]


def test_a_dry_run_shows_only_labels_and_sends_nothing(cli, project, home, webhook):
    write(home / "config.yaml", f"notify: dingtalk://{TOKEN.replace('-', '')}")
    options = (*RUN[1:], "--dry-run", "--notify", webhook.url, "--", "true")
    assert cli.json("run", *options)["notify"] == ["dingtalk://...", "http://127.0.0.1/..."]
    assert "# Notify dingtalk://..., http://127.0.0.1/..." in cli("run", *options).stdout
    assert not webhook.tried


@pytest.mark.parametrize(
    "url",
    [
        *(f"hooks.slack.com/{TOKEN}", f"slak://{TOKEN}", "https://", ""),
        *(f"http://127.0.0.1:80a/{TOKEN}", f"http://a..invalid/{TOKEN}"),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(cli, project, url):
    done = cli(*RUN, "--notify", url, "--", "true", status=2)
    assert "--notify" in done.stderr and TOKEN not in done.stderr
    assert not os.path.exists("runs") and not latest_run("job")
