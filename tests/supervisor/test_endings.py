"""How a run ends when its script is asked to stop: by a cancel, a notice or the deadline."""

import _socket
import json
import os
import socket
import subprocess
import sys
import textwrap
from urllib.parse import urlsplit

import pytest

from gpulaunch.agent.peers import PeerClient
from gpulaunch.agent.run import stranded
from gpulaunch.common import metadata
from gpulaunch.supervisor.attempt.last_save import expects_save
from gpulaunch.supervisor.policy import actions, events
from gpulaunch_training._hook._gpulaunch_stop_reads import StopFileReads
from supervisor.test_policy import Policy
from support import tree, write

RUN = ("run", "--name", "job", "--launcher", "none", "--detach")
OBEDIENT = """
    import os, pathlib, time
    state = pathlib.Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"], "state")
    if state.exists():
        raise SystemExit(print("resumed from", state.read_text()))
    stop_file = os.environ["GPULAUNCH_STOP_FILE"]
    print("up")
    while not os.path.exists(stop_file):
        time.sleep(0.02)
    with state.open("w") as file:
        print("half", end=" ", file=file, flush=True)
        while not os.path.exists(os.environ["GPULAUNCH_SCRATCH_DIR"] + "/go"):
            time.sleep(0.02)
        file.write("and the rest")
"""
PLAIN = """
    import os, time
    print("up")
    while not os.path.exists(os.environ["GPULAUNCH_SCRATCH_DIR"] + "/go"):
        time.sleep(0.02)
"""


def start(drill, script, *options):
    write("train.py", script)
    drill.cli(*RUN, *options, "--", "train.py")
    drill.wait(lambda: "up\n" in drill.log(0))


def cancel_in_mid_save(drill):
    start(drill, OBEDIENT)
    cancelling = drill.cli.start("cancel", "job")
    drill.wait(lambda: "Waiting for the workers to save" in drill.said)
    return cancelling


def test_a_cancel_lets_a_save_finish_and_the_next_run_resumes_from_it(drill):
    cancelling = cancel_in_mid_save(drill)
    drill.wait(lambda: drill.record.files.journal.read_text().count("waiting for the save") > 3)
    drill.flag("go")
    assert cancelling.wait() == 0 and drill.record.state == "cancelled"
    resumed = drill.cli(*RUN[:-1], "--resume", "--", "train.py")
    assert "resumed from half and the rest" in resumed.stdout


@pytest.mark.parametrize("again", ["cancel", pytest.param("down", marks=pytest.mark.full)])
def test_a_second_request_ends_the_save_and_says_so(drill, again):
    cancelling = cancel_in_mid_save(drill)
    drill.cli(again, "job")
    assert cancelling.wait() == 0 and drill.record.state == "cancelled"
    assert "ended in the middle of a save" in drill.said


@pytest.mark.full
def test_a_cancel_does_not_wait_for_a_script_that_ignores_the_stop_file(drill):
    start(drill, "    import os; os.environ.copy()" + PLAIN)
    drill.cli("cancel", "job")
    assert drill.record.state == "cancelled" and "Waiting" not in drill.said


@pytest.mark.parametrize(
    ("heeds", "quiet", "writing", "waited", "save_seconds", "expected"),
    [
        (True, None, {}, 100, 0, True),  # It may be finishing its step.
        (True, 900, {}, 121, 0, False),
        (True, 900, {}, 121, 100, True),
        (True, 3, {}, 900, 0, True),  # Between two files.
        (False, 0, {}, 5, 100, False),
        (False, 0, {"state": 0}, 900, 0, True),
        (False, 60, {"held open": 60}, 5, 0, False),
    ],
)
def test_when_a_save_is_expected(heeds, quiet, writing, waited, save_seconds, expected):
    idle = {"heeds": False, "quiet": None, "writing": {}}
    machine = {"heeds": heeds, "quiet": quiet, "writing": writing}
    assert expects_save([idle, machine], False, waited, save_seconds) == expected


def test_the_policy_ends_the_wait_for_a_save():
    def cancelled():
        run = Policy()
        assert run(events.Cancelled(may_save=True)) == [actions.AwaitSave(), actions.AskToStop()]
        assert run.after(600) == []
        return run

    assert cancelled()(events.NoSaveComing()) == [actions.Halt()]
    assert cancelled()(events.Cancelled()) == [actions.Halt()]
    assert cancelled().after(3000) == [actions.Halt()]
    assert actions.AwaitSave() in cancelled()(events.Opened(is_cancelled=True, may_save=True))
    trains_on = cancelled()
    assert trains_on(events.Saved(True, 10)) == trains_on.after(149) == []
    assert trains_on.after(1) == [actions.Halt()]
    down = Policy()
    assert down(events.Cancelled()) == [actions.AskToStop()] and down.after(5) == [actions.Halt()]


def test_a_plain_script_that_ends_during_a_notice_has_succeeded(drill):
    start(drill, PLAIN + "    open('model', 'w').write('trained')\n")
    conn = drill.conn(0)
    root = f"{conn.facts.state}/runs/1"
    conn.agent.give_notice(root=root, seconds=120, returns=False)
    drill.wait(lambda: os.path.exists(f"{root}/stop-0"))
    drill.flag("go")
    run = drill.cli.json("attach", "job")
    assert (run["state"], run["attempts"]) == ("succeeded", 1)
    assert tree(drill.record.outputs.outputs) == {"model": "trained"}


