"""Elastic scripts that lose workers."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest
import torch
from torch import nn

import gpulaunch_training
from gpulaunch.runs import record as records
from support import eventually, write

SCRIPT = Path(__file__).with_name("elastic_script.py")
ALIASES = Path(gpulaunch_training.__file__).with_name("aliases")
SAMPLES = 48


class Notes:
    """The test's side of elastic_script.py."""

    def __init__(self, folder):
        self.folder = folder
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.inputs, self.labels = torch.randn(SAMPLES, 4), torch.arange(SAMPLES) % 2
        folder.mkdir()
        start = {"model": self.model, "inputs": self.inputs, "labels": self.labels}
        torch.save(start, folder / "start.pt")

    def gates(self, step, *ranks):
        return [write(self.folder / f"gate-{step}-{rank}") for rank in ranks]

    def check(self):
        """Replay the steps on one worker. Returns each step's size, and the GPUs used at each."""
        notes = [json.loads(line) for line in (self.folder / "steps").read_text().splitlines()]
        optimizer = torch.optim.SGD(self.model.parameters(), 0, momentum=0.9)
        sizes, gpus = [], {}
        for step in range(notes[-1]["step"] + 1):
            parts = [note for note in notes if note["step"] == step]
            assert [note["size"] for note in parts] == [len(parts)] * len(parts), "a step ran twice"
            sizes.append(len(parts))
            gpus[len(parts)] = sorted(note["gpu"] for note in parts)
            batch = [index for note in parts for index in note["indices"]]
            optimizer.param_groups[0]["lr"] = 0.02 * len(parts)
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                self.model(self.inputs[batch]), self.labels[batch]
            ).backward()
            optimizer.step()
        torch.testing.assert_close(torch.load(self.folder / "end.pt"), self.model.state_dict())
        for epoch in (0, 1):
            seen = [index for note in notes if note["epoch"] == epoch for index in note["indices"]]
            assert sorted(seen) == list(range(SAMPLES))
        return sizes, gpus


def reach(gates):
    eventually(lambda: all(gate.read_text() for gate in gates), 200)


def lift(gates):
    for gate in gates:
        gate.unlink()


@pytest.fixture
def notes(project, tmp_path):
    torch.manual_seed(0)
    shutil.copy(SCRIPT, ".")
    write("dict_training_2.txt", "10.0.0.5:[0,1]\n\n127.0.0.1:[3,2]\n")
    return Notes(tmp_path / "notes")


@pytest.fixture
def attempt(project, tmp_path):
    """Start one worker on each named machine, with the variables and files of a restart."""
    attempts = []

    def start(machines, *command, **variables):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        for name in machines:
            (tmp_path / name / "checkpoints").mkdir(parents=True, exist_ok=True)
        for pair in permutations(machines, 2):
            shutil.copytree(*(tmp_path / name / "checkpoints" for name in pair), dirs_exist_ok=True)
        workers = []
        for rank, name in enumerate(machines):
            home = tmp_path / name
            env = {
                "RANK": rank,
                "WORLD_SIZE": len(machines),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
                "OMP_NUM_THREADS": 1,
                "PYTHONPATH": ALIASES,
                "GPULAUNCH_ATTEMPT": len(attempts),
                "GPULAUNCH_CHECKPOINT_DIR": home / "checkpoints",
                "GPULAUNCH_SCRATCH_DIR": home,
                "GPULAUNCH_STOP_FILE": home / f"stop-{len(attempts)}",
                "GPULAUNCH_COMPLETE_FILE": tmp_path / "complete",
                **variables,
            }
            env = os.environ | {key: str(value) for key, value in env.items()}
            workers.append(subprocess.Popen([sys.executable, *command], env=env))
        attempts.append(workers)
        return workers

    yield start
    for workers in attempts:
        for worker in workers:
            worker.kill()
            worker.wait()


def statuses(workers):
    return [worker.wait() for worker in workers]


@pytest.mark.long
def test_a_run_goes_from_three_workers_to_two_on_notice_and_to_one_without(
    cli, notes, tmp_path, device
):
    # Replacements never finish their set-up, so the run stays small.
    is_open = write(tmp_path / "open")
    setup = f"until [ -e {shlex.quote(str(is_open))} ]; do sleep 1; done"
    first, second = notes.gates(2, 0, 1, 2), notes.gates(6, 0, 1)
    options = "--horovod", "--name", "job", "--machines", "1:3", "--setup", setup, "--detach"
    cli("run", *options, "--", SCRIPT.name, notes.folder)
    reach(first)
    is_open.unlink()
    cli("preempt", "job", "--machine", 1, "--yes")
    reach(second)
    cli("preempt", "job", "--machine", 0, "--no-notice", "--yes")
    eventually(lambda: records.latest_run("job").attempts == 3)
    lift(second)
    assert f"training on {device}" in cli("attach", "job").stdout
    assert notes.check() == ([3] * 3 + [2] * 3 + [1] * 33, {3: [3] * 3, 2: [3] * 2, 1: [3]})


@pytest.mark.full
def test_no_commit_is_lost_to_a_death_or_a_hang(attempt, notes, tmp_path):
    command = SCRIPT.name, notes.folder
    # Rank 0 dies, before any checkpoint has been saved.
    gates, workers = notes.gates(2, 0, 1, 2), attempt("abc", *command)
    reach(gates)
    workers[0].kill()
    workers[0].wait()
    lift(gates)
    assert statuses(workers[1:]) == [1, 1]

    # Rank 1 hangs, and rank 0 waits for it inside torch.
    gates, workers = notes.gates(5, 0, 1), attempt("bc", *command)
    reach(gates)
    lift(gates[:1])
    eventually((notes.folder / "waiting-5-0").exists)
    workers[0].terminate()
    assert workers[0].wait() == 143
    workers[1].kill()
    lift(gates[1:])
    assert not (tmp_path / "complete").exists()

    # The new rank 0 has the older commit.
    assert statuses(attempt("cb", *command)) == [0, 0]
    assert notes.check()[0] == [3] * 2 + [2] * 21
    assert (tmp_path / "complete").exists()


@pytest.mark.full
def test_a_script_of_two_phases_goes_on_from_a_timed_save_and_from_a_stop(attempt, capfd, tmp_path):
    script = write(
        "phases.py",
        """
        import os
        import horovod.torch as hvd
        import torch

        hvd.init()
        model = torch.nn.ParameterList([torch.zeros(())]).requires_grad_(False)
        state = hvd.elastic.TorchState(model, step=0)

        @hvd.elastic.run
        def train(state, steps, gain):
            while state.step < steps:
                model[0].add_(gain)
                state.step += 1
                print(gain, state.step, flush=True)
                fault = os.environ["GPULAUNCH_ATTEMPT"], gain, state.step
                if fault == ("0", 100, 2):
                    os._exit(9)
                if fault == ("1", 100, 3):
                    open(os.environ["GPULAUNCH_STOP_FILE"], "w").close()
                    state.check_host_updates()
                state.commit()

        train(state, 5, 1)
        state.step = 0
        train(state, 4, 100)
        print("total", int(model[0]))
        """,
    )
    assert statuses(attempt("a", script, GPULAUNCH_ELASTIC_SAVE_SECONDS=0)) == [9]
    capfd.readouterr()
    assert statuses(attempt("a", script)) == [0]
    assert capfd.readouterr().out.splitlines() == ["100 2", "100 3"]
    assert not (tmp_path / "complete").exists()
    assert statuses(attempt("a", script)) == [0]
    assert capfd.readouterr().out.splitlines() == ["100 4", "total 405"]
