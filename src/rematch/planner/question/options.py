"""Reading single options: names, counts, sizes and shares. Each error says what would be accepted."""

import enum
import math
import re
from collections.abc import Collection

# What each option accepts. The command checks these before it imports torch.
PRECISION_NAMES = ("32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true")
OPTIMIZERS = ("adamw", "adamw-fused", "adamw-8bit", "adam", "adafactor", "sgd", "sgd-momentum")
STRATEGIES = ("single", "ddp", "fsdp", "fsdp2", "hsdp", "hsdp2", "zero1", "zero2", "zero3")
QUANTIZATIONS = ("nf4", "nf4-dq", "int8")
LOSSES = ("fused",)
OFFLOADS = ("optimizer", "weights", "inputs")
LINKS = ("pcie", "nvlink", "infiniband", "ethernet")

_OTHER_PARALLELISM = re.compile(r"\b(tp|pp|cp|sp|ep|tensor|pipeline|context|sequence|expert|megatron)")


class Unplannable(ValueError):
    """The user's step or optimizer raised on fake tensors. The message is `problem`, and then `cure`."""

    def __init__(self, problem: str, cure: str = "", where: str = "", in_optimizer: bool = False) -> None:
        super().__init__(f"{problem}\n{cure}".rstrip())
        self.problem, self.cure, self.where, self.in_optimizer = problem, cure, where, in_optimizer


class StepFailed(Unplannable):
    """The error came from the user's own code, so another micro-batch may work."""


class OtherModel(ValueError):
    """The script's model is not the one that a saved plan was made for."""


class Checkpointing(enum.Enum):
    """What the planner may choose from."""

    AUTO = "auto"
    WHOLE_BLOCKS = "whole-blocks"
    NONE = "none"
    FULL = "full"


def read_checkpointing(name: str) -> Checkpointing:
    return Checkpointing(
        one_of("checkpointing", name, [checkpointing.value for checkpointing in Checkpointing])
    )


def read_strategy(name: object) -> str:
    if _OTHER_PARALLELISM.search(str(name).lower()):
        raise not_data_parallel(f"strategy {name!r}")
    return one_of("strategy", name, STRATEGIES)


def not_data_parallel(found: str) -> ValueError:
    return ValueError(
        f"{found}: tensor, pipeline and context parallelism cannot be planned. rematch models data "
        f"parallelism only ({', '.join(STRATEGIES)}). `rematch run --memory auto` needs no plan, and works with these"
    )


def flag(name: str) -> str:
    """The command's option for one of `rematch.plan`'s arguments."""
    return "--sync-every-batch" if name == "no_sync" else f"--{name.replace('_', '-')}"


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or not 0 < count < 1 << 31):
            raise ValueError(f"{name.replace('_', '-')} must be a positive whole number, not {count!r}")


def one_of(setting: str, value: object, choices: Collection[str]) -> str:
    name = str(value).strip().lower()
    if name not in choices:
        raise ValueError(f"unknown {setting} {value!r}: choose from {', '.join(choices)}")
    return name


def read_share(share: float | str) -> float:
    """A fraction, or text such as `10%`."""
    text = str(share).strip()
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < 1:
        raise ValueError(f"headroom must be a share below 1, such as 0.1 or 10%, not {share!r}")
    return value


def read_rate(setting: str, value: str | float) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 1e-6 < number < 1e9:
        raise ValueError(f"{setting} must be a positive number, not {value!r}")
    return number
