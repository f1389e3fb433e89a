"""Giving machines their container's image, and `up` its containers."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..clouds.base import Observer
from ..common.containers import PASSWORD_VARIABLE
from ..common.protocol.containers import ContainerConfig, PullConfig, PulledImage, StartedContainer
from ..formatting import machines_text
from ..parallel import on_all
from ..plan import container
from ..remote.client import LongOperation, value_of
from ..spec.container import Container
from ..timeouts import pull_seconds
from . import progress
from .connection import Connection

Begin = Callable[[Connection, LongOperation[PulledImage]], LongOperation[PulledImage]]


def pull(
    conns: Sequence[Connection],
    wanted: Container,
    begin: Begin,
    observer: Observer,
    show: progress.Show,
    agree: Callable[[str], str] = str,
) -> Container:
    """Get the very same image onto all machines, and return `wanted` pinned to it.

    `begin` starts a pull with the registry's password. `agree` is given the first machine's image,
    and returns the one that all are to have.
    """

    def pull_on(some: Sequence[Connection], image: str) -> list[PulledImage]:
        pulls = on_all(some, lambda c: begin(c, c.agent.pull_image(_config(c, image, wanted))))
        results = progress.follow(pulls, "pulling the image", show, observer.check)
        for conn, result in zip(some, results, strict=True):
            for warning in result["warnings"]:
                observer.say(f"warning: {conn.machine.label}: {warning}")
        if new := [c.index for c, result in zip(some, results, strict=True) if result["is_new"]]:
            observer.say(f"Pulled {wanted.image} on {machines_text(new)}.")
        return results

    def is_ready(conn: Connection) -> bool:
        # On a rented machine, a pull also readies the engine and the GPUs' runtime.
        return not conn.cloud.capabilities.may_sudo and conn.agent.has_image(wanted.pinned)

    if wanted.pinned and all(on_all(conns, is_ready)):  # That is quicker than an empty pull.
        return wanted
    found = [result["pinned"] for result in pull_on(conns, wanted.full_name)]
    pinned = agree(found[0])
    if others := [conn for conn, own in zip(conns, found, strict=True) if own != pinned]:
        pull_on(others, pinned)
    return replace(wanted, pinned=pinned)


def start(conn: Connection, config: ContainerConfig, run: str | None) -> StartedContainer:
    """Start a machine's container, unless it runs. `run` is the token of the run that needs it."""
    started: StartedContainer = value_of(conn.agent.start_container(config, run))
    return started


def start_for_job(
    conns: Sequence[Connection], wanted: Container, observer: Observer, show: progress.Show
) -> None:
    """Give the machines containers that last as long as the job."""

    def secrets(conn: Connection) -> str:
        return f"{conn.facts.state}/container/login/password"

    def with_password(
        conn: Connection, pulling: LongOperation[PulledImage]
    ) -> LongOperation[PulledImage]:
        passed = {PASSWORD_VARIABLE: os.environ[PASSWORD_VARIABLE]} if wanted.user else {}
        conn.agent.make_folders([conn.facts.workdir, os.path.dirname(secrets(conn))])
        conn.agent.write(secrets(conn), json.dumps(passed).encode(), mode=0o600)
        return pulling.start(secrets=secrets(conn))

    def start_container(conn: Connection) -> None:
        may_sudo = conn.cloud.capabilities.may_sudo
        start(conn, container.config(pinned, conn.facts, may_sudo), run=None)

    try:
        pinned = pull(conns, wanted, with_password, observer, show)
    finally:
        on_all(conns, lambda conn: conn.agent.remove([secrets(conn)]))
    on_all(conns, start_container)


def _config(conn: Connection, image: str, wanted: Container) -> PullConfig:
    return {
        "image": image,
        "user": wanted.user,
        "cloud": conn.facts.metadata,
        "may_sudo": conn.cloud.capabilities.may_sudo,
        "needs_gpus": bool(conn.facts.gpus),
        "stall_seconds": pull_seconds(),
    }
