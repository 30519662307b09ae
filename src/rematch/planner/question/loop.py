"""What a training loop holds on the device besides the step that is recorded."""

from dataclasses import dataclass
from typing import Literal

# When the last step's gradients go: before the forward, between forward and backward, or never.
Zeroing = Literal["before-forward", "after-forward", "in-place"]


@dataclass(frozen=True)
class Loop:
    resident_bytes: int = 0  # other models, and data that stays on the device
    zeroing: Zeroing = "before-forward"
    # `rematch run` may hold all that a region saves until its forward ends, and copies a small constant input.
    is_checked: bool = False
