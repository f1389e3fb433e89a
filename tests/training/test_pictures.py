"""Folders, decoding, crops, the generated set and the resize tool."""

import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from gpulaunch_training.imagenet import folders, resize, sample
from gpulaunch_training.imagenet.loading import NO_LABEL, Loader, decode, default_processes
from gpulaunch_training.imagenet.loading import request_for as request
from gpulaunch_training.imagenet.pictures import CentreCrop, RandomCrop, load_crop

CLASSES = ["blue", "green", "red"]
SQUARE = CentreCrop((8, 8))


def test_listing_takes_any_case_and_ignores_what_is_not_a_picture(tmp_path):
    pictures = ["b/A.JPEG", "b/b.Png", "b/deeper/c.jpg"]
    litter = [
        "b/._A.JPEG",
        "b/Thumbs.db",
        "b/.cache/d.jpg",
        ".git/e.jpg",
        "__MACOSX/f.jpg",
        "g.jpg",
    ]
    for name in pictures + litter:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert folders.list_classes(tmp_path) == ["b"]
    assert folders.list_pictures(tmp_path, ["a", "b"]) == (tmp_path, pictures, [1, 1, 1])


@pytest.mark.parametrize(
    ("mode", "colour", "file_format", "expected"),
    [
        ("L", 90, "JPEG", (90, 90, 90)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("RGBA", (10, 20, 30, 255), "PNG", (10, 20, 30)),
        ("P", (200, 100, 0), "PNG", (200, 100, 0)),
        ("I;16", 90 * 256, "PNG", (90, 90, 90)),
    ],
)
def test_any_kind_of_picture_becomes_rgb(tmp_path, mode, colour, file_format, expected):
    path = tmp_path / "named.JPEG"
    Image.new(mode, (45, 37), colour).save(path, file_format)
    assert load_crop(str(path), SQUARE, 0).getpixel((4, 4)) == pytest.approx(expected, abs=2)


def test_a_jpeg_decoded_at_reduced_size_gives_the_same_crop(tmp_path):
    x, y = np.meshgrid(np.linspace(0, 255, 803), np.linspace(0, 255, 601))
    picture = Image.fromarray(np.dstack([x, y, x]).astype(np.uint8))
    picture.save(tmp_path / "a.jpg", quality=95)
    picture.save(tmp_path / "a.png")
    crop = RandomCrop(32, 0.08, True, seed=0, epoch=0)
    for index in range(10):
        jpeg, png = (load_crop(str(tmp_path / name), crop, index) for name in ("a.jpg", "a.png"))
        assert np.abs(np.asarray(jpeg, dtype=int) - np.asarray(png)).mean() < 1.5


def test_random_crops_stay_inside_and_cover_the_range_of_areas():
    cuts = [RandomCrop(32, 0.3, True, 0, 0).cut(200, 160, index) for index in range(500)]
    left, top, right, bottom = np.array([cut.box for cut in cuts]).T
    areas, ratios = (right - left) * (bottom - top) / 32000, (right - left) / (bottom - top)
    assert min(*left, *top) >= 0 and right.max() <= 200 and bottom.max() <= 160
    assert 0.3 <= areas.min() < 0.32 and areas.max() > 0.9
    assert 0.75 <= ratios.min() < 0.78 and 1.3 < ratios.max() <= 4 / 3
    assert 200 < sum(cut.mirrored for cut in cuts) < 300
    assert RandomCrop(32, 0.3, True, 0, 1).cut(200, 160, 0) != cuts[0]
    assert not any(RandomCrop(32, 0.3, False, 0, 0).cut(9, 9, i).mirrored for i in range(20))


def test_centre_crops_leave_a_margin_and_never_pad():
    assert CentreCrop((224, 224)).cut(340, 255, 0).box == (58, 15.5, 282, 239.5)
    assert CentreCrop((400, 200)).cut(100, 100, 0).box == (0, 25, 100, 75)


def test_a_corrupt_picture_keeps_its_row_but_loses_its_label(data):
    cut_short = data / "val/blue/1.png"
    cut_short.write_bytes(cut_short.read_bytes()[:300])
    listing = folders.list_pictures(data / "val", CLASSES)
    batch, problems = decode(request(listing, [1, 3, 8], SQUARE))
    assert batch.labels.tolist() == [NO_LABEL, 1, 2]
    assert torch.equal(batch.pixels[0], batch.pixels[1])
    assert len(problems) == 1 and problems[0].startswith(f"{cut_short}: ")
    assert decode(request(listing, [1], SQUARE))[0].pixels.shape == (0, 8, 8, 3)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_loader_processes_give_the_same_batches_even_after_an_abandoned_epoch(data):
    listing = folders.list_pictures(data / "train", CLASSES)
    crop = RandomCrop(16, 0.08, True, seed=3, epoch=1)
    requests = [request(listing, indices, crop) for indices in ([4, 29], [], [11], [0, 1, 2])]
    loader = Loader(1, torch.device("cpu"))
    next(loader.load(requests[::-1]))
    for batch, wanted in zip(loader.load(requests), requests, strict=True):
        assert torch.equal(batch.pixels, decode(wanted)[0].pixels)
        assert batch.labels.tolist() == wanted.labels


@pytest.mark.parametrize(
    ("device", "cores", "expected"),
    [("cpu", 1, 0), ("cpu", 8, 2), ("cuda", 1, 0), ("cuda", 8, 7), ("cuda", 96, 16)],
)
def test_loader_processes_use_only_spare_cores(device, cores, expected):
    assert default_processes(cores, torch.device(device)) == expected


def test_the_generated_set_is_repeatable_and_not_given_away_by_colour(tmp_path):
    def mean_colours(split):
        listing = folders.list_pictures(split, sample.CLASSES)
        batch, _ = decode(request(listing, range(len(listing.names)), SQUARE))
        return batch.pixels.float().mean((1, 2)).numpy() / 255, listing.labels

    first, second = sample.generate_once(tmp_path / "a"), sample.generate_once(tmp_path / "b")
    for path in first.glob("val/*/*"):
        assert path.read_bytes() == (second / path.relative_to(first)).read_bytes()
    classifier = LogisticRegression().fit(*mean_colours(first / "train"))
    assert classifier.score(*mean_colours(first / "val")) < 0.16


def test_resize_shrinks_the_shorter_side_and_names_corrupt_pictures(data, start):
    Image.new("CMYK", (90, 60)).save(data / "train/red/wide.JPEG")
    Image.new("RGB", (5, 9)).save(data / "train/red/tiny.jpg")
    (data / "train/red/bad.jpg").write_text("<html>")
    done = start(sys.executable, "-m", "gpulaunch_training.imagenet.resize", f"{data}/", 10)
    copy = data.with_name(f"{data.name}-sz") / "10"
    assert done.stderr == f"warning: skipping {data}/train/red/bad.jpg: not a picture\n"
    assert done.stdout == f"{copy}/train: 32 pictures\n{copy}/val: 9 pictures\n"
    with Image.open(copy / "train/red/wide.JPEG") as wide:
        assert (wide.size, wide.mode, wide.format) == ((15, 10), "RGB", "JPEG")
    assert (copy / "train/red/tiny.jpg").read_bytes() == (data / "train/red/tiny.jpg").read_bytes()
    assert list(copy.parent.iterdir()) == [copy]
    assert folders.find_split(data, folders.TRAIN, "-sz/10") == copy / "train"
    assert folders.find_split(data, folders.TRAIN, "-sz/160") == data / "train"


def test_resize_makes_nothing_from_a_bad_folder(data, capsys):
    shutil.rmtree(data / "val")
    assert resize.main([str(data)]) == 2
    assert "no validation/ or val/ folder" in capsys.readouterr().err
    assert list(data.parent.iterdir()) == [data]
