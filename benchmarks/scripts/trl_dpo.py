"""TRL's DPOTrainer, with a second model as the reference."""

import random
import sys

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer


def texts(words):
    return ["".join(f" w{random.randrange(500)}" for _ in range(words)) for _ in range(6)]


random.seed(0)
pairs = Dataset.from_dict({"prompt": texts(40), "chosen": texts(80), "rejected": texts(60)})
arguments = DPOConfig(
    "out",
    per_device_train_batch_size=2,
    num_train_epochs=1,
    bf16=False,
    save_strategy="no",
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
)
trainer = DPOTrainer("model", args=arguments, train_dataset=pairs)
trainer.train()
torch.save(trainer.model.state_dict(), sys.argv[-1])
