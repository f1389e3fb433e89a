"""Blobs that an earlier release kept in a pack, or as a link."""

import json
import os
import shutil

from records.samples import ROOT

from gpulaunch.common.checkpoints.generations import BlobStore


def test_packed_and_linked_blobs_are_read(tmp_path):
    sample = shutil.copytree(ROOT / "4-blob-forms/blob-forms", tmp_path / "sample")
    [link] = sample.glob("generations/blobs/*.link")
    mtime = int(link.name.split(".")[1])
    os.utime(link, ns=(mtime, mtime))  # git does not keep a file's time.
    blobs = BlobStore(str(sample / "generations"))
    names = json.loads((sample / "blobs.json").read_text())

    found = [blobs.read(names[name], len(name)) for name in ("first", "second", "linked")]
    assert found == [b"first", b"second", b"linked"]
