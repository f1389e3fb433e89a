"""A run's folder on a machine: every file name in it."""

from __future__ import annotations

# In the checkpoint folder: with it, the script says that a save is whole.
COMMIT_FILE = ".gpulaunch-commit"

# The folder, among the outputs or in the agent's, for files that were moved out of a script's way.
SET_ASIDE = "set-aside"

# In a log folder: the output of the command itself, such as torchrun's.
MAIN_LOG = "main.log"

# How the names of a run's command runners end. They start with the run's token.
ATTEMPT_SUFFIX, DAEMON_SUFFIX = "-run", "-warden"


class RunFolder:
    """The paths of a run, and of one of its attempts. `protocol/run.py` has the files' types."""

    def __init__(self, root: str, attempt: int = 0) -> None:
        self.root = root
        self.attempt = attempt
        self.checkpoints = f"{root}/checkpoints"
        self.shared_checkpoints = f"{root}/shared-checkpoints"  # With a shared file system.
        self.outputs = f"{root}/outputs"
        self.secrets = f"{root}/secrets"
        self.baseline = f"{root}/baseline"
        self.given = f"{root}/given"  # Only in a sweep: what the working folder goes back to.
        self.logs = f"{root}/logs"
        self.generations = f"{root}/generations"
        self.copies = f"{root}/copies"  # The blob that holds each checkpoint file.
        self.prefetching = f"{root}/prefetching"  # A prefetch ends when it is removed.
        self.upload_lock = f"{root}/upload.lock"
        self.standby = f"{root}/standby"  # While standby workers wait. The watchdog reads it.
        self.standby_lock = f"{root}/standby.lock"
        self.uncollected = f"{root}/uncollected"  # Exists while results wait to be downloaded.

        # For the run daemon:
        self.run_config = f"{root}/post"  # The daemon ends when it is removed.
        self.key = f"{root}/peers.pem"
        self.attempt_config = f"{root}/orders"  # Of the latest attempt.
        self.store_access = f"{root}/store"
        self.deadline = f"{root}/deadline"
        self.notice = f"{root}/notice"
        self.downloaded = f"{root}/downloaded"  # The newest generation that the client has.
        # From the run daemon:
        self.port = f"{root}/port"
        self.stop_time = f"{root}/stop-time"  # An earlier release's daemon writes none.
        self.report = f"{root}/news"
        self.knows_blob_forms = f"{root}/blob-forms"  # The first release's daemon knows only one.

        self.attempt_logs = f"{self.logs}/attempt-{attempt}"
        self.stop_file = f"{root}/stop-{attempt}"
        self.complete_file = f"{root}/complete-{attempt}"
        self.closed = f"{root}/closed-{attempt}"  # From then on, nothing of the attempt is taken.
        self.completion = f"{root}/finale-{attempt}"
        self.open_logs = f"{root}/open-logs-{attempt}"  # Checkpoint files that behave like logs.
        self.shared_listing = f"{root}/shared-listing-{attempt}"  # As the workers found the folder.
        self.world = f"{self.attempt_logs}/world"  # Whether rank 0 has joined the other workers.
        self.auto_resume_risk = f"{self.attempt_logs}/auto-resume.risk"  # Why it does not save.
        self.main_log = f"{self.attempt_logs}/{MAIN_LOG}"
        self.standby_imports = f"{self.attempt_logs}/standby"  # Workers wait while it exists.
        self.standby_released = f"{self.attempt_logs}/released"  # Its name once they may go on.
        self.hostfile = f"{root}/hostfile-{attempt}"  # For deepspeed.
        self.mpi = f"{root}/mpi-{attempt}"

    def setup_logs(self, machine: int) -> str:
        return f"{self.logs}/setup-{machine}"
