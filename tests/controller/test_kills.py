"""SIGKILL at each step of the hand-over and of the end: no machine is leaked or doubled."""

import shlex
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

import pytest
from controller.away import Away
from controller.rented import RUN, SCRIPT, check_weights, controllers, finish, hand_over, workers
from controller.test_from_anywhere import Computer

from gpulaunch import state_dir
from gpulaunch.clouds import registry
from gpulaunch.clouds.base import Observer, Request
from gpulaunch.clouds.rented import tags
from gpulaunch.clouds.rented.access import Keys
from gpulaunch.clouds.rented.ledger import Ledger
from gpulaunch.runs.controller.location import COPYING, Controller
from gpulaunch.runs.handle import spawn_supervisor
from supervisor.drill import Drill, on
from support import eventually, write
from testbed.cloud.host import LAPTOP
from testbed.webhook import Webhook

pytestmark = pytest.mark.default_cloud("aws")


@pytest.fixture
def drill(cli, monkeypatch):
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "6")
    return Drill(cli)


@pytest.fixture
def steps(cloud, drill):
    with Steps(cloud, drill) as steps:
        yield steps


class Steps(ExitStack):
    """Each method holds the run up at one step, and returns a test of whether it is there.

    Closing this lets the run go on.
    """

    def __init__(self, cloud, drill):
        super().__init__()
        self.cloud, self.drill = cloud, drill

    def begun(self):
        """The job has a new ledger, and no machine has been asked for since."""
        reached, opened = threading.Event(), threading.Event()

        def hook(call):
            if (job := Ledger.load(self.cloud.name, "job")) and not (job.pending or job.seen):
                reached.set()
                opened.wait()

        self.cloud.before_call.append(hook)
        self.callback(opened.set)
        return reached.is_set

    def requesting(self):
        return self._hold(self._is_controllers_launch, is_carried_out=False)

    def requested(self):
        return self._hold(self._is_controllers_launch)

    def booted(self):
        return self._hold(lambda call: call.changes and tags.LOGIN in repr(call.params))

    def installing(self):
        """The only step that is not held up: it takes seconds."""
        return lambda: any(Away(each.host).root.exists() for each in controllers(self.cloud))

    def proving(self):
        return self._hold(lambda call: call.machine and call.action == self.cloud.LAUNCH)

    def copying(self):
        self._once_proving(lambda: self.enter_context(state_dir.lock("job-job")))
        return lambda: (c := Controller.load(self.drill.record.files)) and c.stage == COPYING

    def starting(self):
        return self._hold_start_script('{wait}; exec {start} "$@"')

    def started(self):
        return self._hold_start_script('{start} "$@"; {wait}')

    def releasing_workers(self):
        return self._hold(self._is_ending_workers, is_carried_out=False)

    def released_workers(self):
        return self._hold(self._is_ending_workers)

    def stopping(self):
        return self._hold(lambda call: call.action == "StopInstances", is_carried_out=False)

    def waking(self):
        return self._hold(lambda call: call.action == "StartInstances")

    def releasing_controller(self):
        return self._hold(self._is_ending_controller, is_carried_out=False)

    def released_controller(self):
        return self._hold(self._is_ending_controller)

    def _is_controllers_launch(self, call):
        return call.action == self.cloud.LAUNCH and tags.CONTROLLER_ID in repr(call.params)

    def _is_ending_workers(self, call):
        return call.machine and call.action == self.cloud.TERMINATE

    def _is_ending_controller(self, call):
        return not call.machine and call.action == self.cloud.TERMINATE

    def _hold(self, is_the_call, is_carried_out=True):
        """Hold back the answer to the first such call, or lose the call itself."""
        reached, opened = threading.Event(), threading.Event()

        def hook(call):
            if not reached.is_set() and is_the_call(call):
                reached.set()
                call.dropped = not is_carried_out
                opened.wait()

        (self.cloud.after_call if is_carried_out else self.cloud.before_call).append(hook)
        self.callback(opened.set)
        return reached.is_set

    def _once_proving(self, action):
        def hook(call):
            if call.machine and call.action == self.cloud.LAUNCH:
                self.cloud.before_call.remove(hook)
                eventually(lambda: self.drill.record.launched)
                action()

        self.cloud.before_call.append(hook)

    def _hold_start_script(self, text):
        roots = []

        def wrap():
            [boss] = controllers(self.cloud)
            root = Away(boss.host).root
            there = shlex.quote(f"/{root.relative_to(boss.host.disk)}")
            wait = f"touch {there}/held; while [ -e {there}/hold ]; do sleep 0.1; done"
            (root / "start").rename(root / "real-start")
            script = text.format(start=f"{there}/real-start", wait=wait)
            write(root / "start", f"#!/bin/sh\n{script}\n", 0o755)
            self.callback(write(root / "hold").unlink, missing_ok=True)
            roots.append(root)

        self._once_proving(wrap)
        return lambda: roots and (roots[0] / "held").exists()


