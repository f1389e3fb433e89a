"""Every stored format: where it lies, what it holds, and its samples in `samples/`.

Records are JSON with a `version`, which is 1 for all of them; a later one is refused with a
message. `launcher/records.py` reads and writes them. A new field needs a default, since an earlier
release keeps a key that it does not know. If a new setting's default changes what a run does, give
its row `earlier=`, so that a run which is already going stays as it began.

The tests open each sample with today's commands and readers. Never edit one. For a new format or
version, add an entry here, and a new set of samples with `make.py`.

An upgraded launcher can meet the run daemons and watchdogs of an earlier release. So the files in a
machine's folders (`common/run_folder.py`, `agent/paths.py`, `agent/files/script_folder.py`,
`agent/containers/lifecycle.py`) and the verbs between daemons (`agent/peers.py`) are stored formats
too, which `test_live_runs.py` checks. Some stored names differ from the code's:

    warden, keeper, guard, overseer   run daemon, command runner, watchdog, limit enforcer
    post, orders, news, finale        RunConfig, AttemptConfig, DaemonStatus, Completion
    window                            shell session; the public API says "window", as ncluster does
"""

# By place, each format's description and the patterns of its samples.
FORMATS = {
    "$GPULAUNCH_HOME/runs/NAME/N/": {
        "a run's spec and progress, also copied to the output folder": ["run.json"],
        "messages and log positions, one JSON object a line": ["journal"],
        "the run's own limits": ["deadline.json"],
        "the checkpoint files that the last attempt was given": ["restored.json"],
        "the machine that replacements are made like": ["model.json"],
        "why an attempt failed or is stuck": ["cause-0.json"],
        "the GPUs' use a moment ago": ["gpus.json"],
        "where the controller is, and the hand-over's stage; it has one too": ["controller.json"],
        "the --notify URLs, until the run ends": ["notify.json"],
        "on a controller, the --secret values, until the run ends": ["runs/*/*/secrets.json"],
        "empty: a request to cancel, and whether a save may finish": ["cancel", "may-save"],
        "empty: who supervises": ["connected", "supervised-elsewhere"],
        "empty: a client's last visit to a controller": ["visited"],
    },
    "$GPULAUNCH_HOME/CLOUD/NAME/": {
        "a machine's facts and state, and its job's random id": [
            "local/*/0/machine.json",
            "hosts/*/0/machine.json",
        ],
        "a rented job's ledger, and its keys": ["job.json", "secrets.json"],
        "a rented machine's pinned host key and facts": ["i-*.json"],
    },
    "$GPULAUNCH_HOME/sweeps/NAME/N/": {
        "what a sweep was asked for": ["sweep.json"],
        "its trials' states, and its messages": ["sweeps/*/*/journal"],
        "what --notify has taken": ["notified.json"],
    },
    "elsewhere in $GPULAUNCH_HOME": {
        "a rented controller's ledger, keys and pin, as for a job, here and on itself": [
            "controllers/*/*/*/job.json",
            "own/job.json",
        ],
        "when each machine of an ended job billed, and at what price": ["bills/*/*.json"],
        "plain copies of files that were edited on a machine": ["edits/*/*/notes.txt"],
    },
    "the output folder": {
        "each machine's checkpoint files": ["checkpoints.json"],
        "the manifests of the generations that were downloaded": [".generations/*.json"],
        "where a run's results are in its checkpoint store": ["stored.json"],
    },
    "a machine": {
        "a run's generations, and their blobs (`common/checkpoints/blob_files.py`)": [
            "generations/*.json",
            "blobs/*.pack",
            "blobs/*.link",
        ],
        "a replica of a controller's records of the run and the job": ["records"],
        "the limits, for the watchdog of the release that rented it": [".gpulaunch-limits.json"],
        "what runs were given and wrote in their working folders": ["written"],
        "the last attempt that it took part in": ["last-attempt"],
        "its container, and how that was made": ["container/state"],
        "the script's own checkpoint folder, as it was when the attempt began": [
            "checkpoints.link"
        ],
        "the files of a shared checkpoint folder that were synced": [".gpulaunch-synced"],
    },
    "the cloud": {
        "the tags `gpulaunch-*` (`clouds/rented/tags.py`); `gpulaunch-format` is the version": [
            "tags.json",
            "controller/tags.json",
            "sweep/tags.json",
        ],
        "that `down` has released a job (`clouds/rented/release_marker.py`)": [
            "released/marker.json"
        ],
    },
    "a bucket": {
        "a save's files and keys (`agent/checkpoints/bucket.py`)": ["bucket/runs/*/*/*.json"],
        "a run that a controller has left (`runs/controller/stored_results.py`)": ["results.tar"],
        "each shard's name, size, file count and SHA-256": ["gpulaunch-shards.json"],
    },
    "the checkpoint folder": {
        "a State (`training/_state.py`)": ["state.pt"],
        "a commit (`training/_commits.py`)": [".gpulaunch-commit"],
        "`_auto-resume-ID/`, with or without the `_` (`training/auto_resume/session.py`)": [
            "training-1/settings.json",
            "training-1/rank-0.pt",
        ],
        "the ImageNet trainer's checkpoint, and its result": ["checkpoint.pt", "result.json"],
    },
    "the user's own folders": {
        "what users write": ["config.yaml", "job.yaml", "hosts.txt", "schedule.yaml"],
    },
}
