"""What the launcher makes of auto-resume, with a bare loop in the place of a framework."""

import json
from pathlib import Path

from support import write

NONE = ("run", "--launcher", "none", "--output", "out")


def test_the_rest_of_a_shell_script_waits_until_the_training_has_ended(cli):
    write(
        "train.py",
        """
        import os, time
        from gpulaunch_training.auto_resume.session import Session
        session = Session("bare")
        print("training", flush=True)
        while not session.folder:
            session.before_step(1, lambda folder: {})
            time.sleep(0.05)
        print("trained")
        """,
    )
    write("all.sh", "python train.py && echo published\npython -c 'print(\"evaluated\")'\n")
    process = cli.start(*NONE, "--name", "job", "--", "bash", "all.sh")
    assert any(line.endswith("training\n") for line in process.stdout)
    cli("preempt", "job", "--machine", 0, "--yes")
    printed = process.stdout.read()
    assert process.wait() == 0
    words = ("stopped", "trained", "published", "evaluated")
    assert tuple(word for word in printed.split() if word in words) == words


def test_that_it_is_off_is_a_risk_of_the_run(cli):
    write(
        "train.py",
        """
        from gpulaunch_training.auto_resume import eligibility, session
        eligibility.warn_of(session.folder_obstacle())
        """,
    )
    write("first.sh", '[ "$RANK" != 0 ] || WORLD_SIZE=1 python train.py\n')
    done = cli(*NONE, "--machines", "1:2", "--", "bash", "first.sh")
    assert "warning: auto-resume is off, because its saves fit only one world size" in done.stderr
    risk = json.loads(Path("out/run.json").read_text())["risks"]["auto_resume"]
    assert "MIN:MAX" in risk["text"] and "--no-auto-resume" in risk["remedy"]
