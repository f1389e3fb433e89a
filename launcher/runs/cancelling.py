"""The request to cancel a run: files that a terminal leaves, and the supervisor looks for.

They go in the run's own folder, or in its output folder if that one takes no files.
"""

from contextlib import suppress
from pathlib import Path

from .record import RunRecord


def ask(record: RunRecord, now: bool) -> None:
    """Ask for the run's end. A save may finish first, unless `now` or this is a second request."""
    may_save = not (now or asked_at(record))
    own, spare = _own_files(record), _spare_files(record)
    try:
        _leave(*own, may_save)
    except OSError:
        _leave(*spare, may_save)


def asked_at(record: RunRecord) -> float | None:
    """Return when the run was last asked to end, or None."""
    for request, _ in (_own_files(record), _spare_files(record)):
        with suppress(OSError):
            return request.stat().st_mtime
    return None


def may_save(record: RunRecord) -> bool:
    """Return whether every request so far lets a save finish."""
    places = (_own_files(record), _spare_files(record))
    return all(permission.exists() for request, permission in places if request.exists())


def tidy_output(record: RunRecord) -> None:
    """Remove a request from the output folder of a run that has ended."""
    for path in _spare_files(record):
        with suppress(OSError):
            path.unlink()


def _leave(request: Path, permission: Path, may_save: bool) -> None:
    if may_save:
        permission.touch()
    else:
        permission.unlink(missing_ok=True)
    request.touch()


def _own_files(record: RunRecord) -> tuple[Path, Path]:
    return record.files.cancel, record.files.may_save


def _spare_files(record: RunRecord) -> tuple[Path, Path]:
    root = record.outputs.root
    return root / f".cancel-{record.token}", root / f".may-save-{record.token}"
