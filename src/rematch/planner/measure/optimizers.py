"""The optimizer's state, the memory that its step borrows and its time, from two steps on fake tensors."""

import functools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from rematch.planner.machine.hardware import Hardware
from rematch.planner.measure.curves import curve
from rematch.planner.measure.eight_bit import AdamW8bit, without_kernels
from rematch.planner.measure.fakes import Fakes
from rematch.planner.measure.step import TensorSpec
from rematch.planner.measure.tape import NEVER
from rematch.planner.measure.writer import TapeWriter
from rematch.planner.question.options import Unplannable, one_of

OptimizerMaker = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
_NAMED: dict[str, OptimizerMaker] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": functools.partial(torch.optim.AdamW, fused=True),
    "adamw-8bit": AdamW8bit,
    "adam": torch.optim.Adam,
    "adafactor": torch.optim.Adafactor,
    "sgd": torch.optim.SGD,
    "sgd-momentum": functools.partial(torch.optim.SGD, momentum=0.9),
}


@dataclass(frozen=True)
class Update:
    """One device's optimizer step."""

    name: str
    state: int  # bytes that are held between steps
    borrowed: int  # further bytes during a step
    seconds: float


def read_optimizer(optimizer: str | OptimizerMaker) -> OptimizerMaker:
    return optimizer if callable(optimizer) else _NAMED[one_of("optimizer", optimizer, _NAMED)]


def measure_update(
    make: OptimizerMaker, tensors: list[TensorSpec], hardware: Hardware, fakes: Fakes
) -> Update:
    """`tensors` are the parameters that one device's optimizer is given."""
    parameters = []
    for shape, dtype in tensors:
        meta = torch.empty(shape, dtype=dtype, device="meta")
        parameters.append(nn.Parameter(fakes.like(meta)))
        parameters[-1].grad = fakes.like(meta)
    writer = TapeWriter(fakes, hardware.cuda)
    tape = writer.tape
    try:
        with writer, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the CPU, which the fake tensors seem to be on
            optimizer = make(parameters)
            if not {id(parameter) for parameter in parameters} >= {
                id(p) for g in optimizer.param_groups for p in g["params"]
            }:
                raise ValueError("it must optimize the parameters that it is given")
            for group in optimizer.param_groups:
                # On CUDA torch's optimizers update all tensors at once by default, Adafactor apart.
                at_once = hardware.cuda and not isinstance(optimizer, torch.optim.Adafactor)
                if at_once and group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = True
            without_kernels(optimizer)
            optimizer.step()
            second = tape.mark()
            optimizer.step()
    except Exception as error:
        problem = f"the optimizer failed on fake tensors: {type(error).__name__}: {error}"
        raise Unplannable(problem, in_optimizer=True) from error
    state = sum(buffer.size for buffer in tape.buffers if buffer.death == NEVER)
    held = curve([(buffer.birth, buffer.death, buffer.size) for buffer in tape.buffers], tape.now)
    name = type(optimizer).__name__ + (" (fused)" if optimizer.defaults.get("fused") else "")
    return Update(name, state, int(held.max()) - state, sum(map(hardware.seconds, tape.ops[second:])))
