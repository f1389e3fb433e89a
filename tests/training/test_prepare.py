"""From small archives in the shape of ImageNet's to a data folder and shards."""

import hashlib
import json
import subprocess
import sys
import tarfile

import pytest
from PIL import Image

from gpulaunch_training.imagenet import folders, prepare
from testbed.storage.imagenet import CLASSES, TRUTH, archive, write_archives


@pytest.fixture
def archives(tmp_path):
    return write_archives(tmp_path / "official archives")


def run(archives, *options):
    return prepare.main(
        [str(archives), str(archives.parent / "out"), "-j", "1", *map(str, options)]
    )


def files(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def test_one_command_with_no_torch_sorts_shrinks_and_packs(archives, tmp_path):
    words = ["-X", "importtime", "-m", prepare.__name__, archives, tmp_path / "out"]
    command = [sys.executable, *words, "--sizes", "16", "32", "--shard-mb", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and " torch" not in done.stderr
    data = tmp_path / "out/data"
    for number, id in enumerate(TRUTH, 1):
        assert (data / "val" / CLASSES[id] / f"ILSVRC2012_val_{number:08d}.JPEG").exists()
    assert folders.list_classes(data / "train") == sorted(CLASSES.values())
    small = folders.find_split(data, folders.TRAIN, "-sz/16")
    assert {min(Image.open(path).size) for path in small.glob("*/*")} == {16}

    shards, unpacked = json.loads((tmp_path / "out/shards/gpulaunch-shards.json").read_text()), {}
    assert len(shards["shards"]) > 1
    for shard in shards["shards"]:
        path = tmp_path / "out/shards" / shard["name"]
        assert hashlib.sha256(path.read_bytes()).hexdigest() == shard["sha256"]
        with tarfile.open(path) as tar:
            unpacked |= {member.name: tar.extractfile(member).read() for member in tar}
    assert unpacked == files(data)


def test_a_download_that_was_cut_short_is_named_and_a_second_try_finishes(archives, capsys):
    path, data = archives / prepare.TRAIN, archives.parent / "out/data"
    whole = path.read_bytes()
    with tarfile.open(path) as tar:
        for cut in (tar.getmembers()[-1].offset, len(whole) // 2):
            path.write_bytes(whole[:cut])
            assert run(archives) == 2
            assert "is damaged" in capsys.readouterr().err and not (data / "train").exists()
    path.write_bytes(whole)
    assert run(archives, "--sizes", "--no-shards") == 0
    assert folders.list_classes(data / "train") == sorted(CLASSES.values())


@pytest.mark.parametrize("name", ["../escaped.JPEG", "/escaped.JPEG", "a/../../../../escaped.JPEG"])
def test_an_entry_that_leads_outside_is_refused(archives, name, capsys, tmp_path):
    (archives / prepare.TRAIN).write_bytes(archive({"n01.tar": archive({name: b"x"})}))
    assert run(archives) == 2
    assert repr(name) in capsys.readouterr().err and not list(tmp_path.rglob("escaped*"))


def test_labels_can_come_from_a_list_and_must_match(archives, capsys, tmp_path):
    (archives / prepare.DEVKIT).unlink()
    assert run(archives) == 2
    assert "--labels" in capsys.readouterr().err
    labels = tmp_path / "labels.txt"
    labels.write_text("\n".join(CLASSES[id] for id in TRUTH[1:]))
    assert run(archives, "--labels", labels) == 2
    assert f"{len(TRUTH) - 1} labels" in capsys.readouterr().err
    labels.write_text("\n".join(CLASSES[id] for id in TRUTH))
    assert run(archives, "--labels", labels, "--sizes", "--no-shards") == 0
    assert (tmp_path / "out/data/val" / CLASSES[TRUTH[0]] / "ILSVRC2012_val_00000001.JPEG").exists()


def test_new_labels_give_what_a_first_try_with_them_would(archives, tmp_path):
    labels, out = tmp_path / "labels.txt", tmp_path / "out"
    labels.write_text("\n".join(CLASSES[id] for id in [*TRUTH[1:], TRUTH[0]]))
    assert run(archives, "--labels", labels, "--sizes", 16) == 0
    wrong = files(out / "data")
    assert run(archives, "--sizes", 16) == 0
    mended, index = files(out / "data"), (out / "shards/gpulaunch-shards.json").read_text()
    out.rename(tmp_path / "first")
    assert run(archives, "--sizes", 16) == 0
    assert mended == files(out / "data") != wrong
    [shard] = json.loads(index)["shards"]
    assert shard["sha256"] in (out / "shards/gpulaunch-shards.json").read_text()
