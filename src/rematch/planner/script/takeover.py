"""`rematch run --plan`: putting a plan into the model that a script trains."""

import atexit
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, combinations
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from rematch._support import processes
from rematch._support.patching import replace
from rematch._support.session import Session
from rematch._torch.compiler import is_dynamo_tracing
from rematch._torch.modules import class_name
from rematch._torch.wrappers import plain_modules, unwrap
from rematch.planner.checkpointing import put_into
from rematch.planner.model import identity
from rematch.planner.result import Plan
from rematch.planner.script.models import Together, holding, is_trained, live_roots
from rematch.planner.script.own_checkpoints import OwnCheckpoints
from rematch.state.search import bounds, cache

_APPLIED = "plan applied"


class Takeover:
    """Applies the plan once: when an optimizer is made for a model that it fits, else at the first training forward.

    If none fits by the first backward, the process ends there. Its search leaves no patch behind.
    """

    def __init__(self, session: Session, forever: ExitStack) -> None:
        assert session.plan is not None
        self.session, self.forever, self.file = session, forever, os.path.basename(session.plan)
        self.plan = Plan.load(session.plan)
        self.searching, self.is_applied = ExitStack(), False
        self.is_busy = False  # inside a module's call
        self.unfit: nn.Module | None = None  # the last model that ran and does not fit

    def install(self) -> None:
        stock_init, stock_call = torch.optim.Optimizer.__init__, nn.Module.__call__
        stock_backward = torch.autograd.backward

        @functools.wraps(stock_init)
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            stock_init(optimizer, *args, **kwargs)
            parameters = [item for group in optimizer.param_groups for item in group["params"]]
            self._apply_to_one_of(holding(live_roots(), parameters))

        def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_tracing() or self.is_applied or self.is_busy:
                return stock_call(module, *args, **kwargs)
            if torch.is_grad_enabled() and is_trained(module):
                self._before_forward(module)
            self.is_busy = True
            try:
                return stock_call(module, *args, **kwargs)
            finally:
                self.is_busy = False

        def backward(*args: Any, **kwargs: Any) -> None:
            # Not sooner: a script may try a model out before it freezes weights or adds adapters.
            if self.unfit is not None and not self._apply_to_one_of(live_roots()):
                self._refuse(self.unfit)
            stock_backward(*args, **kwargs)

        replace(self.searching, torch.autograd, "backward", backward)
        replace(self.searching, torch.optim.Optimizer, "__init__", __init__)
        replace(self.searching, nn.Module, "__call__", __call__)
        self.searching.callback(register_optimizer_step_post_hook(self._after_unplanned_step).remove)
        atexit.register(self._at_exit)

    def _before_forward(self, module: nn.Module) -> None:
        called = holding(live_roots(), module.parameters()) or [module]
        if not self._apply_to_one_of(called):
            self.unfit = called[0]

    def _after_unplanned_step(self, optimizer: Any, *_: object) -> None:
        """A step that was compiled whole has shown no forward."""
        if not is_dynamo_tracing() and self.session.claim("plan not applied"):
            _say(f"warning: an optimizer stepped, and {self.file} fits no model that it has met so far")

    def _apply_to_one_of(self, models: list[nn.Module]) -> bool:
        # The plan may be for a part, such as the transformers model inside a LightningModule.
        parts = (part for model in models for part in model.modules())
        model = next((part for part in chain(parts, self._together()) if self._fits(part)), None)
        if model is None or self.is_applied:
            return self.is_applied
        self.is_applied, self.unfit = True, None
        self.searching.close()
        modules, plan = dict(plain_modules(model)), self.plan
        own = OwnCheckpoints((modules[block.name] for block in plan.blocks), probing=False)
        own.switch_off(model)
        own.install(self.forever)
        _exclude_frozen_layers(model)
        try:
            guard = put_into(model, plan, for_command=True)
        except ValueError as error:
            self._end(str(error))

        def after_step(*_: object) -> None:
            if not is_dynamo_tracing():
                own.end_step()
                guard.watches_nesting = True

        self.forever.callback(register_optimizer_step_post_hook(after_step).remove)
        if self.session.claim(_APPLIED):
            count = sum(bool(block.recompute) for block in plan.blocks)
            _say(
                f"{self.file} checkpoints {count} of {len(plan.blocks)} blocks of {class_name(unwrap(model))}, "
                "in place of any checkpointing of the script's"
            )
        return True

    def _together(self) -> Iterator[nn.Module]:
        trained = list(filter(is_trained, live_roots()))[:8]
        for models in chain.from_iterable(combinations(trained, count) for count in (2, 3, 4)):
            yield Together(models)

    def _fits(self, module: nn.Module) -> bool:
        names = [block.name for block in self.plan.blocks]
        return identity.has_modules(module, names[-1:]) and not identity.mismatch(module, self.plan)

    def _refuse(self, model: nn.Module) -> NoReturn:
        names = [block.name for block in self.plan.blocks[:1]]  # A bare number would match any list.
        alike = (
            part for part in model.modules() if "." in "".join(names) and identity.has_modules(part, names)
        )
        self._end(f"{identity.mismatch(next(alike, model), self.plan)}, with `rematch plan SCRIPT`")

    def _end(self, reason: str) -> NoReturn:
        """An exception could be caught, or make the script save over a checkpoint on its way out."""
        print(f"rematch run: error: {self.file}: {reason}", file=sys.stderr)
        processes.flush_files()
        os._exit(2)

    def _at_exit(self) -> None:
        is_silent = not (self.session.is_claimed(_APPLIED) or hasattr(sys, "last_value"))
        if os.getpid() == self.session.launcher and is_silent:
            _say(f"warning: {self.file} was never applied: the script trained no model")


def _exclude_frozen_layers(model: nn.Module) -> None:
    """`run` copies a small frozen parameter, which may serve as a buffer. These do not, and no plan counts that."""
    for module in model.modules():
        if type(module) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
            for parameter in module.parameters(recurse=False):
                if not parameter.requires_grad:
                    bounds.exclude(parameter)
    cache.forget()


def _say(words: str) -> None:
    print(f"rematch: {words}", file=sys.stderr, flush=True)
