"""Everything that can be checked and planned before a machine exists."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..clouds import registry
from ..clouds.base import Needs, Preview, Request
from ..cluster.machines import reusable
from ..common import file_tree
from ..common.protocol.storage import ARCHIVE_ENDINGS
from ..errors import GpulaunchError, UsageError
from ..formatting import size_text
from ..notify import services
from ..plan import build, container, needs, shell
from ..plan.build import MachinePlan
from ..plan.facts import Facts
from ..plan.shell import Placeholder
from ..remote.selection import RUNS_FOLDER, Selection, select
from ..spec import command_options, launchers, storage, uv
from ..spec.command import Command
from ..spec.run import RunSpec
from ..state_dir import run_numbers
from . import buckets, container_image, provenance, spares, worst_case
from .controller import price
from .controller.choice import Choice, choose
from .redaction import redacted


@dataclass(frozen=True)
class Plan:
    """A run as it would start now."""

    spec: RunSpec
    number: int
    output: Path
    is_new_job: bool
    preview: Preview
    selection: Selection | None
    machines: list[MachinePlan]
    resume_from: Path | None = None  # A checkpoint folder on the client. `submit` chooses it.
    checkout: provenance.Checkout | None = None
    controller: Choice = Choice()  # noqa: RUF009

    @property
    def shown(self) -> RunSpec:
        """The spec as it may be printed and recorded."""
        return redacted(self.spec)

    @property
    def notes(self) -> list[str]:
        notes = [*self.preview.notes, *build.notes(self.spec, self.preview.machines)]
        if self.selection:
            notes += uv.notes(self.spec.command, {entry.path for entry in self.selection.entries})
        return notes

    @property
    def placeholders(self) -> list[Placeholder]:
        used = {name for machine in self.machines for name in machine.variables}
        return [p for p in (build.PORT, *self.preview.placeholders) if p.name in used]

    @property
    def warnings(self) -> list[str]:
        of_files = self.selection.warnings if self.selection else []
        return [*of_files, *worst_case.warnings(self.spec, self.is_new_job)]

    @property
    def worst_case(self) -> list[str]:
        return worst_case.lines(self.spec, self.is_new_job)

    def container_commands(self, machine: MachinePlan) -> list[str]:
        """Return the lines that start a machine's container, if the run has one."""
        if not self.spec.container:
            return []
        facts = self.preview.machines[machine.index]
        # A plan has its directory as a person reads it, which is not the word in `facts`.
        is_synced = machine.directory == shell.readable(facts.workdir)
        directory = facts.workdir if is_synced else machine.directory
        config = build.container_config(self.spec, facts, directory)
        return container.commands(facts, config)

    def as_json(self) -> dict[str, Any]:
        sync = None
        if self.selection:
            files = [entry.path for entry in self.selection.entries]
            sync = {"from": str(self.selection.root), "files": files, "bytes": self.selection.size}
        return {
            "name": self.spec.name,
            "run": self.number,
            "cloud": self.spec.cloud,
            "new_job": self.is_new_job,
            "requests": list(self.preview.requests),
            "sync": sync,
            "setup": "" if self.spec.skip_setup else self.shown.setup,
            "container": self.spec.container,
            "conda_env": self.spec.conda_env,
            "venv": self.spec.venv,
            "controller": self.spec.controller,
            "secrets": list(self.spec.secret),
            "notify": list(self.shown.notify),
            "data": self.shown.data,
            "checkpoint_store": self.spec.checkpoint_store,
            "collect": list(self.spec.collect),
            "launcher": self.spec.launcher,
            "machines": [vars(machine) for machine in self.machines],
            "container_commands": list(map(self.container_commands, self.machines)),
            "placeholders": {f"<{p.name}>": p.meaning for p in self.placeholders},
            "output": str(self.output),
            "notes": self.notes,
            "warnings": self.warnings,
            "worst_case": self.worst_case,
        }


def preview(cloud: str, name: str, wanted: Request, online: bool) -> tuple[Preview, bool]:
    """Return the machines that a run would use, and whether they have to be made."""
    provider = registry.get(cloud)
    existing, missing = reusable(provider, name, wanted, online)
    if not existing and not missing:
        return provider.preview(name, wanted, online=online), True
    seen = provider.preview_reuse(name, wanted, existing, missing, online)
    facts = sorted([*seen.machines, *(m.facts for m in existing)], key=lambda facts: facts.index)
    return replace(seen, machines=facts), False


def preview_run(spec: RunSpec, online: bool) -> tuple[Preview, bool]:
    """Return the `preview` of a run: the machines that train, at a price that covers its spares."""
    seen, is_new_job = preview(spec.cloud, spec.name, spares.request_for(spec), online)
    return spares.set_apart(seen, spec.spares), is_new_job


