"""TRL's SFTTrainer with its defaults, which include checkpointing and bfloat16."""

import random
import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

random.seed(0)
texts = [" ".join(f"w{random.randrange(500)}" for _ in range(200)) for _ in range(12)]
arguments = SFTConfig(
    "out",
    per_device_train_batch_size=4,
    max_length=128,
    num_train_epochs=1,
    save_strategy="no",
    report_to="none",
    use_cpu="--cpu" in sys.argv,
)
trainer = SFTTrainer("model", arguments, train_dataset=Dataset.from_dict({"text": texts}))
trainer.train()
torch.save(trainer.model.state_dict(), sys.argv[-1])
