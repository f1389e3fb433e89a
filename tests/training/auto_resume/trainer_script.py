"""A Trainer script that neither saves nor resumes. Its argument is a JSON object of options."""

import hashlib
import json
import os
import sys
import time

import torch
import transformers

options = json.loads(sys.argv[1])
transformers.set_seed(0)


class Model(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, labels):
        if self.training:
            print("batch", input_ids[:, 0].tolist())
        return super().forward(input_ids=input_ids, labels=labels)


class Wrapper(torch.nn.Module):
    """Not one of transformers' own, and with tied weights, which safetensors refuses."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels)


class Steps(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print("step", state.global_step)
        print("on", next(model.parameters()).device.type)
        if state.global_step == options.get("freeze_at"):
            model.transformer.h.requires_grad_(False)
        while state.global_step == options.get("pause") and not os.path.exists("go"):
            time.sleep(0.05)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(data[:12])


def rows(count, length):
    """Each row's first token is its number."""
    tokens = torch.randint(64, (count, length))
    tokens[:, 0] = torch.arange(count)
    return [{"input_ids": row, "labels": row} for row in tokens]


sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
model = Model(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))  # With dropout.
if options.get("model") == "wrapper":
    model = Wrapper(model)
elif options.get("model") == "experts":  # save_pretrained gives its weights other names.
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=64, **sizes))
arguments = {
    "output_dir": "out",
    "num_train_epochs": 3,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "ddp_find_unused_parameters": False,
    **options.get("arguments", {}),
}
arguments["output_dir"] = os.path.expandvars(arguments["output_dir"])
if options.get("by_length"):
    is_old = transformers.__version__.startswith("4")
    arguments |= (
        {"group_by_length": True} if is_old else {"train_sampling_strategy": "group_by_length"}
    )
data, held_out = rows(44, 8), rows(4, 8)
try:
    for _ in range(options.get("trainings", 1)):
        callbacks = [Steps()]
        if patience := options.get("patience"):
            callbacks.append(transformers.EarlyStoppingCallback(patience))
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**arguments),
            train_dataset=Stream() if options.get("stream") else data,
            eval_dataset=held_out,
            callbacks=callbacks,
        )
        trainer.train()
finally:
    own = (w.to_local() if hasattr(w, "to_local") else w for w in model.parameters())  # With FSDP.
    weights = b"".join(weight.detach().cpu().numpy().tobytes() for weight in own)
    print("weights", hashlib.sha256(weights).hexdigest())