def plan(
    spec: RunSpec,
    output: Path | None = None,
    directories: Sequence[str] = (),
    *,
    online: bool = True,
) -> Plan:
    """Plan a run, and change nothing. Raises UsageError for what is sure to fail.

    Workers start in `directories`, one for each machine, or else in the synced folder. Unless
    `online`, nothing is asked of a cloud or a host, and placeholders stand for their answers.
    """
    services.check(spec.notify)
    controller = choose(spec, online=online)
    spec = replace(spec, controller=controller.where)
    with_controller = price.start_preview(spec, controller, online)
    seen, is_new_job = preview_run(spec, online)
    seen = with_controller(seen)
    if seen.has_nat_gateway:
        spec = replace(spec, rental=replace(spec.rental, nat_gateway=True))
    spec = buckets.with_mounts(launchers.fitted(spec, len(seen.machines)))
    if online:
        spec = buckets.resolve(spec)
    if online and (wanted := spec.in_container):
        may_have_role = bool(spec.rental.role) or not is_new_job
        wanted = container_image.checked(wanted, spec.cloud, seen, may_have_role, spec.secret)
        spec = replace(spec, pinned_image=wanted.pinned)
    number = max(run_numbers(spec.name), default=0) + 1
    while output is None and Path(RUNS_FOLDER, spec.name, str(number)).exists():
        number += 1
    output = check_output(output or Path(RUNS_FOLDER, spec.name, str(number)))
    selection = checkout = None
    if spec.workdir is not None:
        leave_out = [output, Path(spec.data)] if spec.data else [output]
        selection = select(Path(spec.workdir), spec.sync_limit, leave_out)
        spec = replace(spec, command=_locate(spec, selection, is_new_job, seen.machines[0]))
        if is_new_job and not spec.setup:
            _check_launcher_config(spec.command, selection)
        if checkout := provenance.checkout_of(selection):
            spec = replace(spec, git_commit=checkout.commit, git_dirty=checkout.is_dirty)
        _check_checkpoint_dir(spec, selection)
    check_disk_space(spec, seen.disk)
    directories = directories or [machine.workdir for machine in seen.machines]
    plans = build.machine_plans(redacted(spec), seen.machines, directories, number)
    return Plan(
        spec, number, output, is_new_job, seen, selection, plans, None, checkout, controller
    )


def check_ready(plan: Plan) -> None:
    """Check what a real run needs beyond a sound plan."""
    spec = plan.spec
    check_secrets(spec)
    if plan.controller.host:
        from .controller import preparation  # Slow to import, and a dry run does not need it.

        preparation.check_host(spec.name, plan.controller.host)
    memory = needs.memory(spec, [len(machine.ranks) for machine in plan.machines])
    # Set-up, the user's variables and an older job's shell can all bring in what is missing here.
    changes = spec.may_install or {"PATH", "PYTHONPATH"} & set(spec.env)
    is_plain = plan.is_new_job and not changes
    software = Needs(needs.modules(spec), needs.programs(spec)) if is_plain else Needs()
    registry.get(spec.cloud).check(replace(software, memory=memory))


def check_secrets(spec: RunSpec) -> None:
    for name in spec.secret:
        if name not in os.environ:
            raise UsageError(f"the secret {name} is not set here", f"Export {name} first.")


def training_package() -> Path:
    """Find the folder of gpulaunch_training without importing it."""
    found = find_spec("gpulaunch_training")
    if not found or not found.origin:
        raise GpulaunchError("gpulaunch_training is missing", "Install gpulaunch again.")
    return Path(found.origin).parent


def unusable_checkpoint_dir(spec: RunSpec, problem: str) -> UsageError:
    return UsageError(
        f"--checkpoint-dir: {spec.checkpoint_dir} {problem}",
        "Name a real folder in the working folder. For storage that all machines share, add "
        "--shared-dir.",
    )


def _check_checkpoint_dir(spec: RunSpec, selection: Selection) -> None:
    for entry in selection.entries if spec.checkpoint_dir else ():
        if f"{spec.checkpoint_dir}/".startswith(f"{entry.path}/"):
            problem = f"leads through a link to {entry.target}" if entry.target else "is a file"
            raise unusable_checkpoint_dir(spec, problem)


