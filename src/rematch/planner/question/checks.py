"""Refusing a mistyped option at once, before torch is imported or a script is started."""

from collections.abc import Callable
from typing import Any

from rematch._support.sizes import read_bytes
from rematch.planner.machine.cards import read_card
from rematch.planner.question import options

_NAMED = {
    "precision": options.PRECISION_NAMES,
    "optimizer": options.OPTIMIZERS,
    "quantize": options.QUANTIZATIONS,
    "loss": options.LOSSES,
}
_COUNTED = ("global_batch", "micro_batch", "devices", "node_devices", "lora", "seq_len", "image_size")
_READERS: dict[str, Callable[[Any], object]] = {
    "checkpointing": options.read_checkpointing,
    "strategy": options.read_strategy,
    "memory": read_bytes,
    "headroom": options.read_share,
}


def check_options(given: dict[str, Any]) -> None:
    """Each by itself. Whether they go together may depend on what a script or a factory adds."""
    for name, value in given.items():
        if name in _NAMED:
            options.one_of(name, value, _NAMED[name])
        elif name in _READERS:
            _READERS[name](value)
        elif name in _COUNTED and (name, value) not in (("seq_len", "max"), ("image_size", 0)):
            options.check_counts(**{name: value})
        elif name == "offload":
            for item in value:
                options.one_of(name, item, options.OFFLOADS)
        elif name == "gpu" and not value.strip().lower().startswith(("cpu", "cuda")):
            read_card(value)
        elif name in ("tflops", "bandwidth"):
            options.read_rate(name, value)
        elif name == "interconnect" and value.strip().lower() not in options.LINKS:
            setting = f"interconnect, unless it is one of {', '.join(options.LINKS)},"
            options.read_rate(setting, value.removesuffix("GB/s"))
