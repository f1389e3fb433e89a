"""Whether an attempt's workers are saving, for a cancel that lets them finish."""

from __future__ import annotations

import glob
import os
import time

from ...common.protocol.run import SaveActivity
from ...common.run_folder import RunFolder
from ...common.state_files import load_json
from ..checkpoints.open_logs import Logs
from ..checkpoints.watcher import listing
from ..exec import processes
from ..paths import AgentPaths


def save_activity(agent_dir: AgentPaths, root: str, attempt: int) -> SaveActivity:
    run = RunFolder(root, attempt)
    folder = run.shared_checkpoints if os.path.isdir(run.shared_checkpoints) else run.checkpoints
    files = Logs(folder, {}, load_json(run.open_logs) or ()).without(listing(folder))
    now = time.time()
    ages = {path: now - entry.mtime / 1e9 for path, entry in files.items()}
    writing = processes.being_written(folder) & ages.keys() if ages else set()
    return {
        "heeds": bool(glob.glob(f"{glob.escape(run.attempt_logs)}/*.heeds")),
        "quiet": min(ages.values(), default=None),
        "writing": {path: ages[path] for path in writing},
    }
