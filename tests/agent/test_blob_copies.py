"""Copying blobs, moving many small ones, and deleting their folder."""

import os

import pytest

from gpulaunch.agent import peers, tls
from gpulaunch.agent.checkpoints.restore import fetch_blobs, gather_blobs, prefetch_blobs
from gpulaunch.agent.paths import AgentPaths
from gpulaunch.agent.run.daemon import RunDaemon
from gpulaunch.common import file_tree
from gpulaunch.common.checkpoints.generations import BlobStore, ManifestEntry, copy_bytes
from gpulaunch.common.file_tree import FILE, Entry
from gpulaunch.common.run_folder import RunFolder
from gpulaunch.remote.certificate import new_pem
from support import write


def test_a_copy_has_the_first_bytes_and_does_not_change_with_its_source(tmp_path):
    data = os.urandom(3 << 20)
    (tmp_path / "a").write_bytes(data)
    with open(tmp_path / "a", "rb") as source, open(tmp_path / "b", "wb") as target:
        copy_bytes(source, target, len(data) - 5)
    (tmp_path / "a").write_bytes(b"later")
    assert (tmp_path / "b").read_bytes() == data[:-5]


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_small_blobs_come_in_one_request_or_singly_from_an_earlier_release(
    tmp_path, monkeypatch, is_earlier_release
):
    run, source = RunFolder(str(tmp_path / "run")), BlobStore(str(tmp_path / "source"))
    write(run.key, new_pem())
    wanted = [ManifestEntry(0, Entry(f"{n}", FILE, n, 1, 0o644), f"{n}", False) for n in range(20)]
    for size, saved in enumerate(wanted):
        with source.writing(saved.blob, saved.entry) as file:
            file.write(bytes([size]) * size)
    daemon, verbs = object.__new__(RunDaemon), []
    daemon._blobs = source
    if is_earlier_release:
        monkeypatch.delitem(peers.METHODS, "blobs")

    def answer(verb, arguments):
        verbs.append(verb)
        return peers.dispatch(daemon, verb, arguments)

    address = ("127.0.0.1", tls.serve(tls.contexts(run.key)[0], "127.0.0.1", 0, answer))
    fetch_blobs(run, wanted, {saved.blob: [address] for saved in wanted})
    fetched = BlobStore(run.generations)
    assert all(fetched.read(f"{size}", size) == bytes([size]) * size for size in range(20))
    assert len(verbs) == (21 if is_earlier_release else 1)


@pytest.mark.parametrize("is_overtaken", [False, True])
def test_a_prefetch_keeps_no_machine_billing_and_gives_way_to_a_gathering(tmp_path, is_overtaken):
    run, source = RunFolder(str(tmp_path / "run")), BlobStore(str(tmp_path / "source"))
    write(run.key, new_pem())
    saved = ManifestEntry(0, Entry("state", FILE, 4 << 20, 1, 0o644), "1", False)
    with source.writing(saved.blob, saved.entry) as file:
        file.write(os.urandom(saved.entry.size))
    daemon, agent_dir = object.__new__(RunDaemon), AgentPaths(str(tmp_path / "agent"))
    daemon._blobs = source

    def answer(verb, arguments):
        if verb == "blob" and is_overtaken:
            gather_blobs(agent_dir, run.root, {"version": 1, "name": "0-1", "files": []}, {})
        return peers.dispatch(daemon, verb, arguments)

    address = ("127.0.0.1", tls.serve(tls.contexts(run.key)[0], "127.0.0.1", 0, answer))
    manifest = {"version": 1, "name": "0-0", "files": [saved]}
    prefetch_blobs(agent_dir, run.root, manifest, {saved.blob: [address]})
    assert os.listdir(BlobStore(run.generations).folder) == ([] if is_overtaken else ["1"])
    assert os.path.exists(run.uncollected) == is_overtaken


def test_a_folder_is_removed_though_a_last_write_comes_in(tmp_path, monkeypatch):
    write(tmp_path / "run/blobs/a")
    rmdir = os.rmdir

    def write_first(*arguments, **options):
        monkeypatch.setattr(os, "rmdir", rmdir)
        write(tmp_path / "run/blobs/late")
        rmdir(*arguments, **options)

    monkeypatch.setattr(os, "rmdir", write_first)
    file_tree.remove_tree(str(tmp_path / "run"))
    assert not (tmp_path / "run").exists()
