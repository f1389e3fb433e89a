"""Adds one to the count in its checkpoint, then does as its argument says: end, fail or wait."""

import os
import sys
import time
from pathlib import Path

machine = os.environ["GPULAUNCH_MACHINE"]
path = Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"], "count")
before = path.read_text() if path.exists() else "0 of nobody"
path.write_text(f"{int(before.split()[0]) + 1} of machine {machine}")
Path(os.environ["GPULAUNCH_OUTPUT_DIR"], f"large-{machine}").write_text("x" * 100)
print("found", before, flush=True)
if data := os.environ.get("GPULAUNCH_DATA_DIR"):
    print("data", Path(data, "train/cat/1.txt").read_text())
if sys.argv[1] == "fail":
    time.sleep(5 if machine == "1" else 600)
    print("the loss is not finite")
    sys.exit(3)
while sys.argv[1] == "wait" and not Path(os.environ["GPULAUNCH_STOP_FILE"]).exists():
    if Path(os.environ["GPULAUNCH_SCRATCH_DIR"], "finish").exists():
        break
    time.sleep(0.05)
