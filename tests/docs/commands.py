"""Checking a command line as far as is possible with no cloud and no hosts."""

import os
import re
import shlex
import tomllib

import click

from docs.manual import ROOT
from gpulaunch.cli import options
from gpulaunch.cli.main import cli as root_command
from gpulaunch.spec import settings
from gpulaunch.spec.settings import TABLE
from gpulaunch_training.imagenet import options as trainer
from gpulaunch_training.imagenet import prepare, resize

# gc's asks the cloud what there is.
_OFFLINE_DRY_RUNS = ("run", "imagenet", "up", "python")
_MODULES = {
    "gpulaunch_training.imagenet": lambda words: trainer.parse_options(words, {}),
    "gpulaunch_training.imagenet.prepare": prepare._parser().parse_args,
    "gpulaunch_training.imagenet.resize": resize._parser().parse_args,
}
_NOT_OURS = (["aws", "s3"], ["source", ".venv/bin/activate"])


def check(text, cli):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    for words in filter(None, lines):
        assert not {"|", "&&", "||", ";", ">", "<"} & set(words), f"one command a line: {words}"
        env = {}
        while re.match(r"[A-Z_]+=", words[0]):
            name, _, env[name] = words.pop(0).partition("=")
        _check(words, env, cli)


def _check(words, env, cli):
    match words:
        case ["gpulaunch" | "scripts/gpulaunch", verb, *rest]:
            context = parse([verb, *rest])
            if verb in _OFFLINE_DRY_RUNS:
                shown = cli(verb, "--dry-run", *rest, env=env)
                assert "Dry run" in shown.stdout or "--json" in rest
            else:
                flags = {k: v for k, v in context.params.items() if k in TABLE}
                if verb == "init":  # Its options are repeatable, where a run takes one value.
                    for key in ("data", "checkpoint_store", "role"):
                        for value in flags.pop(key):
                            settings.resolve(options.given({key: value}))
                settings.resolve(options.given(flags))
        case ["python", "-m", module, *rest] if module in _MODULES:
            _MODULES[module](rest)
        case ["torchrun", *rest]:
            from torch.distributed.run import parse_args

            given = parse_args(rest)
            _MODULES[given.training_script](given.training_script_args)
        case ["python" | ".venv/bin/python", script]:
            assert (ROOT / script).is_file()
        case ["pip", "install", target]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert target in (".", *(f".[{extra}]" for extra in project["optional-dependencies"]))
        case [script, *_] if script.startswith("scripts/"):
            assert os.access(ROOT / script, os.X_OK)
        case _:
            assert words[:2] in _NOT_OURS, f"{__file__} has no check for: {shlex.join(words)}"


def parse(words):
    """The context that the command would be given."""
    context = root_command.make_context("gpulaunch", list(words))
    while isinstance(context.command, click.Group) and words:
        name, command, words = context.command.resolve_command(context, list(words))
        context = command.make_context(name, list(words), context)
        words = words if words and words[0] in getattr(command, "commands", ()) else []
    return context
