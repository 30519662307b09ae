"""Checkpointing for the blocks of a script that has none.

The script is right as it is, so each block's first call is a trial. All that it saves is kept, it is recomputed at
once, and only if that matches are its tensors dropped. A block that fails is never checkpointed again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from rematch._torch import checkpointing, devices, modules
from rematch._torch.blocks import find_blocks
from rematch._torch.tensors import is_zero3
from rematch._torch.wrappers import unwrap
from rematch.budget.holding import KeptCall
from rematch.diagnosis.describe.naming import module_path
from rematch.diagnosis.reporter import Reporter
from rematch.engines.base import Policy, Stop
from rematch.policies import active
from rematch.policies.short_path import Run
from rematch.recompute.writes import undo
from rematch.report.finding import Finding

_scripts_policy: list[Policy] = []  # for the script's own regions inside a block


class _StopsOnly(Reporter):
    """What rematch repairs in its own checkpoints is no fault of the script's, and is not told."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.is_trial = reporter, False

    def fault(self, finding: Finding, error: Exception) -> None:
        self.reporter.fault(finding, error)

    def stopped(self, finding: Finding, is_raised: bool) -> None:
        if not self.is_trial:
            finding.notes.append(
                "the script does not checkpoint this block: `--memory` does, to stay in its budget"
            )
            self.reporter.stopped(finding, is_raised)

    def resumed(self, is_uninstalled: bool) -> None:
        self.reporter.resumed(is_uninstalled)


class AddedCheckpoints:
    """It leaves nothing on a module between calls, so the model still copies, compiles and pickles as it did."""

    def __init__(self, scripts: Run, tell: Callable[[str, str], None]) -> None:
        self._reporter, self._tell = _StopsOnly(scripts.reporter), tell
        self.policy = Run(scripts.check_rate, self._reporter)
        self.policy.examiner.judge.undoes_all = True
        self.blocks: dict[int, weakref.ref[nn.Module]] = {}
        self.trial: list[KeptCall] | None = None  # during a trial, the calls that begin
        self._passed: set[int] = set()
        self._scripts = scripts

    def find(self, model: nn.Module) -> None:
        if any(map(is_zero3, model.parameters())):
            self._tell("zero3", "adds no checkpoints under ZeRO-3, which must see its modules in one order")
            return
        for block in map(unwrap, find_blocks(model, None).values()):
            if not (modules.is_compiled(block) or modules.is_scripted(type(block))):
                self.blocks.setdefault(id(block), weakref.ref(block, partial(self._forget, id(block))))

    def _forget(self, key: int, _: object = None) -> None:
        self.blocks.pop(key, None)
        self._passed.discard(key)

    def call(
        self, block: nn.Module, stock_call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Only `forward` is checkpointed, so that FSDP's hooks and the script's run once."""
        _scripts_policy[:] = [self._scripts]  # A process may have made other budgets since this one.
        scope = vars(block)
        own = {"forward": scope["forward"]} if "forward" in scope else {}

        def put_back() -> None:
            scope.pop("forward", None)
            scope.update(own)

        def forward(*args: Any, **kwargs: Any) -> Any:
            put_back()
            # torch finds the device whose random state it must replay among the positional arguments alone.
            names = tuple(name for name, value in kwargs.items() if isinstance(value, Tensor))
            others = {name: value for name, value in kwargs.items() if name not in names}
            function = partial(_forward, block.forward, names, **others)
            values = (*args, *(kwargs[name] for name in names))
            return (
                self._checkpoint(function, values)
                if id(block) in self._passed
                else self._try(block, function, values)
            )

        scope["forward"] = forward
        try:
            return stock_call(block, *args, **kwargs)
        finally:
            if scope.get("forward") is forward:
                put_back()

    def _checkpoint(self, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        with active.using(self.policy):
            return checkpointing.checkpoint(function, *values, use_reentrant=False)

    def _try(self, block: nn.Module, function: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        calls, rewind = list[KeptCall](), devices.generator_rewinder()
        self.trial, self._reporter.is_trial = calls, True
        try:
            try:
                output = self._checkpoint(function, values)
            except RuntimeError as error:
                checkpointing.end_failed_forward(error)
                if devices.is_out_of_memory(error) or not calls:
                    raise
                obstacle = "its forward raises inside a checkpoint"
            else:
                if not (obstacle := self._obstacle(calls, values)):
                    self._passed.add(id(block))
                    calls[0].unpin_and_evict()
                    return output
                if len(calls) != 1 or calls[0].is_kept:
                    self._refuse(block, obstacle, calls)
                    return output
        finally:
            self.trial, self._reporter.is_trial = None, False
        # That forward has left nothing for backward, so it is taken back and runs again as the script has it.
        undo(calls[0].region.state.changes())
        rewind()
        self._refuse(block, obstacle, calls[:1])
        return function(*values)

    def _refuse(self, block: nn.Module, obstacle: str, calls: list[KeptCall]) -> None:
        self._forget(id(block))
        if calls:
            calls[0].leave_out_of_summary()
        if len(calls) < 2:  # More are the script's own checkpoints, which need no remark.
            self._tell(f"added {type(block)}", f"adds no checkpoint to `{module_path(block)}`: {obstacle}")

    def _obstacle(self, calls: list[KeptCall], values: tuple[Any, ...]) -> str:
        if len(calls) != 1:
            return (
                "the script checkpoints inside it"
                if calls
                else "its inputs hold no tensor that rematch can measure"
            )
        region = calls[0].region
        if calls[0].was_unpacked:
            return "its forward runs a backward pass"
        if region.state.consumables:
            return "it reaches an iterator, which a recomputation could move on"
        inputs = set(map(id, values))
        if any(
            change.restore is None or (change.in_tensor and id(change.now) in inputs)
            for change in region.state.changes()
        ):
            return "it overwrites an input or a large tensor"
        # The trial needs room for the forward's tensors, its own, and scratch.
        if not calls[0].room.could_hold(3 * calls[0].bytes):
            calls[0].unpin_and_evict()
        outcome = self.policy.recompute(region, calls[0].frame.as_inputs(list(values)))
        if outcome is None:
            return "rematch could not check it"
        if isinstance(outcome, Stop):
            is_full = devices.is_out_of_memory(outcome.error)
            return "memory ran out in its trial" if is_full else "its recomputation differs from its forward"
        outcome.release()
        region.site.backwards = 0  # The trial was no backward pass, and must not shorten the first checks.
        return ""


def _forward(forward: Callable[..., Any], names: tuple[str, ...], /, *values: Any, **others: Any) -> Any:
    """The last of `values` are the keywords in `names`."""
    count = len(values) - len(names)
    with active.using(_scripts_policy[0]):
        return forward(*values[:count], **dict(zip(names, values[count:], strict=True)), **others)
