"""LoRA with transformers' Trainer, on samples of several lengths."""

import sys

import peft
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("model")
model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
texts = [torch.randint(3, 512, (min(length, 128),)).tolist() for length in range(82, 178, 4)]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    gradient_checkpointing="--no-checkpointing" not in sys.argv,
    save_strategy="no",
    report_to="none",
    use_cpu=not torch.cuda.is_available(),
)
samples = [{"input_ids": ids, "labels": ids} for ids in texts]
Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), samples).train()
torch.save(model.state_dict(), sys.argv[-1])
