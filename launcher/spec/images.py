"""The user's own images: the `images` section of the config."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from .command import check_typing
from .document import Value
from .rental import PAID_CLOUDS
from .text import hyphenated

ANY_REGION = "any"

_ABOUT = ("user", "activate", "owner")


@dataclass(frozen=True)
class ImageEntry:
    """One image on one cloud."""

    name: str
    # By region, or under ANY_REGION: an id, a name pattern, or a parameter that starts with "/".
    sources: Mapping[str, str]
    user: str = ""  # Empty: the cloud's usual login.
    activate: str = ""  # Shell text that enters the image's Python environment.
    owner: str = ""  # Whose images a name pattern may match. Empty: the account's own.
    lacks_torch: bool = False  # Then `imagenet` installs it.
    families: tuple[str, ...] = ()  # Of the GPU types that it supports. Empty: not known.

    def supports(self, instance_type: str) -> bool:
        """Return whether its driver is for a type's GPUs, or might be."""
        return not self.families or instance_type.rpartition(".")[0] in self.families

    def source(self, region: str) -> str | None:
        """Return what names the image in a region, if anything does."""
        return self.sources.get(region) or self.sources.get(ANY_REGION)


def parse(section: Value) -> dict[str, dict[str, ImageEntry]]:
    """Return the entries by cloud and name."""
    found: dict[str, dict[str, ImageEntry]] = {cloud: {} for cloud in PAID_CLOUDS}
    for name, image in _mapping(section, "an image's name").items():
        fields = image.fields([*PAID_CLOUDS, *_ABOUT])
        if not fields.keys() & set(PAID_CLOUDS):
            raise image.error(f"expected {' or '.join(PAID_CLOUDS)} under it")
        shared = {key: fields[key].text() for key in _ABOUT if key in fields}
        for cloud in fields.keys() & set(PAID_CLOUDS):
            given = fields[cloud]
            regions = {ANY_REGION: given} if isinstance(given.content, str) else _mapping(given)
            sources = {key: value.text().strip() for key, value in _by_region(regions).items()}
            about = shared | {key: sources.pop(key) for key in _ABOUT if key in sources}
            if not sources or not all(sources.values()):
                raise given.error("expected an id, a name pattern or a parameter for each region")
            user, activate, owner = (about.get(key, "") for key in _ABOUT)
            check_typing(image, activate)
            found[cloud][name] = ImageEntry(name, sources, user, activate, owner)
    return found


def config_text(cloud: str, entry: ImageEntry) -> str:
    """Return a config file that has this image, and nothing else."""
    about = {key: getattr(entry, key) for key in _ABOUT if getattr(entry, key)}
    section = {entry.name: {**about, cloud: dict(entry.sources)}}
    return json.dumps({"images": section}, ensure_ascii=False)


def _by_region(regions: Mapping[str, Value]) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for written, value in regions.items():
        if (key := hyphenated(written)) in found:
            raise value.given_twice(found[key])
        found[key] = value
    return found


def _mapping(value: Value, key: str = "a region") -> dict[str, Value]:
    if not isinstance(value.content, dict):
        raise value.error(f"expected lines that each start with {key} and a ':'")
    return value.content
