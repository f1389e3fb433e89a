"""Auto-resume's share of the training time, with Trainer and Lightning on two local machines.

The timer's least interval is taken away, so that saves come as often as their cost ever allows.
"""

import json
import sys
from pathlib import Path

from measuring import missed, report, scratch, together

SAVES = 4
# Times all that auto-resume does between steps, from the start of one save to that of a later one.
TIMING = f"""\
import json, os, time
from gpulaunch_training.auto_resume import schedule
from gpulaunch_training.auto_resume.session import Session

schedule.LEAST_SECONDS = 0
before_step, starts, spent = Session.before_step, [], 0.0

def timed(session, step, write, *rest):
    global spent
    began, before = time.perf_counter(), spent

    def noted(folder):
        starts.append((began, before))
        return write(folder)

    before_step(session, step, noted, *rest)
    spent += time.perf_counter() - began
    if len(starts) > {SAVES}:
        (first, early), (last, late) = starts[0], starts[-1]
        with open(os.environ["GPULAUNCH_OUTPUT_DIR"] + "/result.json", "w") as file:
            json.dump({{"seconds": last - first, "spent": late - early}}, file)
        os._exit(0)

Session.before_step = timed
"""
SCRIPTS = {
    "Trainer": """
import torch, transformers as hf
config = hf.GPT2Config(vocab_size=256, n_positions=64, n_embd=128, n_layer=2, n_head=4)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (4096, 64))]
arguments = hf.TrainingArguments("out", max_steps=10**6, save_strategy="no", report_to=[])
hf.Trainer(hf.GPT2LMHeadModel(config), arguments, train_dataset=rows).train()
""",
    "Lightning": """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

trainer = lightning.Trainer(max_epochs=-1, logger=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8192, 512), 256, shuffle=True))
""",
}

for name, script in SCRIPTS.items():
    with scratch():
        Path("train.py").write_text(TIMING + script)
        options = ["--machines", 2, "--env", "HF_HUB_OFFLINE=1", "--output", "results"]
        together(["gpulaunch", "run", *options, "--", "train.py"])
        result = json.loads(Path("results/outputs/result.json").read_text())
    share = result["spent"] / result["seconds"]
    figures = f"{result['spent']:.2f} s of {result['seconds']:.0f} s, in {SAVES} saves; {share:.1%}"
    report(f"auto-resume's timer, {name}", figures, "under 2%", share < 0.02)
sys.exit(bool(missed))
