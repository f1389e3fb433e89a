"""What a checkpoint holds, and how it reaches every worker from the leader's disk.

Besides the fields of `Progress`, a checkpoint has:

    version      1
    arch         the model's name
    classes      the class names, in label order
    state_dict   the weights, with no `module.` prefix
    optimizer    {"momentum": {name: tensor}}; not in model_best.pt
    scaler       the state of fp16's loss scale; not in model_best.pt

The best epoch is that with the best top-5, and then top-1.
"""

from __future__ import annotations

import io
import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from .._commits import last_commit, next_commit, speaks_for_machine, write_commit
from .._errors import InputError, TrainingError
from .._files import replacing
from .._world import World
from .learner import Learner
from .options import LATEST, Options

FORMAT_VERSION = 1
BEST = "model_best.pt"


@dataclass
class Progress:
    """How far training has come."""

    epoch: int = 0
    """The epoch under way, or the next."""
    position: int = 0
    """The pictures done in that epoch, by all workers together."""
    pictures_seen: int = 0
    seconds: float = 0.0
    best_top5: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    """The epoch, seconds, top1 and top5 of each validation so far."""


class Checkpoints:
    """Only the leader reads and writes checkpoints, but all workers call each method together."""

    def __init__(
        self, options: Options, world: World, learner: Learner, classes: list[str]
    ) -> None:
        self.latest = options.checkpoint_dir / LATEST
        self.origin = options.resume or self.latest
        self._options = options
        self._world = world
        self._learner = learner
        self._classes = classes

    def restore(self) -> Progress | None:
        """Load the checkpoint into the learner. Return None if there is none to resume."""
        content = self._fetch()
        if content is None:
            return None
        saved = _decode(content, self.origin)
        self._require_fit(saved)
        self._learner.restore(saved)
        return Progress(**{f.name: saved[f.name] for f in fields(Progress) if f.name in saved})

    def save(self, progress: Progress, best: bool = False) -> None:
        started = time.monotonic()
        self._world.leader_does(lambda: self._write_files(progress, best))
        self._commit(time.monotonic() - started)

    def _commit(self, seconds: float) -> None:
        """Have the launcher copy the files to other machines, if they lie where it looks."""
        variable = os.environ.get("GPULAUNCH_CHECKPOINT_DIR")
        root, folder = Path(variable or "").resolve(), self.latest.parent.resolve()
        if not all(self._world.gather(bool(variable) and folder.is_relative_to(root))):
            return
        commit = next_commit(self._world, last_commit(self._world, root))
        if speaks_for_machine():
            written = [folder / LATEST, folder / BEST] if self._world.is_leader else []
            write_commit(root, commit, filter(Path.exists, written), seconds)

    def _write_files(self, progress: Progress, best: bool) -> None:
        identity = {"version": FORMAT_VERSION, "arch": self._options.arch, "classes": self._classes}
        saved = {**identity, **asdict(progress), **self._learner.state()}
        if not all(tensor.isfinite().all() for tensor in saved["state_dict"].values()):
            raise TrainingError(
                "training has diverged: some weights are not finite, so they were not saved\n"
                "  The learning rate may be too high for this data and batch."
            )
        if best:
            weights_only = {k: v for k, v in saved.items() if k not in ("optimizer", "scaler")}
            _write(weights_only, self.latest.with_name(BEST))
        _write(saved, self.latest)

    def _fetch(self) -> bytes | None:
        content, problem = b"", ""
        if self._world.is_leader:
            try:
                content = self.origin.read_bytes()
                problem = "" if content else f"the checkpoint {self.origin} is empty"
            except FileNotFoundError:
                if self._options.resume or self._options.evaluate:
                    problem = f"there is no checkpoint at {self.origin}"
            except OSError as error:
                problem = f"cannot read the checkpoint {self.origin}: {error.strerror}"
        if message := self._world.bytes_from_leader(problem.encode(errors="replace")):
            raise InputError(message.decode())
        return self._world.bytes_from_leader(content) or None

    def _require_fit(self, saved: Mapping[str, Any]) -> None:
        arch = self._options.arch
        if saved.get("arch", arch) != arch:
            problem = f"it holds a {saved['arch']}, and --arch is {arch}"
        elif saved.get("classes", self._classes) != self._classes:
            problem = f"its {len(saved['classes'])} classes are not the data's {len(self._classes)}"
        elif name := _first_misfit(saved["state_dict"], self._learner.model.state_dict()):
            problem = f"{name} does not fit a {arch} with {len(self._classes)} classes"
        else:
            return
        raise InputError(
            f"cannot use the checkpoint {self.origin}: {problem}\n"
            "  Give the options and data that made it, or start afresh in another --checkpoint-dir."
        )


def _decode(content: bytes, path: Path) -> dict[str, Any]:
    """Read this trainer's format, another's dict with a `state_dict`, or bare weights."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch comments on foreign pickles, then refuses them.
            saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # Damage shows as any of a dozen types.
        raise InputError(
            f"cannot load the checkpoint {path}: it is damaged, or holds more than plain data"
        ) from None
    weights = saved.get("state_dict", saved) if isinstance(saved, dict) else None
    if not isinstance(weights, dict):
        raise InputError(f"the checkpoint {path} holds no weights")
    if "version" not in saved:
        epoch = saved.get("epoch")
        saved = {"epoch": epoch} if isinstance(epoch, int) and epoch > 0 else {}
    elif saved["version"] != FORMAT_VERSION:
        raise InputError(
            f"the checkpoint {path} has format version {saved['version']}, "
            f"and this trainer reads version {FORMAT_VERSION}"
        )
    weights = {str(name).removeprefix("module."): value for name, value in weights.items()}
    return {**saved, "state_dict": weights}


def _first_misfit(saved: Mapping[str, object], wanted: Mapping[str, torch.Tensor]) -> str | None:
    for name in (*wanted, *saved):
        if name not in saved and name.endswith("num_batches_tracked"):
            continue  # Older weights lack these counters, and torch does without.
        if name not in wanted or getattr(saved.get(name), "shape", None) != wanted[name].shape:
            return name
    return None


def _write(saved: Mapping[str, Any], path: Path) -> None:
    # Serialised first, because torch.save turns a full disk into an obscure RuntimeError.
    content = io.BytesIO()
    torch.save(saved, content)
    try:
        with replacing(path) as file:
            file.write(content.getbuffer())
    except OSError as error:
        raise TrainingError(f"cannot save the checkpoint {path}: {error.strerror}") from None
