"""Keeps a script in one W&B or MLflow run across attempts, unless the user has named a run.

Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

_WANDB_CHOICES = ("RUN_ID", "RESUME", "RESUME_FROM", "FORK_FROM", "SWEEP_ID")
_MLFLOW_TAG = "gpulaunch.run_id"


def name_wandb_run(rank: int) -> None:
    """Set W&B's variables for this worker."""
    if commit := os.environ.get("GPULAUNCH_GIT_COMMIT"):
        os.environ.setdefault("WANDB_GIT_COMMIT", commit)
    is_chosen = any(f"WANDB_{name}" in os.environ for name in _WANDB_CHOICES)
    if (run_id := _run_id(rank)) and not is_chosen:
        os.environ.update(WANDB_RUN_ID=run_id, WANDB_RESUME="allow")


def adapt_wandb(wandb: Any) -> None:
    """Give our id to the first `wandb.init` alone, and only if the script has chosen none.

    Left in the variables, it would merge all of the script's runs, and rule out a fork or a rewind.
    """
    run_id = _run_id(int(os.environ.get("RANK", 0)))
    if not run_id or os.environ.get("WANDB_RUN_ID") != run_id or not hasattr(wandb, "init"):
        return
    del os.environ["WANDB_RUN_ID"]
    if os.environ.get("WANDB_RESUME") == "allow":
        del os.environ["WANDB_RESUME"]
    init, unused = wandb.init, {os.getpid()}

    @functools.wraps(init)
    def init_with_id(*args: Any, **options: Any) -> Any:
        if os.getpid() in unused and not _has_chosen_wandb_run(options):
            options.update(id=run_id, resume="allow")
        run = init(*args, **options)
        unused.clear()
        return run

    wandb.init = init_with_id


def adapt_mlflow(module: Any) -> None:
    """Tag new runs. In a later attempt, the first that the script asks for is its last one."""
    run_id = _run_id(int(os.environ.get("RANK", 0)))
    if not run_id:
        return
    client, create = module.MlflowClient, module.MlflowClient.create_run
    may_reopen = {os.getpid()} if os.environ.get("GPULAUNCH_ATTEMPT", "0") != "0" else set()

    @functools.wraps(create)
    def create_run(
        self: Any, experiment_id: str, start_time: Any = None, tags: Any = None, *a: Any, **k: Any
    ) -> Any:
        tags = dict(tags or {})
        if commit := os.environ.get("GPULAUNCH_GIT_COMMIT"):
            tags.setdefault("mlflow.source.git.commit", commit)
        if "mlflow.parentRunId" not in tags:
            tags[_MLFLOW_TAG] = run_id
            if os.getpid() in may_reopen:
                may_reopen.clear()
                if earlier := _reopen_mlflow_run(self, experiment_id, run_id):
                    _keep_first_parameters(client, earlier)
                    return earlier
        return create(self, experiment_id, start_time, tags, *a, **k)

    client.create_run = create_run


def _run_id(rank: int) -> str:
    """Two processes cannot write to one run, so each rank that logs has its own."""
    run_id = os.environ.get("GPULAUNCH_RUN_ID", "")
    return f"{run_id}-r{rank}" if run_id and rank else run_id


def _has_chosen_wandb_run(options: dict[str, Any]) -> bool:
    settings = options.get("settings")
    if not isinstance(settings, dict):
        settings = {name: getattr(settings, name, None) for name in map(str.lower, _WANDB_CHOICES)}
    return (
        any(options.get(name) for name in ("id", "resume_from", "fork_from"))
        or options.get("resume") in ("must", "never")
        or any(settings.get(name.lower()) for name in _WANDB_CHOICES)
        or any(f"WANDB_{name}" in os.environ for name in _WANDB_CHOICES)
    )


def _reopen_mlflow_run(client: Any, experiment_id: str, run_id: str) -> Any:
    try:
        query = f"tags.`{_MLFLOW_TAG}` = '{run_id}'"
        for run in client.search_runs([experiment_id], query, max_results=1):  # The newest.
            client.update_run(run.info.run_id, status="RUNNING")
            return client.get_run(run.info.run_id)
    except Exception as error:  # A second run is better than no training.
        sys.stderr.write(f"gpulaunch: warning: cannot go on in the same MLflow run: {error}\n")
    return None


def _keep_first_parameters(client: Any, run: Any) -> None:
    """MLflow refuses a second value for a parameter, and a path or a time differs each attempt."""
    known, log_param, log_batch = run.data.params, client.log_param, client.log_batch

    def first(run_id: str, key: str, value: Any) -> Any:
        return known.get(key, value) if run_id == run.info.run_id else value

    @functools.wraps(log_param)
    def log_first(self: Any, run_id: str, key: str, value: Any, *args: Any, **options: Any) -> Any:
        logged = log_param(self, run_id, key, first(run_id, key, value), *args, **options)
        return value if isinstance(logged, str) else logged

    @functools.wraps(log_batch)
    def log_firsts(
        self: Any, run_id: str, metrics: Any = (), params: Any = (), *args: Any, **options: Any
    ) -> Any:
        params = [type(each)(each.key, first(run_id, each.key, each.value)) for each in params]
        return log_batch(self, run_id, metrics, params, *args, **options)

    client.log_param, client.log_batch = log_first, log_firsts
