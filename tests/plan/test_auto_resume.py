"""--auto-resume, from the command line and the job file to the workers."""

from support import write


def test_the_workers_are_told_only_when_it_is_off(cli):
    write("train.py")
    write("job.yaml", "command: train.py\nauto_resume: no\n")

    def is_off(*words):
        return "GPULAUNCH_AUTO_RESUME=0" in cli("run", "--dry-run", *words).stdout

    assert not is_off("--", "train.py") and is_off("--no-auto-resume", "--", "train.py")
    assert is_off("job.yaml") and not is_off("job.yaml", "--auto-resume")


def test_a_script_that_imports_neither_framework_loads_none_of_it(cli):
    write("train.py", "import sys\nprint('loaded', [m for m in sys.modules if 'auto_resume' in m])")
    assert "loaded []" in cli("run", "--launcher", "none", "--", "train.py").stdout
