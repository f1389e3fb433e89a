"""Horovod's functions, through the launcher."""

import re
import shutil
from pathlib import Path

from support import write

CHECKS = Path(__file__).with_name("checks.py")


def test_the_interface_on_three_workers(cli, device):
    shutil.copy(CHECKS, ".")
    done = cli("run", "--horovod", "--machines", 3, "--launcher", "none", "--", CHECKS.name, device)
    names = re.findall(r"^def (check_\w+)", CHECKS.read_text(), re.MULTILINE)
    assert sorted(re.findall(r"passed (\w+)", done.stdout)) == sorted(names * 3) != []


def test_the_name_is_taken_only_when_asked_for(cli):
    write("which.py", "import horovod; print('version', horovod.__version__)")
    write("job.yaml", "horovod: true\nlauncher: none\ncommand: which.py\n")
    assert "version 0.28.1" in cli("run", "job.yaml").stdout
    done = cli("run", "--launcher", "none", "--", "which.py", status=1)
    assert "No module named 'horovod'" in done.stdout + done.stderr
    assert "Pass --horovod" in done.stderr
    write("which.py", "import horovod.ray")
    done = cli("run", "job.yaml", status=1)
    assert "Only a real Horovod has that" in done.stderr and "--setup" not in done.stderr


def test_horovodrun_starts_as_many_workers_as_it_is_told(cli):
    names = "$HOROVOD_{RANK,SIZE,LOCAL_RANK,LOCAL_SIZE,CROSS_RANK,CROSS_SIZE}"
    script = f"echo place {names} $(python -c 'import horovod; print(horovod.__version__)')"
    done = cli("run", "--machines", 2, "--", "horovodrun", "-np", 4, "bash", "-c", script)
    expected = [f"{rank} 4 {rank % 2} 2 {rank // 2} 2 0.28.1" for rank in range(4)]
    assert sorted(re.findall(r"place (\d.*)", done.stdout)) == expected
