"""Experiments on one region: recompute it with some of the forward's state put back, and compare."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from rematch._torch import compiler, engine
from rematch.diagnosis.op_trace import Communicates, Trace
from rematch.recompute import saved
from rematch.recompute.region import Attempt, Recipe, Region
from rematch.recompute.saved import Difference, Level, Recorder, Saved
from rematch.state.capture import Handed, State
from rematch.state.change import Change


class Lab:
    def __init__(self, region: Region, args: Sequence[Any]) -> None:
        self.region, self.args = region, args
        self.expected: list[Saved] = region.expected or []
        self.everything, self.present = region.state.survey()
        self.changes = [change for change in self.everything if change.restore is not None]
        self.tolerated = Level.ROUNDING
        self._communicated = False
        self._refused: set[bool] = set()
        self._scouted: set[bool] = set()
        self._sees_present = not self.changes

    def groups(self, changes: Sequence[Change] | None = None) -> dict[Hashable, list[Change]]:
        found: dict[Hashable, list[Change]] = {}
        for change in self.changes if changes is None else changes:
            found.setdefault(change.path.group, []).append(change)
        return found

    def run(
        self, recipe: Recipe, around: Callable[[Attempt], Any] | None = None, all_early: bool = False
    ) -> Attempt:
        """One recomputation, with its saved tensors still held, compared with the forward."""
        is_whole = len(recipe.restore) == len(self.changes)
        if not (is_whole or self._sees_present):
            # A pass that is not fully restored reaches objects that the forward never saw.
            now = State(Handed(self.region.call, list(self.args)), True, self.region.site.streams)
            self.present += [part for part in now.survey()[1] if part is not now.streams]
            self._sees_present = True
        recorder = Recorder(self.region.located or not is_whole, all_early=all_early)
        attempt = self.region.attempt(self.args, self.present, recipe, recorder, around)
        self._communicated |= attempt.communicated
        if isinstance(attempt.error, Communicates):
            self._refused.add(recipe.to_end)
        if attempt.error is not None:
            attempt.difference = Difference(Level.ERROR, [len(attempt.saved)])
        elif self.expected:
            attempt.difference = self.compare(self.expected, attempt, recipe)
        return attempt

    def compare(self, expected: list[Saved], attempt: Attempt, recipe: Recipe) -> Difference:
        ignored = self.region.site.uninitialised.get(len(expected), ())
        cut_short = not recipe.to_end and self.region.call.stops_after is not None
        return saved.compare(expected, attempt.saved, ignored, cut_short)

    def may_experiment(self, to_end: bool = False, scout: bool = True) -> bool:
        """False if another recomputation could issue a collective that the other ranks do not.

        A scout runs the restored pass once and is stopped short of any collective. Without one, the
        answer holds for repeating the passes that have been run.
        """
        if self._communicated:
            return False
        if not scout:
            return True
        if engine.is_distributed() and to_end not in self._scouted:
            self._scouted.add(to_end)
            if self.can_trace:
                self.run(self.plain(Recipe(self.changes, to_end)), Trace(detailed=False).watching).release()
            elif self.region.site.communicates:
                self._refused.add(to_end)
        return to_end not in self._refused

    @property
    def can_trace(self) -> bool:
        return compiler.CAN_RUN_EAGERLY or not self.region.state.compiled

    def plain(self, recipe: Recipe) -> Recipe:
        """`recipe` without selective checkpointing, whose kept results would hide ops."""
        return replace(recipe, context=nullcontext) if self.region.call.selective else recipe

    def matches(self, recipe: Recipe) -> bool:
        return self.run(recipe).release().difference.level <= self.tolerated

    def trace(self, recipe: Recipe, trace: Trace | None = None) -> Trace:
        trace = trace or Trace()
        if self.can_trace and self.may_experiment(recipe.to_end):
            self.run(recipe if recipe.context else self.plain(recipe), trace.watching).release()
        return trace

    def smallest(self, recipe: Recipe) -> Recipe:
        """Leave out one suspect at a time from a recipe that works, and keep those that it needs."""
        for group in self.groups(recipe.restore):
            without = replace(recipe, restore=[c for c in recipe.restore if c.path.group != group])
            if self.matches(without):
                recipe = without
        return recipe

    def needed(self, recipe: Recipe, suspects: list[Change]) -> Change:
        """One of a group's many places that the match really depends on, found by bisection."""
        others = [change for change in recipe.restore if change not in suspects]
        low, high = 0, len(suspects)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (
                (low, middle)
                if self.matches(replace(recipe, restore=others + suspects[:middle]))
                else (middle, high)
            )
        return suspects[high - 1]

    def learn_uninitialised(self) -> bool:
        """Find the saved tensors that hold memory which the region never wrote. Return whether any is new."""
        if not (self.can_trace and self.may_experiment(to_end=True)):
            return False
        recipe, first = self.plain(Recipe(self.changes, to_end=True)), Trace(detailed=False)
        zeros = self.run(recipe, first.watching).release().saved
        if not first.allocates or len(zeros) != len(self.expected):
            return False

        def differing(fill: int) -> set[int]:
            other = self.run(recipe, Trace(detailed=False, fill=fill).watching).release()
            return saved.all_differing(zeros, other.saved)

        found = differing(1) - differing(0)
        known = self.region.site.uninitialised.setdefault(len(self.expected), set())
        is_new = not found <= known
        known |= found
        return is_new
