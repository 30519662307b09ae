"""What holds a device's memory at one moment, and which change would free enough of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from rematch.report.finding import Location
from rematch.report.text import count, size

KINDS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "saved activations",
    "inputs": "inputs of checkpointed calls",
    "recomputation": "one recomputation",
    "logits": "logits",
    "collected": "collected tensors",
    "other": "other tensors",
}
_GROWS_WITH_THE_BATCH = ("activations", "inputs", "recomputation", "logits")


@dataclass
class Holder:
    kind: str  # a key of `KINDS`
    name: str  # a module's class or path, or a variable; empty where the kind says it all
    bytes: int = 0
    count: int = 0  # of blocks for activations, and of items for collected tensors
    locations: list[Location] = field(default_factory=list)

    def __str__(self) -> str:
        if self.kind == "collected":
            return f"`{self.name}`, which keeps {count(self.count, 'tensor')}"
        if self.kind == "other":
            return f"`{self.name}`" if self.name else KINDS[self.kind]
        blocks = f"{self.count} × " * (self.count > 1)
        return KINDS[self.kind] + f" of {blocks}`{self.name}`" * bool(self.name)


@dataclass
class MemoryAccount:
    """Each storage counts once, for the first holder in the order of `KINDS` that it belongs to."""

    device: str
    holders: list[Holder] = field(default_factory=list)  # the largest first
    allocated_bytes: int = 0  # by the accelerator's own count; 0 on a CPU, like the next three
    peak_bytes: int = 0
    cached_bytes: int = 0  # reserved by the allocator, and unused
    foreign_bytes: int = 0  # other processes, and the driver's context
    requested_bytes: int = 0  # by the allocation that failed
    growth_bytes: int = 0  # in each of the latest backward passes
    checkpointed_share: float | None = None  # of the activations, if the whole graph could be read
    is_evaluating: bool = False  # a model in eval mode is building a graph
    is_in_optimizer: bool = False
    steps_on_copies: bool = False  # as torch's `foreach` optimizers do
    has_cross_entropy: bool = False  # torch's own, which `run --memory` can take in pieces
    has_budget: bool = False  # `run --memory` is in use already

    def total(self, *kinds: str) -> int:
        return sum(holder.bytes for holder in self.holders if not kinds or holder.kind in kinds)

    def by_kind(self) -> list[tuple[str, int]]:
        found = [(words, self.total(kind)) for kind, words in KINDS.items() if self.total(kind)]
        return sorted(found, key=lambda pair: -pair[1])

    def __str__(self) -> str:
        parts = ", ".join(f"{words} {size(held)}" for words, held in self.by_kind())
        return f"{size(self.total())} on {self.device}: {parts}"

    def fix(self) -> str:
        """The cheapest change that frees what was asked for and a tenth of the rest; else the one that frees most."""
        fixes = [(freed, words) for freed, words in self._fixes() if freed > 0]
        needed = max(self.requested_bytes, self.total() // 10)
        if enough := next((fix for fix in fixes if fix[0] >= needed), None):
            return f"{enough[1]}; that frees about {size(enough[0])}"
        if not fixes or max(fixes)[0] < self.requested_bytes // 4:
            return "make the tensor that this line asks for smaller: nothing that is held compares with it"
        return f"{max(fixes)[1]}; that frees about {size(max(fixes)[0])}, which alone may not be enough"

    def _fixes(self) -> Iterator[tuple[int, str]]:
        """Those that change no result come first."""
        for holder in self.holders:
            if holder.kind == "collected":
                keep = "a number or a summary" if self.device == "cpu" else "`.item()` or `.detach().cpu()`"
                yield holder.bytes, f"put {keep} into `{holder.name}`, not the tensors and their graphs"
        if self.is_evaluating:
            yield (
                self.total("activations"),
                "if no backward follows this call, run it under `torch.no_grad()`",
            )
        if self.steps_on_copies:
            yield self.total("gradients"), "give the optimizer `fused=True`, so that its step needs no copies"
        yield self.cached_bytes, "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True against fragments"
        blocks = [holder for holder in self.holders if holder.kind == "activations" and holder.count > 2]
        # If one more tensor like the logits was asked for, pieces spare that one.
        at_loss = self.requested_bytes * (self.requested_bytes <= 2 * self.total("logits"))
        gains = {
            "checkpoints the blocks": sum(one.bytes * (one.count - 2) // one.count for one in blocks),
            "takes the loss in pieces": self.has_cross_entropy * max(self.total("logits") // 2, at_loss),
            "offloads the blocks' inputs": self.total("inputs") * (self.device != "cpu"),
        }
        most = max(gains, key=gains.__getitem__)
        if not self.has_budget:
            yield sum(gains.values()), f"start the script with `rematch run --memory auto`, which {most}"
        yield self.total(*_GROWS_WITH_THE_BATCH) // 2, "halve the micro-batch, and accumulate gradients"
        state = max(self.total("optimizer"), 2 * self.total("gradients") * self.is_in_optimizer)
        yield state * 3 // 4, "use an optimizer with less state, such as 8-bit AdamW or Adafactor"
        yield (
            self.total("weights", "gradients", "optimizer") // 2,
            "shard the model over more devices, or train adapters on frozen 16-bit weights",
        )
