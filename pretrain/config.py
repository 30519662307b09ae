"""Model sizes and training options."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from errors import RecipeError


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    width: int
    heads: int
    query_groups: int
    mlp_width: int
    vocab_size: int = 32_000
    context: int = 2048
    norm_eps: float = 1e-5
    rope_base: float = 10_000.0

    @property
    def head_size(self) -> int:
        return self.width // self.heads


MODELS = {
    "tiny_LLaMA_1b": ModelConfig(layers=22, width=2048, heads=32, query_groups=4, mlp_width=5632),
    "tiny_LLaMA_120M": ModelConfig(layers=12, width=768, heads=12, query_groups=1, mlp_width=2048),
    "micro": ModelConfig(
        layers=2, width=128, heads=4, query_groups=2, mlp_width=352, vocab_size=256, context=128
    ),
}

# Where a model departs from the defaults of Settings, which are TinyLlama's published ones.
MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "micro": {
        "max_steps": 600,
        "global_batch_size": 16,
        "micro_batch_size": 4,
        "learning_rate": 3e-3,
        "warmup_steps": 30,
        "eval_interval": 50,
        "eval_samples": 128,
        "save_interval": 200,
    }
}


@dataclass(frozen=True)
class Settings:
    """Training options. The model `micro` has smaller defaults of its own.

    Args:
        model_name: tiny_LLaMA_1b, tiny_LLaMA_120M, or micro, which takes seconds on a CPU.
        vocab_size: Replaces the model's vocabulary size, for data from another tokenizer.
        context: Replaces the model's sequence length.
        out_dir: Where logs and saves go. Without it, out/MODEL_NAME.
        sources: Weights of the training files by prefix, such as '{train_web: 3, train_code: 1}'.
        max_steps: The optimizer step to stop at.
        global_batch_size: Sequences per optimizer step, over all ranks of all nodes.
        micro_batch_size: Sequences per forward pass on one rank; auto asks rematch's planner.
        activation_checkpointing: Recompute every block, nothing, what rematch's planner chooses (auto), or as
            few blocks as the memory allows, measured while training (fit).
        memory: The budget of one device for auto and fit, such as 44GiB. Without it, all it has.
        kernels: PyTorch's own, or stand-ins for the fused kernels that the original TinyLlama used.
        compile: Compile each block with torch.compile.
        learning_rate: The rate at the end of the warm-up.
        min_learning_rate: The rate at the end of the cosine. Without it, a tenth of learning_rate.
        warmup_steps: Steps over which the rate rises from zero.
        decay_steps: The step at which the cosine ends. Without it, max_steps.
        weight_decay: AdamW's weight decay.
        beta1: AdamW's first beta.
        beta2: AdamW's second beta.
        grad_clip: The largest gradient norm.
        eval_interval: Steps between validations.
        eval_samples: Sequences per validation, over all ranks.
        save_interval: Steps between saves. The last step is always saved.
        keep_saves: How many of the newest saves to keep.
        seed: Decides the initial weights and the order of the data.
        num_nodes: The number of machines. Without it, what torchrun or SLURM says, or one.
    """

    model_name: str = "tiny_LLaMA_1b"
    vocab_size: int | None = None
    context: int | None = None
    out_dir: Path | None = None
    sources: dict[str, float] | None = None
    max_steps: int = 1_430_512
    global_batch_size: int = 512
    micro_batch_size: int | Literal["auto"] = 8
    activation_checkpointing: Literal["blocks", "none", "auto", "fit"] = "blocks"
    memory: str | None = None
    kernels: Literal["native", "legacy"] = "native"
    compile: bool = False
    learning_rate: float = 4e-4
    min_learning_rate: float | None = None
    warmup_steps: int = 2000
    decay_steps: int | None = None
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    grad_clip: float = 1.0
    eval_interval: int = 5000
    eval_samples: int = 800
    save_interval: int = 5000
    keep_saves: int = 3
    seed: int = 3407
    num_nodes: int | None = None

    @classmethod
    def from_options(cls, **options: Any) -> "Settings":
        """The given options, over the defaults of the model that they name."""
        return cls(**{**MODEL_DEFAULTS.get(options.get("model_name", cls.model_name), {}), **options})

    def __post_init__(self) -> None:
        if self.model_name not in MODELS:
            raise RecipeError(f"--model_name {self.model_name} is unknown: choose from {', '.join(MODELS)}")
        positive = (
            "vocab_size context max_steps global_batch_size micro_batch_size learning_rate decay_steps "
            "grad_clip eval_interval eval_samples save_interval keep_saves num_nodes"
        )
        self._require(positive, "above 0", lambda value: 0 < value < math.inf)
        self._require(
            "min_learning_rate warmup_steps weight_decay seed",
            "0 or more",
            lambda value: 0 <= value < math.inf,
        )
        self._require("beta1 beta2", "at least 0 and below 1", lambda value: 0 <= value < 1)
        for prefix, weight in (self.sources or {}).items():
            if not 0 < weight < math.inf:
                raise RecipeError(f"--sources gives {prefix} the weight {weight}, and it must be above 0")

    def _require(self, names: str, rule: str, holds: Callable[[float], bool]) -> None:
        for name in names.split():
            value = getattr(self, name)
            if value not in (None, "auto") and not holds(value):
                raise RecipeError(f"--{name} is {value}, and must be {rule}")

    @property
    def model(self) -> ModelConfig:
        sizes = MODELS[self.model_name]
        return replace(
            sizes, vocab_size=self.vocab_size or sizes.vocab_size, context=self.context or sizes.context
        )

    @property
    def folder(self) -> Path:
        return Path(self.out_dir or Path("out", self.model_name))

    @property
    def planned(self) -> bool:
        return "auto" in (self.micro_batch_size, self.activation_checkpointing)

    @property
    def checkpoints_blocks(self) -> bool:
        return self.activation_checkpointing in ("blocks", "fit")

    def check_batch(self, ranks: int) -> None:
        """Every rank must run the same whole number of micro-batches in a step."""
        share, left = divmod(self.global_batch_size, ranks)
        if left:
            raise RecipeError(
                f"--global_batch_size {self.global_batch_size} does not divide among {ranks} ranks"
            )
        if self.micro_batch_size != "auto" and share % self.micro_batch_size:
            fitting = ", ".join(str(size) for size in range(1, share + 1) if share % size == 0)
            raise RecipeError(
                f"--micro_batch_size {self.micro_batch_size} does not divide a rank's {share} sequences "
                f"(--global_batch_size {self.global_batch_size} on {ranks} rank(s)): choose from {fitting}"
            )

    def rate(self, step: int) -> float:
        """The learning rate of a step, counted from 1: a linear warm-up, then a cosine."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        floor = self.learning_rate / 10 if self.min_learning_rate is None else self.min_learning_rate
        span = max((self.decay_steps or self.max_steps) - self.warmup_steps, 1)
        progress = min((step - self.warmup_steps) / span, 1)
        return floor + (self.learning_rate - floor) * (1 + math.cos(math.pi * progress)) / 2
