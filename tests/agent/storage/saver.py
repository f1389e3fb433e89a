"""Counts its steps in a checkpoint, with a file on each machine, and commits each save.

saver.py STEPS BYTES [GATE]    waits after each step until a file GATE-<step> exists, if given
"""

import json
import os
import sys
import time
from pathlib import Path

steps, size, gate = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
folder, machine = Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"]), os.environ["GPULAUNCH_MACHINE"]
stop = Path(os.environ["GPULAUNCH_STOP_FILE"])


def replace(name, data):
    (folder / f".{name}{machine}.partial").write_bytes(data)
    (folder / f".{name}{machine}.partial").replace(folder / name)


def save(step):
    replace(f"part-{machine}", f"{step:8}".encode() + os.urandom(size))
    files = [f"part-{machine}"]
    if machine == "0":
        if not (folder / "fixed").exists():
            replace("fixed", os.urandom(size))
        files.append("fixed")
    replace(
        ".gpulaunch-commit", json.dumps({"version": 1, "id": str(step), "files": files}).encode()
    )


found = {path.name: int(path.read_bytes()[:8]) for path in sorted(folder.glob("part-*"))}
print("found", found, flush=True)
for step in range(found.get(f"part-{machine}", 0) + 1, steps + 1):
    save(step)
    print("saved", step, flush=True)
    while gate and step < steps and not Path(f"{gate[0]}-{step}").expanduser().exists():
        if stop.exists():
            save(100 + step)
            sys.exit()
        time.sleep(0.05)
