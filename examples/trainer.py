"""A plain Hugging Face Trainer script, which neither saves nor resumes, and survives all the same.

gpulaunch run --machines 2 -- trainer.py

It teaches a tiny GPT-2 to count, and downloads nothing. It needs transformers and accelerate.
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

NUMBERS, LENGTH = 100, 16

set_seed(0)
starts, strides = torch.randint(NUMBERS, (2000, 1)), torch.randint(1, 4, (2000, 1))
rows = (starts + strides * torch.arange(LENGTH)) % NUMBERS
dataset = [{"input_ids": row, "labels": row} for row in rows]

config = GPT2Config(
    vocab_size=NUMBERS, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
)
arguments = TrainingArguments(
    output_dir="model",
    num_train_epochs=8,
    learning_rate=0.003,
    logging_steps=50,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    dataloader_pin_memory=torch.cuda.is_available(),
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=dataset)
trainer.train()
trainer.save_model()  # What it writes here is downloaded to outputs/.