def reboot(cloud, boss):
    """SIGKILL for every process on it."""
    cloud.reboot(boss)
    cloud.settle([boss])


def start_and_kill(cloud, drill, is_there, *options):
    """Start a run, and kill the terminal and the supervisor once it is at a step."""
    terminal = drill.cli.start(*RUN, *on(cloud), *options, *SCRIPT)
    eventually(lambda: drill.record and is_there(), 180)
    terminal.kill()
    drill.kill_supervisor()


def check_the_end(cloud, drill):
    run = drill.cli.json("attach", "job")
    assert (run["state"], run["attempts"], run["released"]) == ("succeeded", 1, True), drill.said
    check_weights(drill.record.outputs.root)
    assert [each.type for each in cloud.instances.values()].count(cloud.small) == 1
    assert cloud.leftovers() == [] and drill.cli.json("ls") == []


HAND_OVER = ["booted", "installing", "proving", "copying", "starting", "started"]


@pytest.mark.long
@pytest.mark.sample("client-begun", "client-starting")
@pytest.mark.parametrize(
    ("victim", "step"),
    [
        *(("client", step) for step in ["begun", "requesting", "requested", *HAND_OVER]),
        *((victim, step) for victim in ("controller", "instance") for step in HAND_OVER),
    ],
)
def test_a_kill_during_the_hand_over(cloud, cli, drill, steps, victim, step):
    cloud.add_controller_role()
    most = []
    cloud.after_call.append(lambda call: most.append(len(controllers(cloud))))
    is_there = getattr(steps, step)()
    terminal = cli.start(*RUN, *on(cloud), *SCRIPT)
    eventually(lambda: drill.record and is_there(), 180)

    if victim == "client":
        terminal.kill()
        drill.kill_supervisor()
    elif victim == "controller":
        reboot(cloud, *controllers(cloud))
    else:
        cloud.reclaim(*controllers(cloud))
    steps.close()

    terminal = cli.start("attach", "job")
    if victim != "instance":  # Without that one, the client may go on by itself.
        drill.wait(lambda: Controller.load(drill.record.files).is_in_charge)
        eventually(lambda: not drill.supervisors())
        away = Away(controllers(cloud)[0].host)
        away.training()
        eventually(lambda: len(away.supervisors()) == 1)
        assert len(cloud.instances) == 2
    drill.training()
    finish(cloud)
    said = terminal.communicate(timeout=180)[1]
    assert terminal.returncode == 0, said
    check_the_end(cloud, drill)
    assert max(most) == 1


@pytest.mark.full
def test_a_run_that_was_killed_before_its_first_request_can_be_cancelled(cloud, cli, drill, steps):
    cloud.add_controller_role()
    start_and_kill(cloud, drill, steps.begun())
    steps.close()

    assert cli.json("cancel", "job")["state"] == "cancelled"
    assert cloud.leftovers() == [] and cli.json("ls") == []


@pytest.mark.full
@pytest.mark.parametrize("ledger", ["first", "second"])
def test_a_client_that_is_killed_as_it_makes_the_keys_still_owns_the_job(
    cloud, cli, drill, steps, monkeypatch, ledger
):
    """A job gets a second ledger when its first machines go as they boot."""
    cloud.add_controller_role()
    start_and_kill(cloud, drill, steps.begun())
    steps.close()
    job = Ledger.load(cloud.name, "job")
    if ledger == "second":
        with job.edit():
            job.bill.open(["i-gone"], 1.0, drill.record.started)
            job.bill.close(["i-gone"], drill.record.started + 1)
    else:
        shutil.rmtree(job.folder)

    client, request = registry.get(cloud.name), Request(1, rental=drill.record.spec.rental)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Keys, "secrets", Mock(side_effect=SystemExit))
        patch.setattr(client, "_give_up", Mock())  # A kill cleans nothing up.
        client.create("job", job.job_id, request, Observer())

    assert cli.json("cancel", "job")["state"] == "cancelled"
    assert cloud.leftovers() == [] and cli.json("ls") == []


