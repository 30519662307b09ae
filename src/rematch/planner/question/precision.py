"""The precisions that can be planned for, and the dtypes that a step has under each."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Precision:
    name: str  # as Lightning spells it
    dtype: torch.dtype
    mixed: bool = False


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("32-true", torch.float32),
        Precision("bf16-mixed", torch.bfloat16, mixed=True),
        Precision("bf16-true", torch.bfloat16),
        Precision("16-mixed", torch.float16, mixed=True),
        Precision("16-true", torch.float16),
    )
}


@dataclass(frozen=True)
class Dtypes:
    """All of a job that a recorded step depends on, besides the micro-batch: equal ones share a recording."""

    precision: Precision
    gathered_in_16_bits: (
        bool  # as FSDP's mixed precision does; elsewhere autocast converts weights as it goes
    )

    def stored(self, given: torch.dtype) -> torch.dtype:
        """Mixed precision leaves weights as the model has them; the others convert the model."""
        return given if self.precision.mixed or not given.is_floating_point else self.precision.dtype

    def computed(self, given: torch.dtype) -> torch.dtype:
        """The dtype in which the forward finds a weight or an input."""
        converted = self.gathered_in_16_bits and given.is_floating_point
        return self.precision.dtype if converted else self.stored(given)

    def autocast(self) -> torch.autocast:
        mixed = self.precision.mixed
        return torch.autocast("cpu", self.precision.dtype if mixed else None, enabled=mixed)
