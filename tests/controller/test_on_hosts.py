"""Runs on the user's hosts that another of their hosts supervises."""

import json
from pathlib import Path

import pytest
from controller.away import Away, flag, give_cron

from supervisor import lockstep
from supervisor.drill import Drill
from support import eventually, write
from testbed.bed import LAPTOP
from testbed.webhook import Webhook

CANARY = "canary-7fQx92LmWp"


@pytest.fixture
def drill(cli, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "6")
    return Drill(cli)


@pytest.mark.long
def test_a_run_recovers_finishes_and_reports_with_the_laptop_gone(bed, drill, cli):
    first, second, spare, boss = bed.boot(4)
    workers = [first, second, spare]
    give_cron(boss)
    before = [(host.files(), (host.home / ".ssh/authorized_keys").read_text()) for host in workers]
    write("../data/words", "from the laptop")
    setup = 'test "$TOKEN" && test "$(cat "$GPULAUNCH_DATA_DIR/words")" = "from the laptop"'
    away = Away(boss)
    with Webhook(LAPTOP) as hook:
        started = cli(
            *("run", "--name", "job", "--launcher", "none", "--detach", "--machines", 2),
            *("--hosts", bed.hosts_file(workers), "--controller", boss.name, "--notify", hook.url),
            *("--secret", "TOKEN", "--data", "../data", "--setup", setup),
            *("--", "lockstep.py", "--every", 10),
            env={"TOKEN": CANARY},
        )
        assert "h4 has taken over. It is safe to shut the laptop." in started.stderr, drill.said
        eventually(lambda: not drill.supervisors())
        with bed.laptop_cut_off(hook.server_port):
            away.training()
            away.backed_up()
            first.kill()
            away.training(1)
            assert any("lockstep" in line for line in spare.processes())

            away.backed_up()
            second.kill()
            spare.kill()
            away.wait(lambda: "trying again" in away.said.rpartition("Restored")[2])
            for host in workers:
                host.start()
            away.training(2)
            flag(workers, "finish")
            eventually(lambda: hook.first("succeeded"), 180)
            keys = [host.home / ".ssh/authorized_keys" for host in workers]
            eventually(lambda: [p.read_text() for p in keys] == [text for _, text in before])

    assert hook.events.count("started") == 1 and hook.events.count("recovered") >= 2
    assert CANARY not in json.dumps(hook.taken)
    eventually(lambda: [host.files() for host in workers] == [files for files, _ in before])
    stored = [path for path in away.root.rglob("*") if path.is_file()]
    assert [path for path in stored if CANARY.encode() in path.read_bytes()] == []
    result = json.loads(next(Path(away.output).rglob("result.json")).read_text())
    assert result["weights"] == lockstep.undisturbed(result["steps"], 2)
    assert "Traceback" not in (away.folder / "supervisor.log").read_text()
