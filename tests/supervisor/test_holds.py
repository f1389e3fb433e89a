"""Which machines wait for the client past the idle limit."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpulaunch.agent.files import results
from gpulaunch.agent.run.hold import Hold, machines_ahead
from gpulaunch.cluster import machines
from gpulaunch.common.run_folder import RunFolder
from supervisor.drill import instance, on
from support import eventually, write


@contextmanager
def asleep(drill):
    supervisor = drill.supervisor()
    os.kill(supervisor, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(supervisor, signal.SIGCONT)


def test_one_machine_is_held_for_a_checkpoint_until_the_client_has_it(drill):
    drill.start("--machines", 4).training()
    conns = machines.find("job")
    roots = [Path(conn.facts.state, "runs/1") for conn in conns]

    def held():
        return [index for index, root in enumerate(roots) if (root / "uncollected").exists()]

    def blobs(index):
        return {path.name for path in roots[index].glob("generations/blobs/*")}

    drill.save()
    first = drill.record.newest_generation
    eventually(lambda: all((root / "downloaded").exists() for root in roots))
    assert (roots[1] / "downloaded").read_text() == first
    with asleep(drill):
        # Too short to train through, so the workers save and stop at once.
        conns[0].agent.give_notice(root=str(roots[0]), seconds=5, returns=False)
        eventually(lambda: 3 in held() and not {1, 2} & set(held()))
        newest = max(roots[3].glob("generations/*.json"))
        assert newest.stem > first
        named = {blob for index in range(4) for blob in blobs(index) if blob in newest.read_text()}
        eventually(lambda: named <= blobs(3))
        conns[3].agent.give_notice(root=str(roots[3]), seconds=900, returns=False)
        eventually(lambda: 1 in held())  # The others no longer rely on it.
        (roots[1] / "downloaded").write_text(newest.stem)
        eventually(lambda: not held())


@pytest.mark.full
def test_no_machine_waits_for_a_checkpoint_that_the_sleeping_client_has(drill, aws):
    drill.start(*on(aws), "--machines", 4, "--idle-timeout", "8s").training()
    drill.save()
    drill.backed_up()
    conn = drill.conn(0)
    root = f"{conn.facts.state}/runs/1"
    eventually(lambda: conn.agent.file_kinds([f"{root}/downloaded"])[0])
    conn.close()
    with asleep(drill):
        aws.reclaim(instance(aws, 2))
        for each in aws.living():  # As the time-out of a collective would.
            each.host.root(f"kill $(cat {root}/logs/attempt-0/*.pid) || true")
        eventually(lambda: not aws.living())
    assert drill.training(1) > 0
    drill.finish()
    assert aws.leftovers() == []


def test_machines_with_outputs_come_first_and_no_two_rely_on_each_other():
    answers = {machine: {"has_outputs": machine == 5} for machine in range(7)}
    order = sorted(answers, key=lambda machine: len(machines_ahead(machine, answers)))
    assert order == [5, 0, 3, 6, 1, 4, 2]
    for place, machine in enumerate(order):
        assert set(machines_ahead(machine, answers)) == set(order[:place])


def test_outputs_on_a_shared_file_system_hold_only_a_machine_that_has_finished(tmp_path):
    run, work = RunFolder(str(tmp_path)), tmp_path / "work"
    write(work / "train.py")
    results.save_baseline(None, str(work), run.baseline)
    write(Path(run.outputs, "metrics.csv"))

    def is_held(code=0, asked=False):
        watcher = SimpleNamespace(
            run=run,
            config={"workers": 1, "directory": str(work)},
            has_outputs=True,
            has_unsaved=lambda: False,
            exits=lambda: [{"code": code, "asked": asked}],
        )
        return Hold(watcher, lambda: None).is_needed()

    assert is_held(asked=True)
    os.rename(run.outputs, tmp_path / "shared")
    for link in (run.outputs, run.shared_checkpoints):
        os.symlink(tmp_path / "shared", link)
    assert not is_held(asked=True) and not is_held(code=1)
    assert is_held()
    write(work / "model.pt")
    assert is_held(asked=True)
