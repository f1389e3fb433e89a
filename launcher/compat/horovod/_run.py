"""`horovod.run`: as `horovod.spark.run`, on the job that GPULAUNCH_JOB names, or else here."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...errors import UsageError
from . import spark


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Call `func` on `num_proc` processes, and return the results in rank order.

    The job's machines stand for the hosts. The options for reaching those have no effect.
    """
    names = {host.partition(":")[0] for host in hosts.split(",")} if hosts else set()
    has_other_hosts = hostfile or host_discovery_script or names - {"localhost", "127.0.0.1"}
    if has_other_hosts and not os.environ.get("GPULAUNCH_JOB"):
        raise UsageError(
            "horovod.run is given hosts, and GPULAUNCH_JOB names no job to stand for them",
            "Run: gpulaunch up pool --hosts FILE",
            "Then start the script with GPULAUNCH_JOB=pool.",
        )
    size, fewest = num_proc if np is None else np, min_num_proc or min_np
    if fewest or host_discovery_script:
        return spark.run_elastic(func, args, kwargs, size, fewest, reset_limit=reset_limit)
    return spark.run(func, args, kwargs, size)
