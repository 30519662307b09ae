"""Where the search for state stops."""

import io
import logging
import queue
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from rematch._support.origin import is_platform_module, is_users_module

MOST_OBJECTS = 200_000
MOST_ITEMS = 4096  # in one container
MOST_PLAIN_ITEMS = 200_000  # in one that holds only numbers and strings, for a thorough snapshot
MANY_MODULES = 64

# Objects from these packages drive or record training, or move files. Rolling one back would corrupt its work.
_DRIVERS = (
    *("lightning.", "pytorch_lightning.", "lightning_fabric.", "accelerate.", "deepspeed.", "ray."),
    *("transformers.trainer", "wandb.", "mlflow.", "tensorboard", "tqdm.", "rich.", "loguru.", "triton."),
    *("_pytest.", "hypothesis.", "IPython.", "ipykernel.", "packaging.", "filelock.", "fsspec."),
    *(
        "huggingface_hub.",
        "datasets.",
        "httpx.",
        "httpcore.",
        "requests.",
        "urllib3.",
        "botocore.",
        "kernels.",
    ),
)
# Standard classes whose subclasses keep their state in ordinary attributes.
_PLAIN_BASES = {
    *("object", "ABC", "Generic", "Protocol", "SimpleNamespace", "Namespace", "_AttributeHolder"),
    *(
        "AbstractContextManager",
        "ContextDecorator",
        "UserDict",
        "UserList",
        "ChainMap",
        "TorchFunctionMode",
        "TorchDispatchMode",
    ),
}
_SERVICES = (
    *(torch.optim.Optimizer, torch.utils.data.DataLoader, logging.Logger, io.IOBase),
    *(queue.Queue, queue.SimpleQueue, threading.Thread, type(threading.Lock()), type(threading.RLock())),
)

excluded: dict[int, Any] = {}


def exclude(value: Any) -> None:
    key = id(value)
    try:
        excluded[key] = weakref.ref(value, lambda _: excluded.pop(key, None))
    except TypeError:
        excluded[key] = value  # Held for good, so that its id is never another object's.


def is_driver(module: object) -> bool:
    """Whether this module belongs to one of `_DRIVERS`. A user's own `datasets.py` or `kernels.py` does not."""
    return isinstance(module, str) and f"{module}.".startswith(_DRIVERS) and not is_users_module(module)


def is_opaque(kind: type) -> bool:
    """Whether instances keep their state out of sight, or must not be rolled back."""
    for base in kind.__mro__:
        module = vars(base).get("__module__", base.__module__)
        is_plain = base.__name__ in _PLAIN_BASES or module == "collections.abc"
        if is_driver(module) or (is_platform_module(module) and not is_plain):
            return True
    return False


def is_service(attributes: dict[str, Any]) -> bool:
    """Whether an object with these attributes looks like a trainer, a logger or a worker."""
    return any(issubclass(type(value), _SERVICES) for value in attributes.values())


def is_consumable(kind: type) -> bool:
    """Iterators and files: reading one moves it, and it cannot be moved back."""
    return issubclass(kind, Iterator | queue.Queue | queue.SimpleQueue)
