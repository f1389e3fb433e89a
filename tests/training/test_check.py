"""Bad input gets one message and status 2, before torch is loaded."""

import shutil
import sys

import pytest

from gpulaunch_training.imagenet.options import parse_options


@pytest.mark.parametrize("flag", ["--check", "--help"])
def test_checking_loads_nothing_heavy_and_makes_nothing(start, quick, tmp_path, flag):
    trainer = ["-X", "importtime", "-m", "gpulaunch_training.imagenet"]
    done = start(sys.executable, *trainer, *quick, "--logdir", tmp_path / "out", flag)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & {"torch", "numpy", "PIL", "gpulaunch"}
    assert bool(done.stdout) == (flag == "--help")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no data"),
        (["nowhere"], "there is no data folder"),
        (["here", "--sample-data"], "give only one of"),
        (["--synthetic-data", "-e"], "--evaluate needs pictures"),
        (["--sample-data", "--epoch=3"], "unrecognized arguments"),
        (["--sample-data", "--epochs", "0"], "--epochs: expected a whole number from 1"),
        (["--sample-data", "--momentum", "nan"], "--momentum: expected a number"),
        (["--sample-data", "--arch", "vgg"], "invalid choice"),
        (["--sample-data", "--start-epoch", "5"], "the last one is 4"),
        (["--sample-data", "--resume", "nowhere.pt"], "there is no checkpoint"),
        (["--sample-data", "--dist-url", "host:1"], "expected env://"),
        (["--sample-data", "--phases", "[{'ep': 0, 'sz': 8, 'bs': 8, 'lr': 1}]"], "has no end"),
    ],
)
def test_bad_arguments_get_one_line(train, arguments, message):
    output = train("--check", *arguments, status=2)
    assert output.out == "" and output.err.count("\n") == 1
    assert output.err.startswith("error: ") and message in output.err


def flatten_validation(data):
    for folder in list((data / "val").iterdir()):
        (folder / "0.png").rename(data / f"val/{folder.name}.png")
        shutil.rmtree(folder)


def rename_pictures(data):
    for path in list(data.glob("train/*/*")):
        path.rename(path.with_suffix(".txt"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: shutil.rmtree(data / "train"), "has no train/ folder"),
        (lambda data: shutil.rmtree(data / "train/red"), "train lacks: red"),
        (lambda data: shutil.copytree(data / "val/red", f"{data}-sz/9/train/red"), "blue, green"),
        (flatten_validation, "val has no class folders"),
        (rename_pictures, "there are no pictures"),
    ],
)
def test_a_bad_layout_is_explained(train, data, spoil, message):
    spoil(data)
    phases = '[{"ep": [0, 1], "sz": 8, "bs": 8, "lr": 1, "trndir": "-sz/9"}]'
    assert message in train(data, "--check", "--phases", phases, status=2).err


@pytest.mark.parametrize("flag", ["--local-rank=3", "--local_rank=3"])
def test_imagenet18s_flags_are_understood(flag):
    options = parse_options(["--sample-data", "--fp16", "--distributed", "-j", "8", flag], {})
    assert (options.local_rank, options.precision, options.workers) == (3, "fp16", 8)
