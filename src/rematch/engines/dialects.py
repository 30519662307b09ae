"""What each engine is called, and which remedies exist in it. torch's own checkpoint has no dialect."""

from __future__ import annotations

from rematch.recompute.call import Dialect

_TORCHS = "`torch.utils.checkpoint.checkpoint(..., use_reentrant=False)`"
_REPLAY = (
    "keep `torch.get_rng_state()` and the GPU's in its forward, and set them around the call in its backward; "
    f"or use {_TORCHS}"
)
_KNOWN = {
    "deepspeed": ("DeepSpeed", "use `deepspeed.checkpointing.non_reentrant_checkpoint`"),
    "megatron": ("Megatron", f"use {_TORCHS}"),
    "fairscale": ("fairscale", "use torch's `checkpoint_wrapper`"),
}
DEEPSPEED_HOOKS = Dialect("DeepSpeed's `non_reentrant_checkpoint`", f"use {_TORCHS}", "")
_REMAT = Dialect(
    "`torch_remat.checkpoint`",
    "pass it `recompute_state_hooks` with a hook that snapshots and restores torch's generator",
    "",
)


def of_function(cls: type) -> Dialect:
    known = _KNOWN.get(cls.__module__.partition(".")[0])
    if known is None:
        return Dialect(f"`{cls.__name__}`", _REPLAY, f"use {_TORCHS}")
    return Dialect(f"{known[0]}'s `{cls.__name__}`", f"use {_TORCHS}", known[1])


def of_context(context: object) -> Dialect | None:
    """For an engine that is built on torch's non-reentrant checkpoint, and has other options than that."""
    return _REMAT if type(context).__module__.startswith("torch_remat.") else None
