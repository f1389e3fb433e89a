"""Settings from flags, variables, the job file and the user's config, merged in that order."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from .. import state_dir
from ..common.containers import PASSWORD_VARIABLE
from ..errors import UsageError
from . import command, images, launchers, table, uv, yaml_file
from .container import Container
from .document import Value
from .kinds import variable_name as variable_name
from .rental import PAID_CLOUDS, Rental
from .run import CLOUDS, RunSpec, name_from

TABLE = table.rows(RunSpec) | table.rows(Rental)

# Other launchers' words. They are refused, with ours as the suggestion.
SYNONYMS = {
    **dict.fromkeys(("num_nodes", "nodes", "nnodes", "num_tasks", "num_machines"), "machines"),
    **dict.fromkeys(("run", "cmd", "script", "entrypoint", "args"), "command"),
    **dict.fromkeys(("install_script", "install"), "setup"),
    **dict.fromkeys(("docker", "docker_image", "container_image"), "container"),
    **dict.fromkeys(("envs", "environment"), "env"),
    **dict.fromkeys(("budget", "max_spend"), "max_cost"),
    **dict.fromkeys(("timeout", "time_limit"), "max_time"),
    **dict.fromkeys(("working_dir", "cwd"), "workdir"),
}
# Either of a pair cancels the other in weaker layers.
_RIVALS = (
    ("venv", "conda_env"),
    ("gpus", "instance_type"),
    ("jump_host", "proxy_command"),
    ("zone", "region"),
)
_FROM_VARIABLES = ("cloud", "region", "zone", "owner", "allow_missing_gpus", "notify")

Settings = dict[str, Any]


def resolve(
    given: Mapping[str, Value], job_file: Path | None = None, more_keys: Collection[str] = ()
) -> Settings:
    """Parse every setting that is set anywhere. The strongest layer wins, unless values add up.

    The job file may also have `more_keys`, which are passed over.
    """
    layers = _layers(given, job_file, more_keys)
    _drop_overruled(layers)
    settings: Settings = {}
    for key, row in TABLE.items():
        values, parse = [layer[key] for layer in layers if key in layer], row.kind.parse
        if key == "env":
            settings[key] = {}
            for value in values:
                _refuse_indented_settings(value)
                settings[key] |= parse(value)
        elif key == "tag":
            if merged := {name: text for value in values for name, text in parse(value).items()}:
                settings[key] = tuple(f"{name}={text}" for name, text in merged.items())
        elif row.kind.adds_up:
            settings[key] = tuple(dict.fromkeys(item for value in values for item in parse(value)))
        elif values:
            settings[key] = parse(values[-1])
    for key in ("container_mount", "container_option"):
        if key in given and not settings.get("container"):
            raise given[key].error("there is no --container for it")
    if "hosts" in settings:
        settings["cloud"] = "hosts"
    if "machines" in settings:
        least, most = settings["machines"]
        there_are = len(settings["hosts"]) if "hosts" in settings else most
        if least > there_are:
            raise UsageError(f"{least} machines are wanted, and the hosts file names {there_are}")
        settings["machines"] = min(most, there_are)
        if least < settings["machines"]:
            settings["min_machines"] = least
    return settings


def read_job_file(path: Path, more_keys: Collection[str]) -> dict[str, Value]:
    """Return what a job file sets, by key."""
    return _fields(yaml_file.read(path), [*TABLE, *more_keys])


def arguments(**plain: Any) -> dict[str, Value]:
    """Wrap a function's keyword arguments for `resolve`. None means not given."""
    return {key: Value.of(value, key) for key, value in plain.items() if value is not None}


