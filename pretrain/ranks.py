"""Finding the devices, and keeping the ranks in agreement about when to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from lightning.fabric import Fabric
from lightning.fabric.accelerators import XLAAccelerator

from errors import RecipeError


def accelerator(tpu: bool) -> str:
    if not tpu:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not XLAAccelerator.is_available():
        raise RecipeError("--tpu needs a TPU and the torch_xla package, and this machine lacks one or both")
    return "tpu"


def default_precision(accelerator: str) -> str:
    if accelerator == "cuda":
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return "bf16-true" if accelerator == "tpu" else "32-true"


def _under_srun() -> bool:
    env = os.environ
    is_shell = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return "SLURM_NTASKS" in env and not is_shell and "TORCHELASTIC_RUN_ID" not in env


def one_gpu_each(accelerator: str) -> bool:
    """Whether SLURM shows this task its own GPU alone, as with `--gpus-per-task=1`. All then call theirs cuda:0."""
    return accelerator == "cuda" and _under_srun() and torch.cuda.device_count() == 1


def layout(accelerator: str, devices: int | str, nodes: int | None) -> tuple[int, int]:
    """Devices per node, and nodes. What the options leave open comes from torchrun, SLURM or the hardware."""
    env = os.environ
    present = XLAAccelerator.auto_device_count() if accelerator == "tpu" else torch.cuda.device_count()
    launched = None
    if "TORCHELASTIC_RUN_ID" in env:
        launched = int(env["LOCAL_WORLD_SIZE"]), int(env["WORLD_SIZE"]) // int(env["LOCAL_WORLD_SIZE"])
    elif _under_srun():
        machines = int(env.get("SLURM_NNODES", 1))
        launched = int(env["SLURM_NTASKS"]) // machines, machines
        if "," in env.get("SLURM_STEP_TASKS_PER_NODE", ""):  # "8(x2)" when even, "8,7" when not
            raise RecipeError(
                f"SLURM spread the tasks unevenly over the nodes ({env['SLURM_STEP_TASKS_PER_NODE']}): "
                "give srun --ntasks-per-node"
            )
        env.setdefault("SLURM_NTASKS_PER_NODE", str(launched[0]))  # Lightning refuses --ntasks alone.
    found = launched or (max(present, 1), 1)
    chosen = found[0] if devices == "auto" else int(devices), nodes or found[1]
    if chosen[0] < 1:
        raise RecipeError(f"--devices is {devices}, and must be above 0")
    if launched and chosen != launched:
        raise RecipeError(
            f"the options ask for {chosen[0]} device(s) on {chosen[1]} node(s), and the launcher started "
            f"{launched[0]} process(es) on {launched[1]}: leave out --devices and --num_nodes"
        )
    if accelerator == "cuda" and chosen[0] > present and not one_gpu_each(accelerator):
        if _under_srun():
            raise RecipeError(
                f"srun started {chosen[0]} tasks on this node, and this one sees {present} GPUs: "
                f"give srun --gpus-per-task=1 or --gres gpu:{chosen[0]}"
            )
        raise RecipeError(
            f"--devices is {chosen[0]}, and this machine has {present} GPU(s). "
            "For CPU ranks, set CUDA_VISIBLE_DEVICES to nothing"
        )
    return chosen


def total(fabric: Fabric, *values: torch.Tensor | float) -> list[float]:
    """Each value summed over the ranks, in one exchange."""
    mine = torch.stack(
        [torch.as_tensor(value, dtype=torch.float32, device=fabric.device) for value in values]
    )
    return torch.as_tensor(fabric.all_reduce(mine, reduce_op="sum")).tolist()


@contextmanager
def together(fabric: Fabric) -> Iterator[None]:
    """When some ranks raise a RecipeError inside, stop all of them, with one message on each node.

    Otherwise the rest would wait for a timeout, or bury the cause under errors about lost connections.
    """
    message = None
    try:
        yield
    except RecipeError as error:
        message = str(error)
    if not total(fabric, message is not None)[0]:
        return
    messages = [fabric.broadcast(message, src=rank) for rank in range(fabric.world_size)]
    if fabric.local_rank == 0:
        raise RecipeError(next(filter(None, messages)))
    raise SystemExit(0)  # On any other status, launchers kill the rank that has the message to print.


class StopRequest:
    """Notes SIGTERM and Ctrl-C, so that the step can end and be saved. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0

    def __enter__(self) -> "StopRequest":
        # Only the main thread may handle signals, and XLA runs some ranks in others.
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if main else ()
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
