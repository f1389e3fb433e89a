"""A supervisor that dies is started again, with no terminal attached."""

import os
import signal

from support import eventually


def kill_alone(drill):
    """Kill the supervisor and not its parent, as the kernel does when memory runs out."""
    os.kill(killed := drill.supervisor(), signal.SIGKILL)
    eventually(lambda: killed not in drill.supervisors())


def test_a_killed_supervisor_is_started_again_and_recovers_the_run(drill):
    drill.start("--machines", 2).training()
    kill_alone(drill)
    drill.wait(lambda: "killed by signal 9 (Killed). Restart 1 of 5." in drill.said)
    drill.preempt(1)
    drill.training(1)
    drill.flag("finish")
    eventually(lambda: drill.record.is_over)
    assert (drill.record.state, drill.record.released) == ("succeeded", True)
    drill.check_no_step_was_repeated()


def test_one_that_keeps_crashing_is_given_up(drill, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'gpulaunch.supervisor' in sys.orig_argv:\n"
        "    from gpulaunch.supervisor import loop, restarts\n"
        "    restarts._PAUSES = (0, 0)\n"
        "    loop.Supervisor.supervise = lambda *_: 1 / 0\n"
    )
    drill.start("--machines", 1, env={"PYTHONPATH": str(tmp_path)})
    drill.wait(lambda: "left so after 2 restarts" in drill.said)
    assert "gpulaunch attach job" in drill.said and "the supervisor crashed" in drill.said
    assert drill.record.files.supervisor_log.read_text().count("ZeroDivisionError") == 3
    assert not drill.record.files.is_supervised
