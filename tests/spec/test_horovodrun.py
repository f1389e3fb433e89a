"""Commands that start with horovodrun."""

import shlex

import pytest

from gpulaunch.errors import UsageError
from gpulaunch.spec import launchers, settings


def fitted(text, machines, **options):
    spec = settings.run_spec({"command": ["horovodrun", *shlex.split(text)], **options})
    return launchers.fitted(spec, machines)


@pytest.mark.parametrize(
    ("text", "machines", "workers", "note"),
    [
        ("-np 4", 1, 4, ""),
        ("-np=4 --", 2, 2, ""),
        ("", 2, None, ""),
        ("--gloo -H localhost:4 --num-proc 2", 1, 2, "leaves out --gloo, --hosts."),
        ("-np 8 -H a:4,b:4 -p 22 --no-stall-check", 2, 4, "--hosts, -p, --no-stall-check."),
        ("-np 2 -hostfile h --timeline-filename t.py", 2, 1, "does not provide Horovod's timeline"),
        ("--blacklist-cooldown-range 1 9 -np 2 --min-np 1", 2, 1, "pass --machines MIN:MAX"),
    ],
)
def test_np_counts_the_workers_of_all_machines(text, machines, workers, note):
    spec = fitted(f"{text} python -u t.py -np 7", machines)
    assert (spec.horovod, spec.nproc_per_node, spec.name) == (True, workers, "t")
    assert (spec.command.program, spec.command.arguments) == (
        ("python", "-u", "t.py"),
        ("-np", "7"),
    )
    assert note in " ".join(spec.notes) and bool(note) == bool(spec.notes)
    assert launchers.fitted(spec, machines) == spec


@pytest.mark.parametrize(
    ("text", "machines", "options", "message"),
    [
        ("-np 3 t.py", 2, {}, "-np 3 cannot be divided evenly among 2"),
        ("-np 0 t.py", 1, {}, "a whole number from 1, not '0'"),
        ("-np python t.py", 1, {}, "not 'python'"),
        ("-np 4", 1, {}, "nothing to run"),
        ("-np 4 t.py", 2, {"nproc_per_node": 4}, "2 workers a machine"),
        ("-np 8 -H a:4,b:4 t.py", 1, {}, "the run has 1 machine"),
        ("-np 6 -H a:4,b:2 t.py", 2, {}, "with 3 workers on each"),
        ("-np 8 --hostfile h t.py", 1, {}, "--hostfile is not read"),
        ("-np 2 t.py", 1, {"launcher": "deepspeed"}, "but --launcher is deepspeed"),
    ],
)
def test_what_does_not_fit_the_run_is_refused(text, machines, options, message):
    with pytest.raises(UsageError, match=message):
        fitted(text, machines, **options)


def test_a_launcher_that_the_user_chooses_is_kept():
    assert fitted("-np 2 t.py", 1, launcher="mpirun").launcher == "mpirun"
    assert fitted("-np 2 t.py", 1, launcher="none").command.program == ("horovodrun",)