def test_an_exit_that_may_be_a_stop_is_explained_at_the_deadline():
    run = Policy()
    run.tick = events.Tick(run.now + 10, run.now + 100)
    run.after(20)
    [end] = run(events.Ended(was_asked=True))
    assert end.failure.status == 4 and "$GPULAUNCH_COMPLETE_FILE" in end.failure.message


CHILD = "'until [ -e stop ]; do sleep .02; done'"
WATCHER = "'until [ -e stop ]; do sleep .02; done &'"
# What a script does before the stop file appears, and after; whether it counts as asked, and as
# one that heeds the file.
SCRIPTS = {
    "plain": ("", "", False, False),
    "forks": ("", "os.wait() if os.fork() else os._exit(0)", False, False),
    "an early child": (
        "subprocess.run('true'); os.system('true'); time.sleep(2)",
        "",
        False,
        False,
    ),
    "fails": ("", "sys.exit(1)", True, False),
    "reads": ("os.getenv('GPULAUNCH_' + 'STOP_FILE')", "", True, True),
    "reads bytes": ("os.environb[b'GPULAUNCH_' + b'STOP_FILE']", "", True, True),
    "copies": ("os.environ.copy()", "", True, False),
    "a fork reads": ("os.wait() if os.fork() else os._exit(not dict(os.environ))", "", True, False),
    "a late child": (f"child = subprocess.Popen({CHILD}, shell=True)", "child.wait()", True, False),
    "a watcher in the background": (f"os.system({WATCHER}); time.sleep(2)", "", True, False),
    "a child's watcher": (f"subprocess.run({WATCHER}, shell=True); time.sleep(2)", "", True, False),
    "system": ("", "os.system('true')", True, False),
    "exec": ("", "os.execvp('true', ['true'])", True, False),
    "signalled": ("", "os.kill(os.getppid(), 15); time.sleep(.5)", True, False),
}


def run_shim(tmp_path, before, after, wrapper=(), **env):
    script = f"""
        import os, subprocess, sys, time
        {before}
        open("stop", "w").close()
        {after}
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    env |= {"RANK": "0", "GPULAUNCH_LOG_DIR": str(tmp_path)}
    env["GPULAUNCH_STOP_FILE"] = str(tmp_path / "stop")
    shim = [sys.executable, "-m", "gpulaunch_training.worker", *wrapper, sys.executable, "train.py"]
    subprocess.run(shim, env=os.environ | env, cwd=tmp_path, check=True)
    assert (tmp_path / "rank-0.log").read_text() == ""
    ending = json.loads((tmp_path / "rank-0.exit").read_text())
    return ending["asked"], (tmp_path / "rank-0.heeds").exists()


@pytest.mark.parametrize("kind", SCRIPTS)
def test_the_shim_knows_when_a_script_cannot_have_seen_the_stop_file(tmp_path, kind):
    before, after, *expected = SCRIPTS[kind]
    assert list(run_shim(tmp_path, before, after)) == expected


def test_a_script_that_asks_the_cloud_may_know_of_a_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(_socket, "getaddrinfo", lambda *_: [])  # Nothing is looked up.
    (unread := tmp_path / "rank-0.unread").touch()
    for service in metadata.SERVICES.values():
        StopFileReads(str(tmp_path / "rank-0"))._watch_lookups()
        socket.getaddrinfo("localhost", 80)
        assert unread.exists()
        socket.getaddrinfo(urlsplit(service.address).hostname, 80)
        assert not unread.exists()
        unread.touch()


def test_workers_that_wait_for_a_machine_that_was_taken_are_stranded(monkeypatch):
    monkeypatch.setattr(stranded, "_PAUSE_SECONDS", 0)

    def is_stranded(answers):
        def ask(verb):
            if not answers.pop(0):
                raise TimeoutError

        peers = [PeerClient(lambda verb: True), PeerClient(ask)]
        return stranded.is_stranded(peers, lambda: bool(answers))

    assert is_stranded([True] * 5 + [False] * 21)
    assert not is_stranded([False] * 19 + [True] + [False] * 19)


def test_a_wrapper_may_have_seen_the_stop_file(tmp_path):
    wrapper = ("sh", "-c", ': "$GPULAUNCH_STOP_FILE"; exec "$@"', "sh")
    assert run_shim(tmp_path, "", "", wrapper) == (True, True)


@pytest.mark.full
def test_distributed_training_with_torch_does_not_count_as_reading(tmp_path):
    train = (
        "import warnings; warnings.simplefilter('ignore'); import torch; "
        "torch.distributed.init_process_group('gloo', f'file://{os.getcwd()}/group', "
        "rank=0, world_size=1); "
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)); "
        "model(torch.ones(1)).backward(); torch.optim.SGD(model.parameters()).step(); "
        "list(torch.utils.data.DataLoader([1], num_workers=1)); time.sleep(2)"
    )
    after = "torch.distributed.destroy_process_group()"
    assert run_shim(tmp_path, train, after) == (False, False)
