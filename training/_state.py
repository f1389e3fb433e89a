"""All that a script needs to go on where it stopped.

It is stored as `checkpoint-ID/state.pt`:

    version   1
    objects   the state dicts by name, without DDP's or torch.compile's outer prefix
    values    the other items
    random    a list by rank
"""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ._buckets import settle_buckets
from ._errors import InputError, TrainingError
from ._folders import last_saved, saving
from ._pickling import dump
from ._randomness import random_state, seed_from, seed_host, set_random_state
from ._world import World, current_world

FORMAT_VERSION = 1
STATE_FILE = "state.pt"


class State:
    """Each keyword becomes an attribute, and all attributes are saved, as rank 0 has them.

    An object with `state_dict` and `load_state_dict` is restored in place; any other value is
    pickled, and assigned. All workers call `save` and `resume` together.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None, **items: Any) -> None:
        if taken := [name for name in items if name.startswith("_") or hasattr(State, name)]:
            raise InputError(f"State cannot hold something called {taken[0]!r}: rename it")
        self._directory = directory
        self._callbacks: list[Callable[[int, int], object]] = []
        vars(self).update(items)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: Any) -> None: ...

    def on_reset(self, callback: Callable[[int, int], object]) -> Callable[[int, int], object]:
        """Have `callback(old_size, new_size)` called after a checkpoint is loaded."""
        self._callbacks.append(callback)
        return callback

    def save(self) -> Path:
        """Write and commit a checkpoint, and return its folder."""
        items = self._items()
        objects = {name: _state_of(name, item) for name, item in items.items() if stateful(item)}
        values = {name: item for name, item in items.items() if name not in objects}
        return save_state({"objects": objects, "values": values}, self._directory)

    def resume(self) -> bool:
        """Load the last checkpoint, and return whether there was one. Call it before training."""
        for item in self._items().values():
            if isinstance(item, nn.Module):
                settle_buckets(item)
        saved = load_state(self._directory)
        if saved is None:
            return False
        if "objects" not in saved:
            raise InputError("the last checkpoint is hvd.elastic's, and State cannot load it")
        self._load(saved["objects"], saved["values"])
        restore_randomness(saved["random"])
        for callback in self._callbacks:
            callback(len(saved["random"]), current_world().size)
        return True

    def _items(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if not name.startswith("_")}

    def _load(self, objects: dict[str, Any], values: dict[str, Any]) -> None:
        present = {name: item for name, item in self._items().items() if stateful(item)}
        if present.keys() != objects.keys():
            raise InputError(
                f"the checkpoint holds the state of {sorted(objects)}, "
                f"and this State has {sorted(present)}\n"
                "  Give State the same objects, or start afresh in an empty checkpoint folder."
            )
        for name, item in present.items():
            _unwrapped(item).load_state_dict(objects[name])
        for name, value in values.items():
            setattr(self, name, in_place_of(getattr(self, name, None), value))


def stateful(item: object) -> bool:
    has_both = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
    return has_both and not isinstance(item, type)


def in_place_of(old: object, new: Any) -> Any:
    """A loaded value, made to suit whatever held the old one: an optimizer, or a device."""
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return new
    if old.requires_grad and old.is_leaf:
        old.detach().copy_(new.detach())
        return old
    return new.to(old.device)


def save_state(content: dict[str, Any], directory: str | os.PathLike[str] | None = None) -> Path:
    """Commit the leader's `content` with every worker's random state."""
    world = current_world()
    with saving(directory) as folder:
        saved = {"version": FORMAT_VERSION, **content, "random": world.collect(random_state())}
        world.leader_does(lambda: write_state(saved, folder / STATE_FILE))
    return folder


def load_state(directory: str | os.PathLike[str] | None = None) -> dict[str, Any] | None:
    folder = last_saved(directory)
    if folder is None:
        return None
    path = folder / STATE_FILE
    saved = _decode(_fetch(current_world(), path), path)
    if saved["version"] != FORMAT_VERSION:
        raise InputError(
            f"the checkpoint {path} has format version {saved['version']}, "
            f"and this gpulaunch reads version {FORMAT_VERSION}"
        )
    return saved


def restore_randomness(states: list[dict[str, Any]]) -> None:
    rank = current_world().rank
    if rank < len(states):
        set_random_state(states[rank])
    else:  # A new rank must not replay the numbers with which the script began.
        seed = seed_from(rank, [states[0][k].tolist() for k in ("torch", "cuda") if k in states[0]])
        seed_host(seed)
        torch.cuda.manual_seed(seed)


def write_state(saved: dict[str, Any], path: Path) -> None:
    try:
        with path.open("wb") as file:
            dump(saved, file)
    except Exception as error:  # torch reports a full disk as a RuntimeError, with the cause below.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise TrainingError(f"cannot save the checkpoint {path}: {cause}") from error


def _unwrapped(item: Any) -> Any:
    """Without DDP's and torch.compile's prefixes, weights load with or without either."""
    if isinstance(item, DistributedDataParallel):
        return _unwrapped(item.module)
    return _unwrapped(item._orig_mod) if hasattr(item, "_orig_mod") else item


def _state_of(name: str, item: Any) -> Any:
    state = _unwrapped(item).state_dict()
    if isinstance(item, nn.Module) and any(hasattr(v, "device_mesh") for v in state.values()):
        raise InputError(
            f"{name} is sharded, and State would save only rank 0's part\n"
            "  Use torch.distributed.checkpoint inside gpulaunch_training.saving()."
        )
    return state


def _fetch(world: World, path: Path) -> Path | io.BytesIO:
    """Under gpulaunch every machine has the file. Elsewhere perhaps only the leader's does."""
    found = world.gather(path.is_file())
    if not found[0]:
        raise InputError(f"the last checkpoint has no {path}: it was saved in another way")
    if all(found):
        return path
    return io.BytesIO(world.bytes_from_leader(path.read_bytes() if world.is_leader else b""))


def _decode(source: Path | io.BytesIO, path: Path) -> dict[str, Any]:
    try:
        saved: dict[str, Any] = torch.load(source, map_location="cpu", weights_only=False)
    except Exception as error:  # Damage shows as any of a dozen types.
        raise InputError(f"cannot load the checkpoint {path}: {error}") from error
    return saved
