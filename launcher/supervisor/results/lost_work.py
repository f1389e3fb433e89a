"""The work that a run which did not succeed has done since the checkpoint that it leaves."""

from ...common import file_tree
from ...common.checkpoints.quiescence import is_log
from ...runs import cancelling, limits
from ...runs.record import RunRecord

_EXIT_SECONDS = 30  # Workers that have saved on request may take this long to exit.


def count(record: RunRecord, saved: float | None) -> None:
    """Note that the run's checkpoint was `saved` then, or that it has none of its own."""
    span = record.last_attempt()
    if not (span and span["ended"]):
        return
    record.note_last_save(saved)
    is_on_request = saved and saved >= max(_asked_at(record), span["ended"] - _EXIT_SECONDS)
    if not is_on_request:
        record.note_kept(saved)


def last_save_in_folder(record: RunRecord) -> float | None:
    """Return when the downloaded checkpoint was saved. Its files keep their times."""
    folder, span = record.outputs.checkpoints, record.last_attempt()
    entries = file_tree.scan(str(folder)) if folder.is_dir() else ()
    times = [e.mtime / 1e9 for e in entries if e.kind == file_tree.FILE and not is_log(e.path)]
    restored = span.get("restored") if span else None
    return max(*times, restored or 0) if times else None


def _asked_at(record: RunRecord) -> float:
    """Return when the workers were asked to stop for good, or infinity."""
    times = [limits.times(record).ask, cancelling.asked_at(record)]
    return min(filter(None, times), default=float("inf"))
