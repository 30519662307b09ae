"""What a step holds and recomputes under any choice of checkpointing, worked out from a step without any.

This follows non-reentrant `torch.utils.checkpoint`. A checkpointed call holds its inputs and the results
that its policy keeps. It runs again when the backward first needs something that it saved, and stops as soon
as it has made the last such tensor.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

import torch

from rematch.planner.machine.hardware import Hardware
from rematch.planner.measure.curves import Curve, curve
from rematch.planner.measure.step import ModuleRun, RecordedStep
from rematch.planner.measure.tape import Buffer, Save, Span
from rematch.planner.records import MemoryKind
from rematch.state.kinds.copies import LARGEST_GUESS

# For one block: the modules that are checkpointed, "" being the block itself, and the results that each keeps.
Choice = tuple[tuple[str, frozenset[str]], ...]
KEEP_ALL: Choice = ()
RECOMPUTE_ALL: Choice = (("", frozenset()),)


class Cost(NamedTuple):
    """What checkpointing adds to one micro-batch."""

    seconds: float = 0.0  # on the device, and on the link to main memory
    flops: float = 0.0
    launching: float = 0.0  # the host's seconds
    offloaded: int = 0  # bytes of inputs that go to main memory and back


class Keepable(NamedTuple):
    """The result of an op, and what keeping it spares the recomputation."""

    buffers: list[Buffer]
    seconds: float
    flops: float


class Replay:
    """The recomputation of one run of a module. `keep` is always a set of names from `keepable`."""

    def __init__(
        self, call: ModuleRun, step: RecordedStep, hardware: Hardware, shared: Set[Buffer], offloads: bool
    ) -> None:
        """`offloads`: its inputs are copied to main memory. Those that blocks share stay on the device too."""
        offloaded = set(call.inputs) - shared if offloads else set()
        assert call.recompute is not None
        self.call, self.tick, self.done = call, call.recompute, call.done
        self.stop = max(save.tick for save in call.saves)
        self.ops = step.tape.ops[call.start : self.stop]
        self.buffers = [buffer for buffer in call.born if buffer.birth < self.stop]
        self.scratch = [(at, at + 1, op.scratch) for at, op in enumerate(self.ops) if op.scratch]
        self.spared: set[Save] = set()  # holds that checkpointing does away with
        self.needed: dict[Buffer, int] = {}  # what it makes again for them, and until when that is held
        for save in call.saves:
            if save.buffer and save.buffer.birth >= call.start:
                self.spared.add(save)
                if save.release > self.tick:
                    self.needed[save.buffer] = max(save.release, self.needed.get(save.buffer, 0))
            elif save.buffer in offloaded:
                self.spared.add(save)
        self.inspected = {save.buffer for save in self.spared if save.buffer and step.loop.is_checked}
        copied = (buffer.size for buffer in call.constants if buffer.size <= LARGEST_GUESS)
        self.copied = sum(copied) if step.loop.is_checked else 0
        self.inputs = [buffer for buffer in call.inputs if buffer not in offloaded]
        self.offloaded = sum(buffer.size for buffer in set(call.inputs)) if offloads else 0
        # Every checkpoint saves the CPU generator's state, which counts only if the device is the CPU.
        self.random_state = 0 if hardware.cuda else torch.get_rng_state().nbytes

        # Python sees each saved tensor three times, and under a policy each op of both passes.
        python = hardware.region_seconds + hardware.hook_seconds * 3 * len(call.saves)
        self.seconds = sum(map(hardware.seconds, self.ops)) + python + 2 * self.offloaded / hardware.host_link
        self.launching = hardware.host_seconds(self.ops)
        self.policy_seconds = hardware.hook_seconds * (call.end + self.stop - 2 * call.start)
        self.flops = sum(op.flops for op in self.ops)

        results = defaultdict(list)
        for buffer in self.buffers:
            results[buffer.birth].append(buffer)
        seen: Counter[str] = Counter()
        self.keepable: dict[str, Keepable] = {}
        for tick, op in enumerate(self.ops, call.start):
            if op.family:
                numbered = op.family not in step.unnumbered
                if numbered and not op.random and not any(buffer.rewritten for buffer in results[tick]):
                    name = f"{op.family}.{seen[op.family]}"
                    self.keepable[name] = Keepable(results[tick], hardware.seconds(op), op.flops)
                seen[op.family] += 1

    def kept(self, keep: frozenset[str]) -> set[Buffer]:
        return {buffer for name in keep for buffer in self.keepable[name].buffers}

    def holds(self, keep: frozenset[str]) -> list[tuple[Buffer, int]]:
        return [(buffer, self.done) for buffer in self.inputs] + [(b, self.tick) for b in self.kept(keep)]

    def cost(self, keep: frozenset[str]) -> Cost:
        kept = [self.keepable[name] for name in sorted(keep)]
        seconds = (
            self.seconds - sum(keepable.seconds for keepable in kept) + (self.policy_seconds if keep else 0)
        )
        flops = self.flops - sum(keepable.flops for keepable in kept)
        # A policy sees each op of both passes, which is taken to cost the host as much as launching it.
        return Cost(max(seconds, 0.0), max(flops, 0.0), self.launching * (3 if keep else 1), self.offloaded)

    def spans(self, keep: frozenset[str]) -> list[Span]:
        """The recomputation takes one tick, which is charged its peak. What it rebuilds is held after that."""
        kept, start, state = self.kept(keep), self.call.start, self.random_state
        inner = list(self.scratch)
        for buffer in self.buffers:
            death = self.stop + 1 if buffer in self.needed else buffer.death
            inner.append((0 if buffer in kept else buffer.birth - start, death - start, buffer.size))
        peak = int(curve(inner, self.stop - start + 1).max())
        made = [(self.tick + 1, until, buffer.size) for buffer, until in self.needed.items()]
        fetched = (self.tick, max(self.done, self.tick + 1), self.offloaded)
        end = self.call.end
        made += [(buffer.death, end, buffer.size) for buffer in self.inspected - kept if buffer.death < end]
        return [
            (self.tick, self.tick + 1, peak + state),
            *made,
            (start, self.done, state + self.copied),
            fetched,
        ]


class Activations:
    """The memory of the step's own tensors under any choices, which are indexed by block.

    A buffer lives until its last holder lets go: Python, autograd or a checkpoint. A choice changes only the last
    two, and never the ticks, so the curves of different choices can be compared and subtracted.
    """

    def __init__(self, step: RecordedStep, hardware: Hardware, offloads: bool = False) -> None:
        self.step, self.ticks = step, step.tape.now
        shared = self.shared_inputs().keys()
        calls: list[dict[str, list[ModuleRun]]] = [defaultdict(list) for _ in step.written_buffers]
        self._saves: list[list[Save]] = [[] for _ in calls]
        for call in step.calls:
            self._saves[call.block] += call.saves
            for run in call, *call.parts:
                calls[call.block][run.path].append(run)
        # For each block, the modules that can be checkpointed.
        self.replays = [
            {
                path: [
                    Replay(call, step, hardware, shared, offloads)
                    for call in item
                    if call.recompute is not None
                ]
                for path, item in block.items()
                if any(call.recompute for call in item) and not any(map(_loses_its_input, item))
            }
            for block in calls
        ]
        self._floor = {
            buffer: buffer.death for buffer in step.tape.buffers
        }  # the earliest death under any choice
        _extend(self._floor, [(save.buffer, save.release) for save in step.saves if save.buffer])
        self._unplanned = self._ends([KEEP_ALL] * len(calls))
        self._scratch = [(at, at + 1, op.scratch) for at, op in enumerate(step.tape.ops) if op.scratch]

    def by_kind(self, choices: Sequence[Choice]) -> dict[MemoryKind, Curve]:
        calls = self.step.calls
        head_start = max((call.end for call in calls), default=self.ticks)
        head_end = min((call.backward for call in calls if call.backward), default=self.ticks)
        spans: dict[MemoryKind, list[Span]] = defaultdict(list, {"workspace": self._scratch})
        kind: MemoryKind
        for buffer, end in self._ends(choices).items():
            in_head = head_start <= buffer.birth < head_end
            kind = "gradients" if buffer in self.step.gradients else "logits" if in_head else "activations"
            spans[kind].append((buffer.birth, end, buffer.size))
        for replay, keep in self._replayed(enumerate(choices)):
            spans["recomputation"] += replay.spans(keep)
        return {kind: curve(item, self.ticks) for kind, item in spans.items()}

    def cost(self, choices: Iterable[tuple[int, Choice]]) -> Cost:
        costs = [replay.cost(keep) for replay, keep in self._replayed(choices)]
        return Cost(*map(sum, zip(Cost(), *costs, strict=True)))

    def retained(self, block: int, choice: Choice) -> int:
        """Bytes that the block holds between its forward and its backward."""
        return sum(each.size for each in {buffer for buffer, _ in self._holds(block, choice)})

    def shared_inputs(self) -> dict[Buffer, int]:
        """Inputs of several blocks, such as a mask, and how long checkpointing could hold each."""
        holders = defaultdict(list)
        for call in self.step.calls:
            for buffer in set(call.inputs):
                holders[buffer].append(call.done)
        return {buffer: max(ends) for buffer, ends in holders.items() if len(ends) > 1}

    def held_longer(self, ends: dict[Buffer, int]) -> Curve:
        return curve(
            [(self._unplanned[buffer], end, buffer.size) for buffer, end in ends.items()], self.ticks
        )

    def change(self, block: int, choice: Choice, shared: dict[Buffer, int]) -> Curve:
        """What this choice for one block adds at each tick, leaving out the `shared` inputs."""
        holds = self._holds(block, choice)
        ends = {buffer: self._unplanned[buffer] for buffer, _ in holds}
        for save in self._saves[block]:
            # Where a later holder decides how long a buffer lives, this block changes nothing.
            if save.buffer and save.release == self._unplanned[save.buffer]:
                ends[save.buffer] = self._floor[save.buffer]
        _extend(ends, holds)
        spans = [span for replay, keep in self._replayed([(block, choice)]) for span in replay.spans(keep)]
        for buffer, end in ends.items():
            before = self._unplanned[buffer]
            if end != before and buffer not in shared:
                spans.append((before, end, buffer.size) if end > before else (end, before, -buffer.size))
        return curve(spans, self.ticks)

    def _replayed(self, choices: Iterable[tuple[int, Choice]]) -> list[tuple[Replay, frozenset[str]]]:
        return [
            (replay, keep)
            for block, choice in choices
            for path, keep in choice
            for replay in self.replays[block][path]
        ]

    def _holds(self, block: int, choice: Choice) -> list[tuple[Buffer, int]]:
        holds, spared = [], set()
        for replay, keep in self._replayed([(block, choice)]):
            holds += replay.holds(keep)
            spared |= replay.spared
        return holds + [(s.buffer, s.release) for s in self._saves[block] if s.buffer and s not in spared]

    def _ends(self, choices: Sequence[Choice]) -> dict[Buffer, int]:
        ends = dict(self._floor)
        for block, choice in enumerate(choices):
            _extend(ends, self._holds(block, choice))
        return ends


def _extend(ends: dict[Buffer, int], holds: list[tuple[Buffer, int]]) -> None:
    for buffer, end in holds:
        ends[buffer] = max(ends[buffer], end)


def _loses_its_input(call: ModuleRun) -> bool:
    """A call cannot be run again once its input has been changed in place, as by `x += layer(x)`."""
    return any(buffer.rewritten > call.start for buffer in call.inputs)