def check_output(output: Path) -> Path:
    """Return the absolute path of a folder that a run's results can go to."""
    output = Path(os.path.abspath(os.path.expanduser(output)))
    nearest = next(path for path in (output, *output.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(
            f"cannot write results to {output}: {nearest} is not a folder that you can write to",
            "Choose another place with --output.",
        )
    if nearest == output and any(output.iterdir()):
        raise UsageError(f"--output: {output} is not empty", "Name a new or empty folder.")
    return output


def _locate(spec: RunSpec, selection: Selection, is_new_job: bool, machine: Facts) -> Command:
    """Return the command with its script named as the machines will find it."""
    command = spec.command
    root = selection.root
    if command.script is None:
        return command
    script = Path(command.script)
    if script.is_absolute():
        script = script.parent.resolve() / script.name
        if not script.is_relative_to(root):
            if is_new_job:
                _check_outside(spec, command.script, root, machine)
            return command  # The machines are asked for it before the launch.
    path = os.path.relpath(root / script, root)
    synced = {entry.path for entry in selection.entries}
    # The script may be below a synced link, or be a folder with a __main__.py.
    is_sent = {path, f"{path}/__main__.py", *map(str, Path(path).parents)} & synced
    is_program = not command.is_python and os.sep not in command.script
    if not is_sent:
        if re.search(r"\s" if is_program else r"\s-+\w|\.(py|sh)\s", command.script):
            raise UsageError(
                f"{command.script.split()[0]} and what follows it are given as one word",
                "Leave out the quotes around them all, or give each its own item of the list.",
            )
        if is_program or not is_new_job or spec.setup:
            return command  # The machines may have it; they are asked before the launch.
        raise _not_synced(command.script, path, root)
    if command.is_python:
        name = path if script.is_absolute() else command.script
        return replace(command, program=(*command.program[:-1], name))
    if os.access(root / path, os.X_OK):
        return replace(command, program=(f"./{path}",))
    if path.endswith(".sh"):
        return replace(command, program=("bash", path))
    if is_program and shutil.which(path):
        return command
    raise UsageError(f"{command.script} is not executable", f"Run: chmod +x {command.script}")


def _check_launcher_config(command: Command, selection: Selection) -> None:
    """Refuse an accelerate config file, in the synced folder, that would not be there."""
    file = command_options.value(command.launcher_options, "--config-file")
    if file and not os.path.isabs(file):
        path = Path(os.path.normpath(file))
        if not {entry.path for entry in selection.entries} & {*map(str, (path, *path.parents))}:
            raise _not_synced(file, str(path), selection.root)


def _check_outside(spec: RunSpec, script: str, root: Path, machine: Facts) -> None:
    """Refuse an absolute path that new machines are sure to lack."""
    if spec.may_install:
        return
    path = Path(script)
    if machine.is_local and not path.exists():
        raise UsageError(f"there is no {script}")
    is_stock = registry.capabilities(spec.cloud).provisions and not spec.rental.image
    if is_stock and path.is_relative_to(Path.home()) and not path.is_relative_to(machine.home):
        raise UsageError(
            f"{script} is outside the synced folder, {root}", "Choose its folder with --workdir."
        )


def _not_synced(script: str, path: str, root: Path) -> UsageError:
    if path.startswith("../"):
        return UsageError(
            f"{script} is outside the synced folder, {root}", "Choose that folder with --workdir."
        )
    if (root / path).exists():
        return UsageError(
            f"{script} would not be sent to the machines",
            "Take it out of .gitignore or .gpulaunchignore.",
        )
    return UsageError(
        f"there is no {script} in {root}",
        "The script's path starts at --workdir, the synced folder.",
    )


def check_disk_space(spec: RunSpec, disk: int | None) -> None:
    """Raise UsageError if the data cannot fit in `disk`: the largest disk's bytes, if known."""
    if disk and spec.data and (needed := _least_needed(spec, spec.data)) > disk:
        raise UsageError(
            f"--data needs at least {size_text(needed)}, "
            f"and a machine's whole disk has {size_text(disk)}",
            "Rent more with --disk-size, or a type with larger NVMe disks.",
        )


def _least_needed(spec: RunSpec, data: str) -> int:
    """Return the bytes that the data needs. An archive is there twice while it is unpacked."""
    if data.startswith(storage.REMOTE):
        return 0
    if data.startswith(storage.WEB):
        return 2 * buckets.archive_size(data)
    if not data.startswith(storage.BUCKETS):
        return sum(entry.size for entry in file_tree.scan(data, follow=True))
    with suppress(buckets.Inconclusive):
        size, is_one_object = buckets.Bucket(spec, data, "--data").least_size()
        has_ending = storage.label(data).lower().endswith(ARCHIVE_ENDINGS)
        return 2 * size if is_one_object and has_ending else size
    return 0