@pytest.mark.full
def test_a_controller_that_stops_before_it_accepts_takes_over_when_it_is_started(
    cloud, cli, drill, steps
):
    cloud.add_controller_role()
    start_and_kill(cloud, drill, steps.starting())
    [boss] = controllers(cloud)
    cloud.stop(boss)  # As its own deadline does.
    cloud.settle([boss])
    steps.close()

    spawn_supervisor(drill.record, is_first=False)  # As its parent does, with no terminal.
    eventually(lambda: Controller.load(drill.record.files).is_in_charge)
    cli("status", "job")

    Away(boss.host).training()
    finish(cloud)
    check_the_end(cloud, drill)


@pytest.mark.full
def test_a_run_that_ended_before_the_client_knew_of_the_hand_over_is_not_trained_again(
    cloud, cli, drill, steps, bed
):
    cloud.add_controller_role()
    other = Computer(cli, bed, "other", has_own_key=True)
    start_and_kill(cloud, drill, steps.started(), "--team-keys", other.public_key)
    steps.close()
    Away(controllers(cloud)[0].host).training()
    other("connect", "job", "--cloud", cloud.name, "--region", cloud.region)
    finish(cloud)
    assert other.json("attach", "job")["state"] == "succeeded"
    drill.record.files.controller.touch()  # However slow this test is, it was a moment ago.

    assert "not known here how it ended" in cli("attach", "job", status=3).stderr

    assert len(cloud.instances) == 2 and cloud.leftovers() == []


@pytest.mark.long
@pytest.mark.sample("released_workers")
@pytest.mark.parametrize(
    "step", ["collecting", "releasing_workers", "released_workers", "notifying", "stopping"]
)
def test_a_kill_of_the_controller_during_the_end(cloud, cli, drill, steps, step):
    with Webhook(LAPTOP) as hook:
        boss, away = hand_over(cli, cloud, "--notify", hook.url)
        if step == "collecting":
            is_there = lambda: away.record.state != "running"  # noqa: E731
        elif step == "notifying":
            hook.status = lambda body: 503 if boss.host.boots == 1 else 200
            is_there = lambda: any(body["event"] == "succeeded" for body in hook.tried)  # noqa: E731
        else:
            is_there = getattr(steps, step)()
        with cloud.client_cut_off(hook.server_port):
            finish(cloud)
            eventually(is_there, 180)

            reboot(cloud, boss)
            steps.close()

            eventually(lambda: boss.state == "stopped", 300)
            assert workers(cloud) == [] and hook.first("succeeded")
    check_the_end(cloud, drill)


@pytest.mark.long
@pytest.mark.sample("released_controller")
@pytest.mark.parametrize("step", ["waking", "releasing_controller", "released_controller"])
def test_a_kill_of_the_client_that_fetches(cloud, cli, drill, steps, step):
    boss, _ = hand_over(cli, cloud)
    finish(cloud)
    eventually(lambda: boss.state == "stopped", 180)
    is_there = getattr(steps, step)()
    terminal = cli.start("attach", "job")
    eventually(is_there)

    terminal.kill()
    steps.close()

    check_the_end(cloud, drill)


@pytest.mark.full
def test_results_that_are_deleted_after_a_kill_are_fetched_again(cloud, cli, drill, steps):
    hand_over(cli, cloud)
    finish(cloud)
    is_there = steps.releasing_controller()
    terminal = cli.start("attach", "job")
    eventually(is_there, 180)
    terminal.kill()
    steps.close()

    shutil.rmtree(drill.record.output)

    check_the_end(cloud, drill)


@pytest.mark.full
@pytest.mark.parametrize("step", ["releasing_controller", "released_controller"])
def test_a_kill_of_the_client_that_fetches_a_sweep(cloud, cli, steps, step):
    cloud.add_controller_role()
    options = ("--name", "s", "--launcher", "none", "--detach", "--yes", *on(cloud))
    cli("sweep", *options, "--grid", "n=7", "--", "sh", "-c", "echo {n} >number")
    [boss] = controllers(cloud)
    eventually(lambda: boss.state == "stopped", 300)
    is_there = getattr(steps, step)()
    terminal = cli.start("attach", "s")
    eventually(is_there, 180)

    terminal.kill()
    steps.close()
    if step == "releasing_controller":  # It still has them.
        [fetched] = Path("gpulaunch-runs").rglob("number")
        fetched.unlink()

    [trial] = cli.json("attach", "s")["trials"]
    assert [path.read_text() for path in Path(trial["output"]).rglob("number")] == ["7\n"]
    assert cloud.leftovers() == [] and cli.json("ls") == []
