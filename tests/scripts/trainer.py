"""Trainer as a CUDA script uses it: trains, saves, and resumes."""

import os
import sys

import torch
from loop import small_model
from transformers import Trainer, TrainingArguments

assert torch.cuda.is_available()
is_distributed = "RANK" in os.environ
rows = torch.randint(97, (32, 16), generator=torch.Generator().manual_seed(1))
data = [{"input_ids": row, "labels": row} for row in rows]
settings = TrainingArguments(
    "out",
    max_steps=4,
    save_steps=2,
    logging_steps=1,
    per_device_train_batch_size=2,
    bf16=sys.argv[2] == "bf16",
    tf32=True,
    ddp_backend="nccl" if is_distributed else None,
    disable_tqdm=True,
)
for checkpoint in [None, "out/checkpoint-2"][: int(sys.argv[1])]:
    trainer = Trainer(small_model(), settings, train_dataset=data)
    trainer.train(checkpoint)
    if settings.process_index == 0:
        for entry in trainer.state.log_history[:4]:
            print(f"step {settings.world_size} {entry['loss']:.6f} {entry['grad_norm']:.6f}", flush=True)
    trainer.accelerator.wait_for_everyone()
if is_distributed:
    torch.distributed.destroy_process_group()
