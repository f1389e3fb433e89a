"""The supervisor's process: python -m gpulaunch.supervisor NAME NUMBER first|again"""

import gc
import os
import sys

from .. import kept_code, state_dir
from .restarts import fork_supervisor

if __name__ == "__main__":
    kept_code.keep()
    os.environ["GPULAUNCH_HOME"] = str(state_dir.home())  # The working folder may be deleted.
    name, number = sys.argv[1], int(sys.argv[2])
    is_restart = fork_supervisor(name, number)  # Before the slow imports, as the launcher waits.
    from ..runs import deferred
    from ..runs.record import RunFiles
    from .controller import handover, takeback
    from .loop import Supervisor

    gc.freeze()  # The launcher waits for this process's exit, and so for its last collection.
    record = RunFiles(name, number).load()
    if not record.is_over and handover.finish(record):
        deferred.enable()
        if current := takeback.take_back(record):
            Supervisor(current).supervise(sys.argv[3] == "first" and not is_restart, is_restart)
