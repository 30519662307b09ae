"""A record of every op that ran, and of when each storage was born and freed.

Time is counted in ticks: the index of an op on the tape.
"""

from dataclasses import dataclass, field

NEVER = 1 << 60
Span = tuple[int, int, int]  # first tick, the tick after the last, bytes


@dataclass(frozen=True, slots=True)
class OpCost:
    name: str
    flops: float = 0.0
    moved: int = 0  # bytes read and written
    scratch: int = 0  # bytes borrowed while it runs
    half: bool = False  # its operands are 16-bit floats
    family: str | None = None  # set if a plan may keep its result
    random: bool = False
    # For a matrix product: how many, rows, columns and depth. For attention: heads, queries, keys and width.
    shape: tuple[int, int, int, int] | None = None
    irregular: bool = False  # it broadcasts, converts, gathers or reduces, which is slower than a copy
    bfloat16: bool = False


@dataclass(eq=False, slots=True)
class Buffer:
    """One storage, alive during the ticks from `birth` up to, but not including, `death`."""

    size: int
    birth: int
    death: int = NEVER
    rewritten: int = 0  # the last tick at which it was changed in place


@dataclass(eq=False, slots=True)
class Save:
    """Autograd's hold on a buffer. `Buffer.death` leaves it out, so that checkpointing can drop it."""

    buffer: Buffer | None  # None for a weight, or anything else older than the tape
    tick: int
    release: int = 0


@dataclass
class Tape:
    """It only grows, so a tick never changes its meaning. `buffers` are in the order of their births."""

    ops: list[OpCost] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    guesses: dict[str, None] = field(default_factory=dict)  # where unknown values were bounded, in order
    guessed_ticks: list[int] = field(default_factory=list)

    @property
    def now(self) -> int:
        return len(self.ops)

    def mark(self) -> int:
        """Spend one tick on nothing, as a place for memory that is added to the tape afterwards."""
        self.ops.append(_MARK)
        return len(self.ops) - 1


_MARK = OpCost("")
