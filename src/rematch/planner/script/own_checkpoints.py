"""A script's own checkpointing: finding it, and leaving out what a plan replaces."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch import nn

from rematch._torch.compiler import is_compiling
from rematch._torch.following import skip_checkpoints
from rematch._torch.modules import children
from rematch._torch.wrappers import is_checkpoint_wrapper, unwrap
from rematch.planner import checkpointing


class OwnCheckpoints:
    """Turns the script's calls of `checkpoint` around or inside the blocks into plain calls.

    Any other call stays, such as one around a chunk of the loss: no plan can take its place. What a closure
    runs is known only once it has run. While `probing` its first call is plain; otherwise that one call is
    checkpointed as the script asked, which needs no more memory than the plan.
    """

    def __init__(self, blocks: Iterable[nn.Module], probing: bool) -> None:
        self.blocks, self.probing = set(blocks), probing
        self.whole: set[nn.Module] = set()  # the blocks that the script recomputes whole
        self.partly: set[nn.Module] = set()
        self.has_calls = False  # whether it calls `checkpoint` itself for any of them
        self._owners = {module: block for block in self.blocks for module in block.modules()}
        self._replaced: set[Any] = set()  # as `_code_of` names functions
        # A recomputation must repeat its forward, so calls inside a kept call stay until the step is over.
        self._nested: set[Any] = set()
        self._open: list[Any] = []

    def install(self, undo: ExitStack) -> None:
        for block in self.blocks:
            undo.callback(block.register_forward_pre_hook(self._on_block).remove)
        skip_checkpoints(undo, self._around)

    def switch_off(self, model: nn.Module) -> None:
        """Turn off the checkpointing of transformers and diffusers."""
        for module in model.modules():
            if vars(module).get("gradient_checkpointing") is True:
                vars(module)["gradient_checkpointing"] = False
                if not module.training:  # They checkpoint only in training mode.
                    continue
                self.whole |= self.blocks & {module}
                lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
                # Layers without a flag of their own follow that of the module that lists them.
                self.whole |= {
                    layer
                    for item in lists
                    for layer in item
                    if layer in self.blocks and not hasattr(layer, "gradient_checkpointing")
                }

    def note(self, checkpointed: Iterable[nn.Module]) -> None:
        """Modules that the script checkpoints in a way that was taken out."""
        for module in checkpointed:
            self.whole |= self.blocks & set(module.modules())
            if module in self._owners and module not in self.blocks:
                self.partly.add(self._owners[module])

    def end_step(self) -> None:
        self._nested.clear()

    def __deepcopy__(self, memo: Any) -> "OwnCheckpoints":
        return self  # A copy of the model copies its hooks.

    def __reduce__(self) -> Any:
        return OwnCheckpoints, ((), False)  # A pickled model needs nothing of this.

    def _on_block(self, block: nn.Module, args: Any) -> None:
        if not is_compiling() and self._open and block in self.blocks:
            self._replaced.update(self._open)
            self.whole.add(block)
            self.has_calls = True

    @contextmanager
    def _around(self, function: Any) -> Iterator[bool]:
        while isinstance(function, functools.partial):
            function = function.func
        code = _code_of(function)
        if getattr(code, "co_filename", None) == checkpointing.__file__:
            yield False
        elif self._is_in_a_block(function):
            self._replaced.add(code)
            self.has_calls = True
            yield True
        else:
            if self._open and code not in self._replaced and not self.probing:
                self._nested.add(code)
            self._open.append(code)
            try:
                yield self.probing or (code in self._replaced and code not in self._nested)
            finally:
                self._open.pop()

    def _is_in_a_block(self, function: Any) -> bool:
        owner = getattr(function, "__self__", function)
        if isinstance(owner, nn.Module) and (block := self._owners.get(unwrap(owner))) is not None:
            (self.whole if unwrap(owner) is block else self.partly).add(block)
            return True
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name == "forward":
                caller = frame.f_locals.get("self")
                if isinstance(caller, nn.Module) and caller in self._owners:
                    self.partly.add(self._owners[caller])
                    return True
        return False


def remove_wrappers(model: nn.Module) -> set[nn.Module]:
    """Take torch's wrappers out of `model`, and return the modules that were in a checkpoint wrapper."""
    held = {unwrap(module) for module in model.modules() if is_checkpoint_wrapper(module)}
    for module in list(model.modules()):
        for name, child in list(children(module).items()):
            if child is not None and unwrap(module) is module:
                children(module)[name] = unwrap(child)
    return held


def _code_of(function: Any) -> Any:
    """What the calls from one place in the script have in common."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, nn.Module) and function == owner.__call__:
        return type(owner)
    return getattr(function, "__code__", type(function))
