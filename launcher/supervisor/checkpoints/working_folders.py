"""Giving all machines' working folders the same saved state before an attempt."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from ...cluster import files
from ...cluster.connection import Connection
from ...common.checkpoints.file_names import looks_like_checkpoint
from ...common.checkpoints.quiescence import without_numbers
from ...common.polling import polls
from ...common.protocol.working_folder import Leftovers, SetAside, WorkingFolder
from ...common.run_folder import SET_ASIDE
from ...errors import UsageError
from ...formatting import count_text, machines_text
from ...parallel import on_all
from ...runs.planning import unusable_checkpoint_dir
from ...runs.snapshot import Snapshot
from ...timeouts import silence_seconds
from ..context import RunContext


def describe(ctx: RunContext, conn: Connection) -> WorkingFolder:
    return WorkingFolder(
        token=ctx.record.token,
        directory=ctx.record.directory(conn.machine),
        program=ctx.spec.command.program[-1],
        checkpoint_dir=ctx.spec.checkpoint_dir,
    )


def find_leftovers(ctx: RunContext, conn: Connection) -> Leftovers:
    return conn.agent.find_leftovers(ctx.paths(conn).root, describe(ctx, conn))


def is_protected(found: Sequence[Leftovers]) -> bool:
    """Return whether the run resumes from its checkpoint folder, so other files are results."""
    return any(each["has_checkpoint"] or each["is_auto_resumed"] for each in found)


def _each_has_its_own(found: Sequence[Leftovers]) -> bool:
    """Return whether the machines last trained together, as they stand, and each saved its part."""

    def names(each: Leftovers) -> list[str]:
        saves = filter(looks_like_checkpoint, each["working"] + each["outputs"])
        return sorted(map(without_numbers, saves))

    last = found[0]["last_attempt"]
    return last is not None and all(
        each["last_attempt"] == {**last, "machine": rank, "machines": len(found)}
        and names(each) == names(found[0])
        for rank, each in enumerate(found)
    )


class WorkingFolders:
    """The working folders of an attempt's machines. `clear` comes before the restore."""

    def __init__(self, ctx: RunContext, conns: Sequence[Connection]) -> None:
        self._ctx = ctx
        self._conns = conns

    def clear(self) -> None:
        """Leave in the folder of --checkpoint-dir only what sync and set-up have put there."""
        ctx = self._ctx
        if not ctx.spec.checkpoint_dir:
            return

        def clear(conn: Connection) -> SetAside:
            root, working = ctx.paths(conn).root, describe(ctx, conn)
            if working["directory"] != conn.facts.workdir:
                raise UsageError(
                    "--checkpoint-dir works only in the synced folder, and the workers start in "
                    + working["directory"],
                    "Pass workdir too, or have the script save in {checkpoint_dir}.",
                )
            if problem := conn.agent.check_checkpoint_dir(root, working):
                raise unusable_checkpoint_dir(ctx.spec, problem)
            return conn.agent.clear_checkpoint_dir(root, working)

        moved = on_all(self._conns, clear)
        if what := self._moved_text(moved):
            where = next(each["where"] for each in moved if each["paths"])
            ctx.journal.say(f"An earlier run left {what}. Moved out of the way, to {where}.")
        self._sync_again(moved)

    def prepare(self) -> bool:
        """Make the folders ready for the workers. Return whether these have a checkpoint."""
        ctx, conns = self._ctx, self._conns
        if ctx.spec.shared_dir:
            self._check_sharing()
        found = on_all(conns, lambda conn: find_leftovers(ctx, conn))
        may_stay = is_protected(found) or _each_has_its_own(found) or not self._are_ours()
        if not may_stay and not self._are_identical(found):
            self._set_aside()

        def link(conn: Connection) -> None:
            root, working = ctx.paths(conn).root, describe(ctx, conn)
            conn.agent.link_checkpoint_dir(root, working, is_first_machine=conn is conns[0])

        if ctx.spec.checkpoint_dir:
            on_all(conns, link)
        return any(each["has_checkpoint"] for each in found)

    def _are_ours(self) -> bool:
        """Return whether the folders are the job's own. In any other, other programs may write."""
        directory = self._ctx.record.directory
        return all(
            PurePosixPath(directory(conn.machine)).is_relative_to(conn.facts.workdir)
            for conn in self._conns
        )

    def _are_identical(self, found: Sequence[Leftovers]) -> bool:
        ctx, first = self._ctx, found[0]
        if any((f["working"], f["outputs"]) != (first["working"], first["outputs"]) for f in found):
            return False
        if len(found) == 1 or not (first["working"] or first["outputs"]):
            return True

        def digests(conn: Connection) -> tuple[str, ...]:
            paths = [f"{ctx.record.directory(conn.machine)}/{path}" for path in first["working"]]
            paths += [f"{ctx.paths(conn).outputs}/{path}" for path in first["outputs"]]
            return tuple(conn.agent.digests(paths))

        return len(set(on_all(self._conns, digests))) == 1

    def _set_aside(self) -> None:
        ctx, attempt = self._ctx, self._ctx.record.attempts

        def set_aside(conn: Connection) -> SetAside:
            root, working = ctx.paths(conn).root, describe(ctx, conn)
            return conn.agent.set_aside_leftovers(root, working, attempt)

        moved = on_all(self._conns, set_aside)
        if what := self._moved_text(moved):
            there = next(each["where"] for each in moved if each["paths"])
            where = f"outputs/{SET_ASIDE}/attempt-{attempt - 1}" if attempt else there
            ctx.journal.warn(
                f"the machines do not all have the same checkpoint, so all start without one. "
                f"{'The last attempt' if attempt else 'An earlier run'} left {what}, "
                f"which you will find in {where}.\n"
                "  To go on from such files, name their folder with --checkpoint-dir."
            )
        self._sync_again(moved)

    def _moved_text(self, moved: Sequence[SetAside]) -> str:
        paths = list(dict.fromkeys(path for each in moved for path in each["paths"]))
        if not paths:
            return ""
        holders = [c.index for c, each in zip(self._conns, moved, strict=True) if each["paths"]]
        others = f" and {count_text(len(paths) - 1, 'other file')}" if paths[1:] else ""
        return f"{paths[0]}{others} on {machines_text(holders)}"

    def _sync_again(self, moved: Sequence[SetAside]) -> None:
        """Bring back synced files that the script has replaced, such as its first checkpoint."""
        ctx = self._ctx
        conns = [conn for conn, each in zip(self._conns, moved, strict=True) if each["needs_sync"]]
        if conns and (selection := Snapshot(ctx.record).selection()):
            on_all(conns, lambda c: c.agent.note_rewrites(c.facts.workdir, ctx.paths(c).baseline))
            files.sync(conns, selection, None, ctx.record.window, ctx.progress, ctx.journal.warn)

    def _check_sharing(self) -> None:
        """Raise unless all machines see a file that the first one writes in --shared-dir."""
        ctx, first = self._ctx, self._conns[0]

        def probe(conn: Connection) -> str:
            return f"{ctx.paths(conn).shared_checkpoints}/../attempt-{ctx.record.attempts}"

        def sees(conn: Connection) -> bool:
            # NFS may go on saying for a while that a new file is missing.
            return any(conn.agent.file_kinds([probe(conn)])[0] for _ in polls(silence_seconds()))

        first.agent.write(probe(first), b"")
        seen = on_all(self._conns, sees)
        if blind := [conn.index for conn, has in zip(self._conns, seen, strict=True) if not has]:
            raise UsageError(
                f"--shared-dir: {ctx.spec.shared_dir} is not shared. A file that machine "
                f"{first.index} wrote there did not appear on {machines_text(blind)}",
                "Name a folder on storage that all machines mount at the same path.",
            )
