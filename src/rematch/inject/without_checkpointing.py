"""One process of `explain`'s second run: the script's checkpointing is off, and no write outlives the command."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from rematch._support import processes
from rematch._support.origin import error_key
from rematch._support.patching import after_import, replace
from rematch._support.session import ANSWER, Session
from rematch.sandbox.inside import enter_sandbox

# What changes a model when checkpointing is turned on. Each of these now returns its first argument as it is.
_SWITCHES = {
    "transformers.modeling_utils": [
        "PreTrainedModel.gradient_checkpointing_enable",
        "PreTrainedModel.activation_checkpointing_enable",
    ],
    "diffusers.models.modeling_utils": ["ModelMixin.enable_gradient_checkpointing"],
    "fairscale.nn.checkpoint.checkpoint_activations": ["checkpoint_wrapper"],
}


def start(session: Session, forever: ExitStack) -> None:
    """The first process that fails, or gets through `session.steps` optimizer steps, leaves the answer."""

    def answer(**message: Any) -> Any:
        session.leave(ANSWER, message)
        processes.wait_to_be_ended(session.folder, session.launcher)

    def switch_off(module: str, paths: Sequence[str]) -> None:
        for path in paths:
            *owners, name = path.split(".")
            owner = functools.reduce(getattr, owners, sys.modules[module])
            if hasattr(owner, name):
                replace(forever, owner, name, lambda *args, **kwargs: (*args, *kwargs.values())[0])

    def follow() -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from rematch._torch.following import WRAPPING_FUNCTIONS, skip_checkpoints

        def after_step(optimizer: Any, *_: object) -> None:
            steps[id(optimizer)] = steps.get(id(optimizer), 0) + 1
            if steps[id(optimizer)] >= (session.steps or 0):
                answer(error="")

        steps: dict[int, int] = {}
        skip_checkpoints(forever, lambda _: nullcontext(True))
        register_optimizer_step_post_hook(after_step)
        for module, paths in WRAPPING_FUNCTIONS.items():
            after_import(forever, module, functools.partial(switch_off, module, paths))

    enter_sandbox(forever, session.folder, lambda reason: answer(error=str(reason)))
    os.environ["WANDB_MODE"] = "disabled"  # No second run is to appear in the user's tracker.
    sys.excepthook = lambda _, error, __: answer(error=error_key(error))
    after_import(forever, "torch", follow)
    for module, paths in _SWITCHES.items():
        after_import(forever, module, functools.partial(switch_off, module, paths))
