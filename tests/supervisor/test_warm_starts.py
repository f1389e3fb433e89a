"""The next attempt is made ready while the last one trains."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from gpulaunch.agent.run import compile_cache
from gpulaunch.plan.facts import RunPaths
from supervisor import plain_ddp
from supervisor.drill import instance, on
from support import eventually, processes_with, require, write

WAITING = "The workers of attempt 1 are waiting"
# Put before lockstep.py. The first attempt keeps the next one waiting until the file `go` exists.
LINGERS = """\
import atexit, os, time
print("has run")
def linger():
    while os.environ["GPULAUNCH_ATTEMPT"] == "0" and not os.path.exists({go!r}):
        time.sleep(0.02)
atexit.register(linger)
"""


@pytest.mark.long
@pytest.mark.parametrize("newcomer", ["replacement", "spare"])
def test_plain_ddp_trains_through_a_notice_and_goes_on_warm(drill, tmp_path, device, newcomer):
    marks, gate = tmp_path / "steps", write(tmp_path / "gate")
    write("train.py", plain_ddp.SCRIPT)
    setup = f"until [ -e {gate} ]; do sleep 0.05; done"
    options = ("--machines", 2, "--setup", setup, "--env", "OMP_NUM_THREADS=1", "--detach")
    spares = ("--spares", 1) if newcomer == "spare" else ()
    drill.cli("run", "--name", "job", *options, *spares, "--", "train.py", marks)
    drill.wait(lambda: drill.record.newest_generation)
    if spares:
        drill.wait(lambda: "Ready to take over" in drill.said)
    gate.unlink()  # No other machine can become ready now.

    # With a spare it is machine 0 that goes, so that the ranks meet at another address.
    drill.cli.start("preempt", "job", "--machine", 0 if spares else 1, "--notice", "10m", "--yes")
    if not spares:
        drill.wait(lambda: "Starting set-up on machine 2" in drill.said)
        before = len(plain_ddp.steps(marks))
        drill.wait(lambda: len(plain_ddp.steps(marks)) > before + 5)
        gate.touch()
    drill.wait(lambda: sum(step.attempt for step in plain_ddp.steps(marks)) > 2)

    steps = plain_ddp.steps(marks)
    assert [step.number for step in steps] == list(range(1, len(steps) + 1))
    assert {(step.attempt, step.is_warm) for step in steps} == {(0, False), (1, True)}
    assert f"{WAITING}, with torch imported." in drill.said
    assert f"training on {device}" in drill.log(1)
    assert "GPUs are in use" not in drill.said.partition("has had its notice")[2]
    drill.cli("down", "job", "--yes")
    assert not processes_with(str(marks))


@pytest.fixture
def held(drill, tmp_path):
    """A run whose standby workers wait until the file that is returned is made."""
    go = tmp_path / "go"
    script = Path("lockstep.py")
    script.write_text(LINGERS.format(go=str(go)) + script.read_text())
    drill.start("--machines", 2, "--save-time", "1s", "--keep", script=("--padding", os.getpid()))
    drill.training()
    drill.cli.start("preempt", "job", "--machine", 1, "--notice", "10m", "--yes")
    drill.wait(lambda: WAITING in drill.said)
    return go


def standby_workers():
    def is_standby(pid):
        return b"\0GPULAUNCH_ATTEMPT=1\0" in b"\0" + Path(f"/proc/{pid}/environ").read_bytes()

    return list(filter(is_standby, processes_with(f"lockstep.py --padding {os.getpid()}")))


@pytest.mark.parametrize("victim", ["worker", pytest.param("supervisor", marks=pytest.mark.full)])
def test_standby_workers_that_cannot_be_used_give_way_to_a_cold_start(drill, held, victim):
    waiting = standby_workers()
    assert len(waiting) == 2
    if victim == "worker":
        os.kill(waiting[0], signal.SIGKILL)
    else:
        drill.kill_supervisor()
    eventually(lambda: victim != "worker" or len(processes_with_ids(waiting)) == 1)
    held.touch()
    if victim == "supervisor":
        drill.pick_up()
    drill.training(1)
    assert not processes_with_ids(waiting)
    drill.finish()
    drill.check_no_step_was_repeated()
    assert (drill.record.attempts, drill.log(1).count("has run")) == (2, 1)


def processes_with_ids(pids):
    return set(pids) & set(processes_with("lockstep.py"))


def test_a_cancelled_run_leaves_no_standby_workers(drill, held):
    waiting, conn = standby_workers(), drill.conn(0)
    cancelling = drill.cli.start("cancel", "job")
    drill.wait(lambda: drill.record.policy_state.is_cancelled)
    held.touch()
    cancelling.wait()
    eventually(lambda: drill.record.is_over)
    assert waiting and not processes_with_ids(waiting)
    assert drill.record.attempts == 1
    assert not os.path.exists(RunPaths(conn.facts, drill.record.number, 1).attempt_logs)


# Put before lockstep.py. A small package stands in for torch, whose compiler takes a minute.
COMPILES = """\
import os, pathlib
from torch._inductor import codecache
cache = pathlib.Path(codecache.cache_dir())
print("cached:", sorted((path.name, path.stat().st_size) for path in cache.rglob("*.*")))
for folder in ("ab", "locks"):
    (cache / folder).mkdir(parents=True, exist_ok=True)
