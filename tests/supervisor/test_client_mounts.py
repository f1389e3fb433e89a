"""A run ends while $GPULAUNCH_HOME is on a file system that is really full, or read-only."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from supervisor.drill import on
from support import eventually


class Disk:
    """A small file system in a mount namespace of its own, reached through /proc."""

    def __init__(self, folder):
        folder.mkdir()
        script = 'mount -t tmpfs -o size=8m none "$0" && echo mounted && read _'
        self._folder = folder
        self._holder = subprocess.Popen(
            ["unshare", "-m", "sh", "-c", script, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"mounted\n"
        self.root = Path(f"/proc/{self._holder.pid}/root{folder}")

    def close(self):
        self._holder.communicate(b"\n")

    @contextmanager
    def full(self):
        with suppress(OSError), (self.root / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        try:
            yield
        finally:
            (self.root / "filler").unlink()

    @contextmanager
    def read_only(self):
        self._inside("mount", "--bind", "-o", "ro", self._folder, self._folder)
        try:
            yield
        finally:
            self._inside("umount", "--lazy", self._folder)

    def _inside(self, *command):
        subprocess.run(["nsenter", "-m", "-t", str(self._holder.pid), *command], check=True)


@pytest.fixture
def disk(home, tmp_path, monkeypatch):
    """Ask for it before the cloud, which releases its jobs as it closes."""
    disk = Disk(tmp_path / "disk")
    monkeypatch.setenv("GPULAUNCH_HOME", str(disk.root / "home"))
    yield disk
    disk.close()


@pytest.mark.default_cloud("aws")
@pytest.mark.sample("read_only-finish", "full-cancel")
@pytest.mark.parametrize("ending", ["finish", "cancel", "down"])
@pytest.mark.parametrize("trouble", ["full", "read_only"])
def test_the_release_does_not_wait_for_the_disk(disk, drill, cloud, trouble, ending):
    drill.start(*on(cloud)).training()
    drill.save()
    with getattr(disk, trouble)():
        if ending == "finish":
            drill.flag("finish")
        else:
            assert "may go on" not in drill.cli(ending, "job").stderr
        eventually(lambda: not cloud.living())
        assert any(drill.record.outputs.checkpoints.iterdir())
    eventually(lambda: not drill.supervisors())
    record = drill.record
    assert record.state == ("succeeded" if ending == "finish" else "cancelled"), record.error
    assert record.released and not list(record.outputs.root.glob(".cancel*"))
    assert drill.cli.json("ls") == [] and not record.files.key.exists()
    assert drill.cli.json("status", "job")["run"]["receipt"]["cost"] > 0
    assert cloud.leftovers() == []
