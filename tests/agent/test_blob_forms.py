"""Blobs in packs, blobs that are links, and blobs that a machine already holds."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpulaunch.agent import peers, tls
from gpulaunch.agent.checkpoints import packing, restore
from gpulaunch.agent.checkpoints.bucket import CheckpointBucket
from gpulaunch.agent.checkpoints.uploader import CheckpointUploader, _Outbox
from gpulaunch.agent.checkpoints.watcher import listing
from gpulaunch.agent.paths import AgentPaths
from gpulaunch.agent.run.daemon import RunDaemon
from gpulaunch.common.checkpoints.generations import BlobStore, ManifestEntry
from gpulaunch.common.errors import OperationError
from gpulaunch.common.file_tree import FILE, Entry
from gpulaunch.common.run_folder import RunFolder
from gpulaunch.remote.certificate import new_pem
from support import write


@pytest.fixture
def run(tmp_path):
    run = RunFolder(str(tmp_path / "run"))
    write(run.key, new_pem())
    os.makedirs(BlobStore(run.generations).folder)
    return run


@pytest.fixture
def source(tmp_path, run):
    """Another machine's daemon: its blobs, its address, and the verbs that it was sent."""
    daemon, verbs = object.__new__(RunDaemon), []
    daemon._blobs = BlobStore(str(tmp_path / "source"))

    def answer(verb, arguments):
        verbs.append(verb)
        return peers.dispatch(daemon, verb, arguments)

    port = tls.serve(tls.contexts(run.key)[0], "127.0.0.1", 0, answer)
    return SimpleNamespace(blobs=daemon._blobs, address=("127.0.0.1", port), verbs=verbs)


def packed(blobs, folder):
    for number in range(100):
        write(folder / f"{number}", "x" * (number // 2))
    entries = list(listing(str(folder)).values())
    blob_of = packing.pack(blobs, str(folder), entries)
    return [ManifestEntry(0, entry, blob_of[entry], False) for entry in entries]


def add(blobs, blob, data):
    entry = Entry(blob, FILE, len(data), 1, 0o644)
    with blobs.writing(blob, entry) as file:
        file.write(data)
    return ManifestEntry(0, entry, blob, False)


@pytest.mark.parametrize("knows_packs", [True, False])
def test_small_files_travel_as_one_pack_and_come_back(tmp_path, run, source, knows_packs):
    files = packed(source.blobs, tmp_path / "saved")
    if knows_packs:
        write(run.knows_blob_forms)
    manifest, agent_dir = {"name": "0-0", "files": files}, AgentPaths(str(tmp_path / "agent"))
    sources = {saved.blob: [source.address] for saved in files}
    assert not restore.gather_blobs(agent_dir, run.root, manifest, sources)
    assert source.verbs == ["pack"]
    restore.restore_generation(agent_dir, run.root, "0-0", files, None)

    blobs, restored = BlobStore(run.generations), listing(run.checkpoints)
    assert all(restored[saved.entry.path].version == saved.entry.version for saved in files)
    assert Path(run.checkpoints, "99").read_text() == "x" * 49
    assert len(blobs.sizes()) == 100
    assert len(os.listdir(blobs.folder)) == (1 if knows_packs else 101)
    assert not packing.in_sparse_packs(blobs, [saved.blob for saved in files])
    assert packing.in_sparse_packs(blobs, [files[0].blob]) == {files[0].blob}
    with blobs.locked():
        blobs.prune(lambda name: False)
    assert not os.listdir(blobs.folder)


def test_a_machine_is_not_sent_bytes_that_it_holds(run, source):
    data, blobs = os.urandom(2 << 20), BlobStore(run.generations)
    altered = data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]  # Between two samples.
    add(blobs, "a", data)
    wanted = [add(source.blobs, "b", data), add(source.blobs, "c", altered)]
    sources = {saved.blob: [source.address] for saved in wanted}
    restore.link_identical_blobs(run, wanted, sources)
    restore.fetch_blobs(run, wanted, sources)
    assert source.verbs.count("blob") == 1
    assert (blobs.read("b", len(data)), blobs.read("c", len(data))) == (data, altered)


def test_a_link_that_is_written_over_is_never_taken_for_its_blob(run):
    path, blobs = Path(run.checkpoints, "state"), BlobStore(run.generations)
    write(path, "first")
    os.utime(path, (1, 1))
    saved = ManifestEntry(0, listing(run.checkpoints)["state"], "a", False)
    blobs.link("a", str(path), saved.entry)
    assert blobs.read("a", 5) == b"first" and not blobs.missing([saved])
    outbox, deleted = _Outbox(run, {"0-0/state": blobs.path("a")}), []
    bucket = SimpleNamespace(upload=lambda *_: path.write_text("later"), delete=deleted.extend)

    with blobs.open("a") as file:
        with pytest.raises(OperationError, match="written over"):
            outbox.send(lambda: bucket)
        with pytest.raises(OSError, match="changed"):
            file.read(5)
    assert deleted == ["0-0/state"]
    assert blobs.missing([saved]) and not blobs.sizes()


class FolderBucket:
    """A bucket's interface, on a folder."""

    url = "s3://bucket"

    def __init__(self, root):
        self.root = root

    def listing(self):
        return listing(str(self.root))

    def read(self, path):
        return (self.root / path).read_bytes()

    def write(self, path, data):
        (self.root / path).write_bytes(data)

    def delete(self, paths):
        for path in paths:
            (self.root / path).unlink()

    def upload(self, folder, count):
        for path in listing(folder):
            write(self.root / path, Path(folder, path).read_text())


def test_files_that_the_store_has_lost_are_sent_again(tmp_path, run):
    files = packed(BlobStore(run.generations), tmp_path / "saved")
    manifest = {"version": 1, "name": "000000-000000000", "files": files}
    bucket, stored = FolderBucket(tmp_path / "bucket"), []
    uploader = CheckpointUploader(None, run, "mark")
    uploader._open_bucket = lambda: bucket
    write(run.store_access)
    peer = SimpleNamespace(upload=uploader.upload, note_uploaded=lambda name: None)
    peer = peers.PeerClient.within(peer)
    reporter = SimpleNamespace(note_stored=stored.append, clear_risk=lambda kind: None)
    for _ in range(2):
        uploader.keep_up([peer], lambda: manifest, lambda: not stored, reporter)
        assert stored.pop() and CheckpointBucket(bucket).newest()
        assert bucket.read("000000-000000000/99") == b"x" * 49
        bucket.delete(["000000-000000000/99"])
