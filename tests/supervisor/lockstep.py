"""Training in miniature, with no torch: all ranks exchange a number at every step.

Each rank has a shard of the state, so a restart from a mixed or partial checkpoint ends with other
weights. It trains until a file called `finish` appears in rank 0's scratch folder.
"""

import argparse
import hashlib
import json
import os
import shutil
import socket
import sys
import time
from pathlib import Path


def advance(shard, total, step):
    return int(hashlib.sha256(f"{shard} {total} {step}".encode()).hexdigest()[:12], 16)


def undisturbed(steps, size):
    shards = list(range(size))
    for step in range(steps):
        shards = [advance(shard, sum(shards), step) for shard in shards]
    return sum(shards)


class Group:
    def __init__(self):
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        place = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if self.rank == 0:
            server = socket.create_server(place)
            conns = [server.accept()[0] for _ in range(self.size - 1)]
        else:
            while (conn := socket.socket()).connect_ex(place):
                time.sleep(0.05)
            conns = [conn]
        self.streams = [conn.makefile("rw", buffering=1) for conn in conns]

    def sum(self, *numbers):
        if self.rank:
            print(json.dumps(numbers), file=self.streams[0], flush=True)
            return json.loads(self.streams[0].readline())
        others = [json.loads(stream.readline()) for stream in self.streams]
        totals = [sum(column) for column in zip(numbers, *others)]  # noqa: B905
        for stream in self.streams:
            print(json.dumps(totals), file=stream, flush=True)
        return totals


def save(group, step, shard):
    folder = CHECKPOINTS / f"step-{step}-{ATTEMPT}" if OPTIONS.commit else CHECKPOINTS
    folder.mkdir(exist_ok=True)
    began, path = time.time(), folder / f"shard-{group.rank}"
    with path.open("w") as file:
        file.write(f"{step} ")
        file.flush()
        while (SCRATCH / "stall").exists():
            (SCRATCH / "stalled").touch()
            time.sleep(0.02)
        time.sleep(OPTIONS.save_seconds)
        file.write(f"{shard}{' ' * OPTIONS.padding}")
    group.sum(0)
    if OPTIONS.commit:
        commit = {"version": 1, "id": folder.name, "sequence": step}
        commit |= {"files": [f"{folder.name}/{path.name}"], "save_seconds": time.time() - began}
        (CHECKPOINTS / ".draft.tmp").write_text(json.dumps(commit))
        (CHECKPOINTS / ".draft.tmp").replace(CHECKPOINTS / ".gpulaunch-commit")
        for old in sorted(CHECKPOINTS.glob("step-*"), key=lambda p: int(p.name.split("-")[1]))[:-2]:
            shutil.rmtree(old)


def load(group):
    folder, commit = CHECKPOINTS, CHECKPOINTS / ".gpulaunch-commit"
    if OPTIONS.commit:
        folder /= json.loads(commit.read_text())["id"] if commit.exists() else "none"
    found = [list(map(int, path.read_text().split())) for path in sorted(folder.glob("shard-*"))]
    assert len({step for step, _ in found}) <= 1, f"a mixed checkpoint: {found}"
    assert OPTIONS.elastic or len(found) in (0, group.size), f"a partial checkpoint: {found}"
    return found[group.rank % len(found)] if found else (0, group.rank)


def main():
    group = Group()
    step, shard = load(group)
    print(f"attempt {ATTEMPT} of {group.size} starts at {step}")
    while True:
        is_asked = os.path.exists(os.environ["GPULAUNCH_STOP_FILE"]) and not OPTIONS.deaf
        wishes = (is_asked, (SCRATCH / "finish").exists(), (SCRATCH / "save").exists())
        total, stop, finish, wanted = group.sum(shard, *wishes)
        if finish and OPTIONS.unsaved_end:
            break
        if stop or finish or wanted or (OPTIONS.every and step % OPTIONS.every == 0):
            save(group, step, shard)
            (SCRATCH / "save").unlink(missing_ok=True)
            group.sum(0)
        if finish:
            break
        if stop:
            sys.exit(OPTIONS.stop_status)
        shard = advance(shard, total, step)
        if group.rank == 0:
            print(f"step {step}")
        step += 1
        time.sleep(0.05)
    if group.rank == 0:
        result = {"steps": step, "weights": total, "size": group.size}
        Path(os.environ["GPULAUNCH_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))
    group.sum(0)
    Path(os.environ["GPULAUNCH_COMPLETE_FILE"]).touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--plain", dest="commit", action="store_false", help="overwrite in place")
    parser.add_argument("--every", type=int, default=0)
    parser.add_argument("--save-seconds", type=float, default=0)
    parser.add_argument("--stop-status", type=int, default=0)
    parser.add_argument("--padding", type=int, default=0)
    parser.add_argument("--unsaved-end", action="store_true")
    parser.add_argument("--deaf", action="store_true")
    parser.add_argument("--elastic", action="store_true")
    OPTIONS = parser.parse_args()
    ATTEMPT = os.environ["GPULAUNCH_ATTEMPT"]
    CHECKPOINTS = Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"])
    SCRATCH = Path(os.environ["GPULAUNCH_SCRATCH_DIR"])
    main()
