"""`status` of a run that is on a controller, beside one fresh ssh command to that controller."""

import os
import subprocess
import sys
import time
from pathlib import Path

from hosts import ssh
from measuring import compare, medians, missed, scratch, together

from testbed import Bed, why_not


def main(bed: Bed) -> None:
    *workers, boss = bed.boot(3)
    Path("wait.py").write_text("import time\nprint('waiting')\ntime.sleep(3600)\n")
    where = ["--hosts", bed.hosts_file(workers), "--controller", boss.name]
    run = ["gpulaunch", "run", "--name", "bench", "--launcher", "none", "--detach", *where]
    together([*run, "--", "wait.py"])
    try:
        while b"waiting" not in subprocess.check_output(["gpulaunch", "logs", "bench"]):
            time.sleep(0.5)
        status = ["gpulaunch", "status", "bench"]
        fresh = [*ssh(bed, shared=False), boss.name, "true"]
        shown = subprocess.run(status, capture_output=True, text=True)
        if f"controller   {boss.name}" not in shown.stdout or shown.stderr:
            sys.exit(f"the run is not on its controller:\n{shown.stdout}{shown.stderr}")
        ours, theirs = medians(15, lambda: together(status), lambda: together(fresh))
        compare("status through a controller", ours, "fresh ssh", theirs, 3)
    finally:
        together(["gpulaunch", "down", "bench", "--yes"])


if __name__ == "__main__":
    if why_not():
        sys.exit(f"not measured: {why_not()}")
    with scratch() as folder, Bed(folder / "bed") as bed:
        os.environ["PATH"] = f"{bed.bin}:{os.environ['PATH']}"
        main(bed)
    sys.exit(bool(missed))