def with_units(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that are settings, with plain numbers taken as seconds or bytes."""
    found = {key: value for key, value in keywords.items() if key in TABLE}
    for key, value in found.items():
        if (unit := TABLE[key].kind.unit) and not isinstance(value, str | None):
            found[key] = f"{value:f}{unit}"
    return found


def own_images(cloud: str) -> dict[str, images.ImageEntry]:
    """Return the images that the user's config names for a cloud."""
    section = _config().get("images")
    return images.parse(section)[cloud] if section else {}


def images_config() -> str:
    """Return the text of a config that has the user's own images, and nothing else."""

    def plain(value: Value) -> Any:
        if isinstance(value.content, dict):
            return {key: plain(item) for key, item in value.content.items()}
        return list(map(plain, value.content)) if isinstance(value.content, list) else value.content

    section = _config().get("images")
    return json.dumps({"images": plain(section) if section else None}, ensure_ascii=False)


def run_spec(settings: Settings, keep: bool = False) -> RunSpec:
    """Make a run's spec from resolved settings. `keep`: its machines are kept afterwards."""
    chosen = command.Command.parse(settings.get("command", ()))
    variables = [f"{name}={text}" for name, text in settings.get("env", {}).items()]
    command.check_length([*chosen.program, *chosen.arguments, *variables])
    for_runs: Settings = {"spot": "reservation" not in settings}
    if not keep:
        for_runs["idle_timeout"] = 1800
    known = {key.name: settings[key.name] for key in fields(RunSpec) if key.name in settings}
    known |= {**_split_command(chosen, settings), "rental": Rental.of(for_runs | settings)}
    if (container := Container.of(settings)) and container.user:
        known["registry_user"] = container.user
        known["secret"] = (*known.get("secret", ()), PASSWORD_VARIABLE)
    # The default names of jobs that were made with --launcher none must not change.
    named = chosen if settings.get("launcher") == "none" else known["command"]
    return RunSpec(**{"name": name_from(named.stem), **known})


def sync_limit(given: Mapping[str, Value] | None = None) -> int:
    """Return the most bytes to sync, by the flag or the config."""
    limit: int = resolve(given or {}).get("sync_limit", RunSpec.sync_limit)
    return limit


def _split_command(typed: command.Command, settings: Settings) -> Settings:
    """Split `uv run` and a launcher from the script. Returns the spec's fields that this sets."""
    workdir, launcher = settings.get("workdir"), settings.get("launcher", RunSpec.launcher)
    script, launcher = launchers.split(uv.split(typed, workdir, launcher), launcher)
    if script != typed:
        before = typed.words[: len(typed.words) - len(script.arguments)]
        script = replace(script, as_typed=tuple(before))
    wants_torch = settings.keys() & {"launcher", "nproc_per_node"} or script.launcher
    if not (wants_torch or "torch" in settings.get("setup", "")) and uv.lock_lacks_torch(
        script, workdir
    ):
        note = "uv.lock has no torch, so the command runs once on each machine, with no torchrun."
        return {"command": script, "launcher": "none", "notes": (note,)}
    return {"command": script, "launcher": launcher}


def _layers(
    given: Mapping[str, Value], job_file: Path | None, more_keys: Collection[str]
) -> list[dict[str, Value]]:
    """Return what each source sets, the weakest first."""
    config = _config()
    layers = [{key: value for key, value in config.items() if key in TABLE}]
    if job_file:
        layers.append(read_job_file(job_file, more_keys))
    variables = {key: f"GPULAUNCH_{key.upper()}" for key in _FROM_VARIABLES}
    layers.append({k: Value(os.environ[v], v) for k, v in variables.items() if os.environ.get(v)})
    layers.append(dict(given))
    named = [layer["cloud"].choice(CLOUDS) for layer in layers if "cloud" in layer]
    if named and named[-1] in PAID_CLOUDS and named[-1] in config:
        layers.insert(1, _fields(config[named[-1]], table.rows(Rental)))
    return layers


def _drop_overruled(layers: list[dict[str, Value]]) -> None:
    """Of two settings that exclude each other, keep the one from the stronger layer."""
    for at, layer in enumerate(layers):
        overruled = [b for pair in _RIVALS for a, b in (pair, reversed(pair)) if a in layer]
        if "cloud" in layer and layer["cloud"].choice(CLOUDS) != "hosts":
            if "hosts" in layer:
                raise layer["hosts"].error(f"a hosts file does not go with {layer['cloud'].where}")
            overruled.append("hosts")
        if "hosts" in layer:
            overruled.append("cloud")
        for weaker in layers[:at]:
            for key in overruled:
                weaker.pop(key, None)


def _refuse_indented_settings(env: Value) -> None:
    if isinstance(env.content, dict):
        for name, item in env.content.items():
            if not name.isupper() and name.lower().replace("-", "_") in TABLE:
                raise item.error("this key is indented under 'env'", "Move it to the margin.")


def _config() -> dict[str, Value]:
    """Read the user's settings, their images, and a section of settings for each paid cloud."""
    path = state_dir.home() / "config.yaml"
    if os.path.lexists(path):
        keys = [key for key in TABLE if key not in ("name", "command")]
        return _fields(yaml_file.read(path), [*keys, "images", *PAID_CLOUDS])
    # To go on without it would be to go on without the limits that it sets.
    for other in map(path.with_name, ("config.yml", "config.yaml.txt", "Config.yaml")):
        if os.path.exists(other):
            raise UsageError(f"{other} is not read under that name", "Rename it to config.yaml.")
    return {}


def _fields(section: Value, keys: Collection[str]) -> dict[str, Value]:
    return section.fields(keys, SYNONYMS, [key for key, row in TABLE.items() if row.never_blank])
