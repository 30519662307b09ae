"""DeepSpeed's ZeRO on two ranks, written to the file named by the first argument."""

import contextlib
import gc
import io
import pickle
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import rematch
from core.parts import Scale, stack
from rematch import api
from rematch.policies.notices import Notices
from rematch.policies.short_path import Run
from stacks.engine_jobs import on_two_ranks
from trials import AMPLE, NO_ROOM, differences, seed


def engines():
    import deepspeed

    return {
        "none": lambda block, x: block(x),
        "deepspeed": deepspeed.checkpointing.checkpoint,
        "deepspeed hooks": deepspeed.checkpointing.non_reentrant_checkpoint,
        "torch": partial(checkpoint, use_reentrant=False),
        "torch reentrant": partial(checkpoint, use_reentrant=True),
    }


def config(stage):
    zero = {"stage": stage, "reduce_bucket_size": 10000, "allgather_bucket_size": 10000}
    if stage == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        zero |= {"stage3_prefetch_bucket_size": 0}
    return {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }


def count_gathered(model):
    return sum(
        one.ds_status.name != "NOT_AVAILABLE" for one in model.parameters() if hasattr(one, "ds_status")
    )


class Model(nn.Module):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.gathered, self.stem = engine, [], nn.Linear(8, 8)
        self.blocks = stack(lambda: nn.Sequential(Scale(), nn.Dropout(0.2)), 3)

    def forward(self, x):
        x = self.stem(x)
        x.register_hook(lambda _: self.gathered.append(count_gathered(self)))
        for block in self.blocks:
            x = engines()[self.engine](block, x)
        return x.square().mean()


def plain_loop(stage, anneals, engine):
    import deepspeed

    model, result = Model(engine), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config(stage))
    for step in range(4):
        loss = trainer(torch.randn(4, 8) + dist.get_rank())
        for block in model.blocks if anneals else ():
            block.middle[0].scale *= 0.7
        trainer.backward(loss)
        trainer.step()
        result[f"loss in step {step}"] = loss.detach()
    return result, max(model.gathered)


def lora_trainer(stage, engine):
    import peft
    import transformers
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    losses, gathered = [], []

    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            losses.append(super().training_step(*args, **kwargs))
            gathered.append(count_gathered(model))
            return losses[-1]

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            max_steps=4,
            learning_rate=0.1,
            optim="sgd",
            use_cpu=False,
            save_strategy="no",
            disable_tqdm=True,
            deepspeed=config(stage) | {"gradient_clipping": "auto"},
            gradient_checkpointing=engine != "none",
            gradient_checkpointing_kwargs={"use_reentrant": engine == "torch reentrant"},
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
        Trainer(model, arguments, train_dataset=rows).train()
    return {f"loss in step {step}": loss for step, loss in enumerate(losses)}, max(gathered)


def compare(job, engine):
    """For stock and for `run`: what differs from the job without checkpointing, and the most weights gathered."""

    def outcome(engine, context=contextlib.nullcontext):
        seed()
        gc.freeze()
        with context():
            return job(engine)

    api.adopt(Run(0.01, notices := Notices()))
    (expected, _), (stock, stock_gathered) = outcome("none"), outcome(engine)
    repaired, gathered = outcome(engine, rematch.enabled)
    with contextlib.redirect_stderr(io.StringIO()) as told:
        notices.flush()
    with rematch.explain() as report:
        outcome(engine)
    return (
        differences(expected, stock),
        differences(expected, repaired),
        gathered - stock_gathered,
        told.getvalue(),
        report,
    )


def budgeted(stage, engine):
    """With room on one rank alone: what differs from the job without checkpointing, and what was printed."""
    seed()
    expected, _ = plain_loop(stage, False, "none")
    seed()
    memory = (AMPLE, NO_ROOM)[dist.get_rank()]
    with contextlib.redirect_stderr(io.StringIO()) as told, rematch.enabled(memory=memory):
        found, _ = plain_loop(stage, False, engine)
    return differences(expected, found), told.getvalue()


def everything():
    from stacks.test_zero import BUDGETED, LOOPS, TRAINERS

    results = {case: compare(partial(plain_loop, *case[:2]), case[2]) for case in LOOPS}
    results |= {("memory", *case): budgeted(*case) for case in BUDGETED}
    return results | {case: compare(partial(lora_trainer, case[0]), case[1]) for case in TRAINERS}


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(on_two_ranks(everything, f"{sys.argv[1]}.store")))
