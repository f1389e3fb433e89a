"""The trainer's command line."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._errors import ArgumentParser, InputError
from .schedule import Schedule, parse_schedule

ARCHITECTURES = ("resnet50", "resnet18", "resnet8")
DEFAULT_PHASES = """[
    {"ep": 0, "sz": 64, "bs": 32, "min_scale": 0.5},
    {"ep": [0, 1], "lr": [0.01, 0.1]},
    {"ep": [1, 5], "lr": [0.1, 0.001]}
]"""

LATEST = "checkpoint.pt"


@dataclass(frozen=True)
class Options:
    """The trainer's command line, parsed."""

    data: Path | None
    sample_data: bool
    synthetic_data: bool
    workers: int | None
    schedule: Schedule
    schedule_workers: int | None
    epochs: int
    start_epoch: int | None
    short_epoch: bool
    seed: int
    arch: str
    init_bn0: bool
    no_bn_wd: bool
    momentum: float
    weight_decay: float
    precision: str
    loss_scale: float
    compile: bool | None
    name: str
    logdir: Path
    checkpoint_dir: Path
    checkpoint_seconds: float
    resume: Path | None
    print_freq: int
    evaluate: bool
    no_op: bool
    check: bool
    dist_url: str
    dist_backend: str | None
    local_rank: int | None
    scratch_dir: str | None
    stop_file: str | None

    @property
    def data_kind(self) -> str:
        return "sample" if self.sample_data else "synthetic" if self.synthetic_data else "folder"


def parse_options(arguments: Sequence[str], environ: Mapping[str, str]) -> Options:
    given = _parser().parse_args(arguments)
    _check_data_source(given)
    schedule = parse_schedule(given.phases)
    del given.phases, given.distributed
    given.epochs = _count_epochs(given, schedule)
    given.logdir = given.logdir or Path(
        environ.get("GPULAUNCH_OUTPUT_DIR") or f"{given.name}-output"
    )
    given.checkpoint_dir = given.checkpoint_dir or Path(
        environ.get("GPULAUNCH_CHECKPOINT_DIR") or given.logdir
    )
    # A restart repeats the command, and going back to --resume's file would undo the run's work.
    is_restart = environ.get("GPULAUNCH_ATTEMPT", "0") != "0" and not given.evaluate
    if is_restart and (given.checkpoint_dir / LATEST).exists():
        given.resume = None
    return Options(
        schedule=schedule,
        scratch_dir=environ.get("GPULAUNCH_SCRATCH_DIR") or None,
        stop_file=environ.get("GPULAUNCH_STOP_FILE") or None,
        **vars(given),
    )


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    """An argparse type."""

    def convert(text: str) -> int:
        if not (text.isdecimal() and len(text) < 20 and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {least} to {most}, not {text!r}"
            )
        return int(text)

    return convert


def absolute_path(text: str) -> Path | None:
    """An argparse type. Links are kept, so that shrunk copies are looked for beside the link."""
    return Path(os.path.abspath(os.path.expanduser(text))) if text else None


def _number(least: float, below: float = float("inf")) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= float(text) < below:
                return float(text)
        except ValueError:
            pass
        limit = f" and below {below:g}" if below < float("inf") else ""
        raise argparse.ArgumentTypeError(
            f"expected a number of at least {least:g}{limit}, not {text!r}"
        )

    return convert


def _check_data_source(given: argparse.Namespace) -> None:
    sources = (given.data is not None) + given.sample_data + given.synthetic_data
    if sources > 1:
        raise InputError("give only one of DATA, --sample-data and --synthetic-data")
    if sources == 0 and not given.no_op:
        raise InputError("no data: give a DATA folder, --sample-data or --synthetic-data")
    if given.evaluate and given.synthetic_data:
        raise InputError("--evaluate needs pictures to score, and --synthetic-data has none")


def _count_epochs(given: argparse.Namespace, schedule: Schedule) -> int:
    epochs: int = given.epochs or schedule.epochs
    if epochs == 0:
        raise InputError("the schedule has no end: give a rate a pair of epochs, or pass --epochs")
    if given.start_epoch is not None and given.start_epoch >= epochs:
        raise InputError(f"--start-epoch is {given.start_epoch}, but the last one is {epochs - 1}")
    return epochs


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="python -m gpulaunch_training.imagenet",
        usage="%(prog)s [DATA] [OPTIONS]",
        description="Train a ResNet on folders of pictures, with any number of workers.",
        allow_abbrev=False,
    )
    _add_data_options(parser.add_argument_group("data").add_argument)
    _add_schedule_options(parser.add_argument_group("schedule").add_argument)
    _add_model_options(parser.add_argument_group("model").add_argument)
    _add_output_options(parser.add_argument_group("outputs").add_argument)
    _add_modes(parser.add_argument_group("instead of training").add_argument)
    _add_distributed_options(parser.add_argument_group("distributed").add_argument)
    return parser


