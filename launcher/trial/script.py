"""The command of a trial's runs, on each machine. It saves, waits to be stopped, and resumes."""

import os
import shutil
import sys
import time

PAYLOAD = "payload.bin"
RESTORED = "restored.bin"


def main() -> None:
    name = f"machine-{os.environ['GPULAUNCH_MACHINE']}.bin"
    save = os.path.join(os.environ["GPULAUNCH_CHECKPOINT_DIR"], name)
    if os.path.exists(save):
        shutil.copy(save, os.path.join(os.environ["GPULAUNCH_OUTPUT_DIR"], f"{name}.{RESTORED}"))
        open(os.environ["GPULAUNCH_COMPLETE_FILE"], "w").close()
    elif sys.argv[1:] == ["resumed"] or os.environ["GPULAUNCH_ATTEMPT"] != "0":
        sys.exit("the checkpoint was not restored")
    else:
        shutil.copy(PAYLOAD, save)
        while not os.path.exists(os.environ["GPULAUNCH_STOP_FILE"]):
            time.sleep(0.2)


if __name__ == "__main__":
    main()
