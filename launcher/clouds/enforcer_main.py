"""The limit enforcer's process: `python -m gpulaunch.clouds.enforcer_main CLOUD JOB`."""

import os
import sys

from .. import kept_code

if __name__ == "__main__":
    kept_code.keep()
    if os.fork():  # Before the imports, since the launcher waits for this process.
        os._exit(0)
    from . import registry
    from .rented.enforcer import LimitEnforcer
    from .rented.ledger import Ledger

    if ledger := Ledger.load(*sys.argv[1:]):
        LimitEnforcer(registry.service(ledger.cloud), ledger).run()
