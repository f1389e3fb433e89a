"""A training script whose loss follows from its arguments, and that notes what it finds."""

from support import write

GRID = ("--grid", "rate=0.01,0.1,0.3", "--grid", "depth=2,4", "--minimize", "loss")
COMMAND = ("--", "train.py", "--lr", "{rate}", "--depth", "{depth}")
BEST_FIRST = [("0.1", "4"), ("0.1", "2"), ("0.01", "4"), ("0.01", "2"), ("0.3", "4"), ("0.3", "2")]

SCRIPT = """
    import argparse, json, os, socket, time
    from pathlib import Path

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--depth", type=int)
    parser.add_argument("--gate")
    args = parser.parse_args()
    folders = [".", os.environ["GPULAUNCH_OUTPUT_DIR"], os.environ["GPULAUNCH_CHECKPOINT_DIR"]]
    found = sorted(name for folder in folders for name in os.listdir(folder))
    os.mkdir("work")
    Path("work/model.txt").write_text(str(args.lr))
    Path(folders[2], "state.txt").write_text("saved")
    print("begins", args.lr, args.depth, flush=True)
    while args.gate and not os.path.exists(os.path.expanduser(args.gate)):
        time.sleep(0.05)
    loss = abs(args.lr - 0.1) + 0.01 / args.depth
    for step in range(3):
        print(f"step {step} loss {loss + 2 - step}")
    result = {"loss": loss, "host": socket.gethostname(), "found": found}
    result["token"] = os.environ.get("TOKEN", "")[::-1]
    Path(folders[1], "result.json").write_text(json.dumps(result))
"""


def write_script():
    write("train.py", SCRIPT)


def order(trials):
    return [(trial["parameters"]["rate"], trial["parameters"]["depth"]) for trial in trials]
