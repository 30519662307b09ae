"""What is planned: the model as the options change it, with its batch and its loss."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from rematch._torch.blocks import find_blocks
from rematch._torch.planning_fakes import is_wrapper_subclass
from rematch._torch.planning_modules import is_compiled, is_compiled_function
from rematch._torch.wrappers import unwrap
from rematch.planner.checkpointing import install
from rematch.planner.measure.driver import StepDriver
from rematch.planner.model import adapters, huggingface, images, layers, quantized, steps
from rematch.planner.model.fused import FusedLoss
from rematch.planner.model.lending import lent
from rematch.planner.model.refusals import refuse_unplannable
from rematch.planner.question.loop import Loop
from rematch.planner.question.request import Request

COMPILED = (
    "The model is compiled, and this prediction is of eager code. torch.compile fuses ops and chooses anew "
    "what to save, which usually lowers both memory and time."
)


@dataclass(frozen=True, eq=False)
class Given:
    """The user's own objects. Planning leaves them as they were."""

    model: nn.Module
    batch: Any = None
    loss: steps.Loss | None = None
    loop: Loop = field(default_factory=Loop)
    name: str | None = None  # of where the model came from
    saved_dtype: torch.dtype | None = (
        None  # of a config's checkpoint, in which frozen weights would be loaded
    )
    is_script: bool = False
    length_varies: bool = False  # another one can be had for another `seq_len`


class TooShort(ValueError):
    """A sample cannot be shorter than `least` tokens."""

    def __init__(self, message: str, least: int) -> None:
        super().__init__(message)
        self.least = least


@dataclass(frozen=True)
class Subject:
    """Valid only inside `prepared`. `model` is as the user will hold it, so its names are those of the plan."""

    given: Given
    model: nn.Module
    called: nn.Module  # what the loss gets: the same layers, without a wrapper that the user never saw
    blocks: dict[str, nn.Module]
    notes: tuple[str, ...]  # on what preparing it left out

    @property
    def length_varies(self) -> bool:
        """Whether `seq_len` decides the batch."""
        given = self.given
        return given.length_varies or steps.follows_length(self.model, given.batch)

    def driver(self, request: Request) -> StepDriver:
        hardware = request.hardware
        own = self.given.loss or steps.default_loss
        loss = FusedLoss(own) if request.loss and not isinstance(own, FusedLoss) else own
        make_batch = steps.batch_maker(self.model, self.given.batch, request.length)
        driver = functools.partial(
            StepDriver,
            self.model,
            self.blocks,
            loss=lambda _, batch: loss(self.called, batch),
            cuda=hardware.cuda,
            kernels=hardware.kernels,
            loop=self.given.loop,
        )
        return driver(self._with_images(make_batch, request, driver(make_batch)))

    def _with_images(self, text: steps.BatchMaker, request: Request, driver: StepDriver) -> steps.BatchMaker:
        inner, side = huggingface.pretrained_inside(self.model), request.image_size
        if self.given.batch is not None or not inner or not images.takes_images(inner):
            if side and (
                self.given.batch is not None or not inner or inner.main_input_name != "pixel_values"
            ):
                raise ValueError(
                    "--image-size is for a transformers model that takes images, when no batch is given"
                )
            return huggingface.batch_maker(inner, request.length, side) if side else text
        if side is None:
            raise ValueError(
                f"{type(inner).__name__} takes images too: give --image-size PIXELS for one square image in "
                "each sample, or --image-size 0 for text alone"
            )
        if not side:
            return text
        try:
            tokens = driver.evaluate(lambda: images.count_tokens(inner, side))
        except (AttributeError, TypeError, RuntimeError, IndexError) as error:
            raise images.unknown_form(inner, f"{type(error).__name__}: {error}") from error
        if (request.length or 0) < tokens + 2:
            raise TooShort(
                f"an image of {side} pixels takes {tokens:,} tokens: give --seq-len {tokens + 2} or more",
                tokens + 2,
            )
        return lambda size: images.with_images(inner, text(size), side, tokens)


Source = Callable[[int | None], Given]  # from `seq_len`; the same object wherever that makes no difference


@contextmanager
def prepared(given: Given, request: Request) -> Iterator[Subject]:
    """The user's modules themselves are changed, since a loss may refer to them, and afterwards put back."""
    refuse_unplannable(given.model)
    notes, root = tuple(_left_out(given)), unwrap(given.model)
    stand_ins = quantized.stand_ins_for_real_layers(root)
    with lent(root, _without_values), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        install(root, [])
        inner = {
            module: unwrap(module) for module in root.modules() if is_compiled(module) and module is not root
        }
        for replacements in stand_ins, inner:
            layers.put(root, replacements)
        for layer in stand_ins.values():  # they took the user's own biases
            if isinstance(layer.bias, nn.Parameter):
                layer.bias = _without_values(layer.bias, True)
        model, called = _changed(root, given, request)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            cure = ": call its configure_model() first" if hasattr(model, "configure_model") else ""
            cure = cure or (
                ": add adapters with --lora" if next(model.parameters(), None) is not None else ""
            )
            raise ValueError(f"the model has no trainable parameter{cure}")
        yield Subject(given, model, called, find_blocks(model, request.blocks), notes)


def preparation(request: Request) -> tuple[Any, ...]:
    """All that `prepared` reads of a request."""
    return request.lora, request.lora_targets, request.quantize, request.blocks, request.hardware.cuda


def _left_out(given: Given) -> Iterator[str]:
    if any(map(is_compiled, given.model.modules())) or is_compiled_function(given.loss):
        yield COMPILED
    if kinds := {
        type(parameter).__name__ for parameter in given.model.parameters() if is_wrapper_subclass(parameter)
    }:
        yield (
            f"Weights of class {', '.join(sorted(kinds))} are planned as plain tensors of their shape and dtype, "
            "whatever they really hold. For quantised ones, plan the plain model with --quantize."
        )


def _changed(root: nn.Module, given: Given, request: Request) -> tuple[nn.Module, nn.Module]:
    """The model with the adapters and the quantisation that were asked for, and what its loss is given."""
    model = bare = adapters.without_adapters(root) if request.lora else root
    if request.lora:
        bare.requires_grad_(False)
    if request.quantize:
        quantized.quantize(bare, request.quantize)
        _convert(bare, torch.float32)  # as peft's prepare_model_for_kbit_training does
    packed = [module for module in bare.modules() if isinstance(module, quantized.QuantizedLinear)]
    if request.lora:
        if given.saved_dtype and not packed:
            _convert(bare, given.saved_dtype)
        model = adapters.add_lora(bare, request.lora, request.lora_targets or ())
    for linear in packed:
        vars(linear)["cuda_kernels"] = request.hardware.cuda
    adapters.follow_bitsandbytes(model)
    return model, root if bare is root else model


def _convert(model: nn.Module, dtype: torch.dtype) -> None:
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _without_values(tensor: torch.Tensor, registered: bool) -> Any:
    if not isinstance(tensor, nn.Parameter):
        return tensor
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad)