if os.environ["GPULAUNCH_ATTEMPT"] == "0":
    for name, size in {"ab/big.so": 9 << 20, "ab/small.py": 1, "locks/a.lock": 0}.items():
        (cache / name).write_bytes(bytes(size))
    unfinished = open(cache / "ab/half.so", "wb")
"""


@pytest.mark.parametrize("notice", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_replacement_gets_the_whole_files_of_the_compile_cache(drill, aws, notice):
    write("torch/_inductor/codecache.py", "def cache_dir(): return '/tmp/compiled'")
    script = Path("lockstep.py")
    script.write_text(COMPILES + script.read_text())
    drill.start(*on(aws), "--machines", 2, "--save-time", "1s").training()
    drill.save()
    aws.notice(instance(aws, 0), 600) if notice else aws.reclaim(instance(aws, 0))
    drill.training(1)
    # Without a notice the workers have ended, and have closed their files.
    half = [] if notice else [("half.so", 0)]
    assert f"cached: {[('big.so', 9 << 20), *half, ('small.py', 1)]}" in drill.log(1)
    assert "Copied torch.compile's cache" in drill.said
    drill.finish()
    assert aws.leftovers() == []


REALLY_COMPILES = """\
import os, torch
from torch._dynamo.utils import counters
torch.compile(lambda x: (x * 2).sin())(torch.ones(64))
print("hits:", counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.full
@pytest.mark.long
def test_torch_finds_what_it_compiled_in_a_copy_of_its_cache(drill, tmp_path):
    require(shutil.which("g++"), "needs a C++ compiler")
    script, cache = Path("lockstep.py"), tmp_path / "cache"
    script.write_text(REALLY_COMPILES + script.read_text())
    drill.start("--env", f"TORCHINDUCTOR_CACHE_DIR={cache}")
    eventually(lambda: "step" in drill.log(0), 400)
    run = RunPaths(drill.conn(0).facts, drill.record.number)
    listed = compile_cache.listing(run)
    copies = {
        e.path: compile_cache.read(run, [(e.path, e.inode, 0, e.size)]) for e in listed["files"]
    }
    shutil.rmtree(cache)
    for path, data in copies.items():
        (cache / path).parent.mkdir(parents=True, exist_ok=True)
        (cache / path).write_bytes(data.read())
    drill.preempt(0)
    eventually(lambda: "step" in drill.log(1), 150)
    assert "hits: 0" in drill.log(0) and "hits: 1" in drill.log(1)
    drill.finish()
