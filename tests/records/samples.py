"""Where the samples are, and how they get to and from a test's own folders."""

import json
import shlex
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).with_name("samples")
SCRIPTS = Path(__file__).with_name("scripts")
FIRST, SECOND = ROOT / "1-local-and-hosts", ROOT / "2-paid-clouds"
CONTROLLER = ROOT / "5-controller/controller"
STORED_RESULTS = ROOT / "6-stored-results/stored-results"

# The trainer's settings. Its data is one picture of each class.
PHASES = json.dumps([{"ep": 0, "sz": 16, "bs": 2}, {"ep": [0, 2], "lr": 0.01}])
TRAINER = ("--arch", "resnet8", "--workers", "0", "--phases", PHASES)


def write_pictures(folder):
    from PIL import Image

    for split in ("train", "val"):
        for colour in ("blue", "red"):
            (folder / split / colour).mkdir(parents=True)
            Image.new("RGB", (20, 20), colour).save(folder / split / colour / "1.png")
    return folder


def places(home, project):
    """What stands in a sample's JSON for each folder of the computer that made it."""
    return {"/HOME": str(home), "/PROJECT": str(project), "/PYTHON": sys.prefix}


def lay_out(sample, home, project):
    for name, target in (("home", home), ("project", project)):
        shutil.copytree(sample / name, target, dirs_exist_ok=True)
        for path in target.rglob("*.json"):
            text = path.read_text()
            for word, folder in places(home, project).items():
                text = text.replace(word, json.dumps(folder)[1:-1])
            path.write_text(text)
    for path in home.glob("local/*/*/bin/*"):
        path.write_text(path.read_text().replace("/PYTHON", shlex.quote(sys.prefix)))
