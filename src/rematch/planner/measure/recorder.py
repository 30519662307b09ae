"""Recording one forward and backward on fake tensors, whoever runs them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from rematch._torch.compiler import eager
from rematch._torch.planning_modules import tracks_running_stats
from rematch.planner.checkpointing import install
from rematch.planner.machine.kernels import AttentionKernels
from rematch.planner.measure.cuda import AsOnCuda, cuda_autocast_kept
from rematch.planner.measure.fakes import Fakes, Layout
from rematch.planner.measure.marks import BlockMarks
from rematch.planner.measure.names import ResultNames
from rematch.planner.measure.step import RecordedStep, Weight
from rematch.planner.measure.writer import TapeWriter
from rematch.planner.model.lending import lent
from rematch.planner.model.quantized import QuantizedLinear
from rematch.planner.question.precision import Dtypes
from rematch.planner.records import Block


class StepRecorder:
    """Records one step of a model into `step`. It never calls the model, the loss or `backward`.

    The caller does, in this order, and a recorder serves once:

        with recorder.faked(), recorder.recording():
            ...  # make the batch, and pass its tensors through `on_device`
            recorder.begin_forward()
            ...
            recorder.begin_backward()
            ...

    `step` is whole once both blocks have ended and the caller has let go of the step's tensors.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: dict[str, nn.Module],
        dtypes: Dtypes,
        cuda: bool,
        fakes: Fakes,
        kernels: AttentionKernels = AttentionKernels.FLASH,
    ) -> None:
        self._model, self._blocks, self._dtypes, self._fakes = model, blocks, dtypes, fakes
        self._as_on_cuda = AsOnCuda(kernels) if cuda else None
        self._writer = TapeWriter(fakes, cuda)
        self.step = RecordedStep(self._writer.tape, self._weights())
        self.step.adapters = any(hasattr(module, "peft_config") for module in model.modules())
        if any(isinstance(module, QuantizedLinear) for module in model.modules()):
            self.step.unnumbered = frozenset({"mm"})
        self._marks = BlockMarks(self._writer, self.step)
        self._modes = ExitStack()

    @contextmanager
    def faked(self) -> Iterator[None]:
        """The model has fake tensors, and a plan that recomputes nothing. Afterwards it is as it was."""
        with lent(self._model, self._stand_in):
            install(self._model, [Block(name, "", ()) for name in self._blocks])
            yield

    @contextmanager
    def recording(self) -> Iterator[None]:
        blocks = list(self._blocks.values())
        buffers = [dict(block.named_buffers()) for block in blocks]
        self.step.constant_bytes = sum(tensor.nbytes for tensor in self._model.buffers())
        self._marks.attach(self._model, blocks)
        names = ResultNames(self.step)
        for block in blocks:
            names.attach(block)
        with eager(), self._writer, self._modes:
            yield
            self.step.update = self.step.tape.mark()
        self.step.quadratic_attention = self._as_on_cuda.quadratic if self._as_on_cuda else ""
        self.step.written_buffers = [
            _written(block, before, self._writer.written)
            for block, before in zip(blocks, buffers, strict=True)
        ]

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """A batch's tensor as the model receives it: a copy, which counts towards the device's memory."""
        dtype = self._dtypes.computed(tensor.dtype)
        return tensor.detach().to("cpu", dtype, copy=True).requires_grad_(tensor.requires_grad)

    def begin_forward(self) -> None:
        self._modes.enter_context(
            torch.autograd.graph.saved_tensors_hooks(self._marks.pack, self._marks.unpack)
        )
        if self._as_on_cuda is not None:
            self._modes.enter_context(cuda_autocast_kept())
            self._modes.enter_context(self._as_on_cuda)
        self.step.forward = self.step.tape.mark()

    def begin_backward(self) -> None:
        self.step.backward = self.step.tape.mark()

    def _weights(self) -> list[Weight]:
        owners: dict[int, set[int | None]] = {id(parameter): set() for parameter in self._model.parameters()}
        inside = {module: at for at, block in enumerate(self._blocks.values()) for module in block.modules()}
        for module in self._model.modules():
            for parameter in module.parameters(recurse=False):
                owners[id(parameter)].add(inside.get(module))
        return [
            Weight(
                tuple(parameter.shape),
                self._dtypes.stored(parameter.dtype),
                self._dtypes.computed(parameter.dtype),
                owners[id(parameter)].pop() if len(owners[id(parameter)]) == 1 else None,
            )
            for parameter in self._model.parameters()
        ]

    def _stand_in(self, tensor: torch.Tensor, registered: bool) -> torch.Tensor:
        parameter = isinstance(tensor, nn.Parameter)
        if not (parameter or tensor.is_meta or tensor.is_floating_point()):
            return tensor.cpu()  # the writer reads it and never writes it
        convert = self._dtypes.computed if parameter else self._dtypes.stored
        fake = self._fakes.new(
            Layout.of(tensor)._replace(dtype=convert(tensor.dtype) if registered else tensor.dtype)
        )
        return nn.Parameter(fake, tensor.requires_grad) if parameter else fake


def _written(block: nn.Module, before: dict[str, torch.Tensor], storages: set[int]) -> tuple[str, ...]:
    after = dict(block.named_buffers())
    return tuple(
        name
        for name, tensor in before.items()
        if after.get(name) is not tensor
        or id(tensor.untyped_storage()) in storages
        or tracks_running_stats(block.get_submodule(name.rpartition(".")[0]))
    )
