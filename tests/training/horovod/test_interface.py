"""Horovod's functions, through the launcher."""

import re
import shutil
from pathlib import Path

from support import write

CHECKS = Path(__file__).with_name("checks.py")


def test_the_interface_on_three_workers(cli):
    shutil.copy(CHECKS, ".")
    done = cli("run", "--horovod", "--machines", 3, "--launcher", "none", "--", CHECKS.name)
    names = re.findall(r"^def (check_\w+)", CHECKS.read_text(), re.MULTILINE)
    assert sorted(re.findall(r"passed (\w+)", done.stdout)) == sorted(names * 3) != []


def test_the_name_is_taken_only_when_asked_for(cli):
    write("which.py", "import horovod; print('version', horovod.__version__)")
    write("job.yaml", "horovod: true\nlauncher: none\ncommand: which.py\n")
    assert "version 0.28.1" in cli("run", "job.yaml").stdout
    done = cli("run", "--launcher", "none", "--", "which.py", status=1)
    assert "No module named 'horovod'" in done.stdout + done.stderr
