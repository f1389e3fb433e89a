"""The process that cleans up after a killed trial: `python -m gpulaunch.trial CLOUD JOB`."""

import os
import sys

from .. import kept_code

if __name__ == "__main__":
    kept_code.keep()
    if os.fork():  # Before the imports, since the trial waits for this process.
        os._exit(0)
    from .cleanup import release_afterwards

    release_afterwards(*sys.argv[1:])
