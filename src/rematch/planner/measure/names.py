"""The user's names for the results that a plan may keep, such as `q_proj`."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from rematch.planner.measure.step import RecordedStep

_KINDS = {"attention": "attention", "convolution": "convolution"}  # every other family is a product
_ADAPTERS = ("lora_A", "lora_B")


class ResultNames:
    """Fills `step.result_names`. It leaves its hooks on the model, so attach it only to a model that is `lent`."""

    def __init__(self, step: RecordedStep) -> None:
        self._step = step
        self._starts: list[int] = []

    def attach(self, block: nn.Module) -> None:
        modules = dict(block.named_modules())
        for path, name in _short_names(list(modules)).items():
            module = modules[path]
            if not isinstance(
                module, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule
            ):  # the last takes no hooks
                is_layer = next(module.children(), None) is None and bool(path)
                module.register_forward_pre_hook(self._begin)
                module.register_forward_hook(self._ender(name, is_layer), always_call=True)

    def _begin(self, *_: Any) -> None:
        self._starts.append(self._step.tape.now)

    def _ender(self, name: str, is_layer: bool) -> Any:
        def end(*_: Any) -> None:
            """Inner modules end first, so the ops that are still unnamed are this module's own."""
            ops, names = self._step.tape.ops, self._step.result_names
            ticks = range(self._starts.pop(), len(ops))
            own = {
                at: _KINDS.get(op.family, "product")
                for at in ticks
                if (op := ops[at]).family and at not in names
            }
            totals, seen = Counter(own.values()), Counter[str]()
            for tick, kind in own.items():
                seen[kind] += 1
                what = f"{kind} {seen[kind]}" if totals[kind] > 1 else kind
                names[tick] = name if is_layer and len(own) == 1 else f"{name}'s {what}" if name else what

        return end


def _short_names(paths: list[str]) -> dict[str, str]:
    """Each path's shortest ending that is no other's and begins with a name of the user's, not peft's."""
    plain = {path: tuple(_plain(path.split("."))) for path in paths}
    endings = Counter(parts[at:] for parts in set(plain.values()) for at in range(len(parts)))

    def short(parts: tuple[str, ...]) -> str:
        for at in reversed(range(len(parts))):
            if endings[parts[at:]] == 1 and not parts[at].isdigit() and parts[at] not in _ADAPTERS:
                return ".".join(parts[at:])
        return ".".join(parts)

    return {path: short(parts) for path, parts in plain.items()}


def _plain(parts: list[str]) -> list[str]:
    """`q_proj.base_layer` is `q_proj`, and `q_proj.lora_A.default` is `q_proj.lora_A`."""
    pairs = zip(["", *parts], parts, strict=False)
    return [
        part
        for before, part in pairs
        if part != "base_layer" and not (before in _ADAPTERS and part == "default")
    ]