def _add_data_options(add: Callable[..., object]) -> None:
    add(
        "data",
        nargs="?",
        type=absolute_path,
        metavar="DATA",
        help="holds train/ and val/ or validation/, each with one folder a class",
    )
    add("--sample-data", action="store_true", help="use a small set of generated pictures")
    add("--synthetic-data", action="store_true", help="repeat one random batch, to measure speed")
    add(
        "-j",
        "--workers",
        type=whole_number(0, 256),
        metavar="N",
        help="loader processes for each worker (default: its share of the spare cores)",
    )


def _add_schedule_options(add: Callable[..., object]) -> None:
    add(
        "--phases",
        default=DEFAULT_PHASES,
        metavar="JSON",
        help="the schedule (default: 5 epochs at 64 pixels)",
    )
    add(
        "--schedule-workers",
        type=whole_number(1),
        metavar="N",
        help="the worker count that the phases were written for (default: the actual one)",
    )
    add("--epochs", type=whole_number(1), metavar="N", help="end after epoch N - 1")
    add("--start-epoch", type=whole_number(0), metavar="N", help="start at epoch N, from 0")
    add("--short-epoch", action="store_true", help="train only 11 batches an epoch")
    add("--seed", type=whole_number(0), default=0, help="of weights, order and crops (default: 0)")


def _add_model_options(add: Callable[..., object]) -> None:
    add("--arch", choices=ARCHITECTURES, default="resnet50", help="default: resnet50")
    add("--init-bn0", action="store_true", help="start each block's last batch-norm scale at 0")
    add("--no-bn-wd", action="store_true", help="no weight decay on batch-norm parameters")
    add("--momentum", type=_number(0, 1), default=0.9, metavar="X", help="default: 0.9")
    add("--weight-decay", "--wd", type=_number(0), default=1e-4, metavar="X", help="default: 1e-4")
    add(
        "--precision",
        choices=("auto", "bf16", "fp16", "fp32"),
        default="auto",
        help="default: bf16 on GPUs that have it, fp16 on others, fp32 on CPU",
    )
    add("--fp16", dest="precision", action="store_const", const="fp16", help="--precision fp16")
    add(
        "--loss-scale",
        type=_number(1),
        default=1024.0,
        metavar="X",
        help="the first loss scale of fp16, which then adapts (default: 1024)",
    )
    add(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="use torch.compile (default: on a GPU, in phases long enough to repay it)",
    )


def _add_output_options(add: Callable[..., object]) -> None:
    add("--name", default="imagenet", help="the run's name (default: imagenet)")
    add(
        "--logdir",
        type=absolute_path,
        metavar="DIR",
        help="default: $GPULAUNCH_OUTPUT_DIR, else NAME-output",
    )
    add(
        "--checkpoint-dir",
        type=absolute_path,
        metavar="DIR",
        help="a checkpoint.pt here is resumed (default: $GPULAUNCH_CHECKPOINT_DIR, else logdir)",
    )
    add(
        "--checkpoint-seconds",
        type=_number(0),
        default=120.0,
        metavar="S",
        help="time between saves within an epoch (default: 120)",
    )
    add("--resume", type=absolute_path, metavar="FILE", help="resume from this file instead")
    add(
        "-p",
        "--print-freq",
        type=whole_number(1),
        default=50,
        metavar="N",
        help="steps between progress lines (default: 50)",
    )


def _add_modes(add: Callable[..., object]) -> None:
    add("-e", "--evaluate", action="store_true", help="score a checkpoint on the validation set")
    add("--no-op", action="store_true", help="connect the workers and do one all-reduce")
    add("--check", action="store_true", help="check the options and DATA's layout, without torch")


def _add_distributed_options(add: Callable[..., object]) -> None:
    add("--dist-url", type=_rendezvous_url, default="env://", metavar="URL", help="default: env://")
    add("--dist-backend", choices=("nccl", "gloo"), help="default: nccl with GPUs, else gloo")
    add(
        "--local-rank",
        "--local_rank",
        type=whole_number(0),
        metavar="N",
        help="passed by torch.distributed.launch",
    )
    add("--distributed", action="store_true", help="has no effect: launchers are detected")


def _rendezvous_url(text: str) -> str:
    if text != "env://" and not text.startswith(("tcp://", "file://")):
        raise argparse.ArgumentTypeError(
            f"expected env://, tcp://HOST:PORT or file://PATH, not {text!r}"
        )
    return text
