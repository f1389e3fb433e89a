"""The fast path for JPEGs gives the crops that Pillow gives, and leaves odd files to Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from gpulaunch_training.imagenet import fast_jpeg
from gpulaunch_training.imagenet.loading import NO_LABEL, Request, decode
from gpulaunch_training.imagenet.pictures import RandomCrop, load_crop

PHOTOGRAPH = Image.fromarray(load_sample_image("china.jpg"))


def crop(size):
    return RandomCrop(size, min_scale=0.08, flip=True, seed=1, epoch=2)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {}), ("RGB", {"subsampling": 0}), ("RGB", {"progressive": True}), ("L", {})],
)
def test_a_crop_is_pillows_to_within_rounding(tmp_path, mode, options):
    PHOTOGRAPH.convert(mode).save(path := tmp_path / "a.jpg", **options)
    whole = Image.open(path).convert("RGB")
    for index in range(12):
        cut = crop(224).cut(*whole.size, index)
        wanted = whole.crop(cut.box).resize((224, 224), Image.Resampling.BILINEAR)
        wanted = np.asarray(wanted, dtype=int)[:, :: -1 if cut.mirrored else 1]
        found = fast_jpeg.load_crop(str(path), crop(224), index)
        assert np.abs(found.numpy() - wanted).max() <= 1


@pytest.mark.parametrize("size", [16, 48, 100])
def test_a_picture_that_is_decoded_smaller_gives_the_same_region(tmp_path, size):
    x, y = np.meshgrid(np.linspace(0, 255, 803), np.linspace(0, 255, 601))
    Image.fromarray(np.dstack([x, y, x]).astype(np.uint8)).save(path := tmp_path / "a.jpg")
    for index in range(12):
        found = fast_jpeg.load_crop(str(path), crop(size), index).numpy()
        wanted = np.asarray(load_crop(str(path), crop(size), index), dtype=int)
        assert np.abs(found - wanted).mean() < 1.5


def test_odd_files_give_the_same_batch_with_and_without_it(tmp_path, monkeypatch):
    PHOTOGRAPH.save(tmp_path / "whole.jpg")
    data = (tmp_path / "whole.jpg").read_bytes()
    (tmp_path / "short.jpg").write_bytes(data[: len(data) * 9 // 10])
    (tmp_path / "padded.jpg").write_bytes(data + bytes(9))
    (tmp_path / "empty.jpg").touch()
    PHOTOGRAPH.convert("CMYK").save(tmp_path / "cmyk.jpg")
    PHOTOGRAPH.save(tmp_path / "png.jpg", "PNG")
    Image.new("RGB", (1, 1), "red").save(tmp_path / "dot.jpg")
    names = ["short", "padded", "empty", "cmyk", "png", "dot", "missing"]
    request = Request([f"{tmp_path}/{name}.jpg" for name in names], [0] * 7, range(7), crop(32))
    results = []
    for is_available in (True, False):
        monkeypatch.setattr(fast_jpeg, "IS_AVAILABLE", is_available)
        results.append(decode(request))
    (fast, problems), (slow, same_problems) = results
    assert fast.labels.tolist() == [NO_LABEL, 0, NO_LABEL, 0, 0, 0, NO_LABEL]
    assert torch.equal(fast.pixels, slow.pixels) and problems == same_problems


def test_the_loader_uses_it_for_training(tmp_path, monkeypatch):
    monkeypatch.setattr(fast_jpeg, "IS_AVAILABLE", True)
    PHOTOGRAPH.save(path := tmp_path / "a.jpg")
    batch, _ = decode(Request([str(path)], [0], [5], crop(64)))
    assert torch.equal(batch.pixels[0], fast_jpeg.load_crop(str(path), crop(64), 5))
