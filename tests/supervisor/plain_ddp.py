"""A plain DDP script that saves now and then, and notes each step in the file that it is given.

All that it knows of gpulaunch is the checkpoint folder and the stop file. Without those it ends
after one step.
"""

from collections import namedtuple

Step = namedtuple("Step", "number time attempt is_warm")

SCRIPT = """\
import os, sys, time
is_warm = "torch._dynamo" in sys.modules
import torch, torch.distributed as dist

device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
print("training on", device)
net = torch.nn.Linear(1000, 1000, device=device)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())  # With the weights, 12 MB.
path, step = os.path.join(os.environ.get("GPULAUNCH_CHECKPOINT_DIR", "."), "last.pt"), 0
if os.path.exists(path):
    saved = torch.load(path)
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
while True:
    optimizer.zero_grad()
    model(torch.randn(8, 1000, device=device)).square().mean().backward()
    optimizer.step()
    step += 1
    if dist.get_rank() == 0:
        with open(sys.argv[1], "a") as file:
            attempt = os.environ.get("GPULAUNCH_ATTEMPT", 0)
            file.write(f"{step} {time.time()} {attempt} {int(is_warm)}\\n")
    if "GPULAUNCH_STOP_FILE" not in os.environ:
        break
    stop = torch.tensor(int(os.path.exists(os.environ["GPULAUNCH_STOP_FILE"])), device=device)
    dist.all_reduce(stop)
    if (stop or step % 40 == 0) and dist.get_rank() == 0:
        state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)
    if stop:
        break
    time.sleep(0.1)  # The time that a larger model would take.
dist.destroy_process_group()
"""


def steps(path):
    rows = map(str.split, path.read_text().splitlines() if path.exists() else [])
    return [Step(int(n), float(at), int(attempt), warm == "1") for n, at, attempt, warm in rows]
