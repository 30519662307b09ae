"""`out-of-memory`: what held the memory when an allocation failed, and the cheapest change that is enough."""

from __future__ import annotations

import gc
import re
import traceback

import torch
from torch import Tensor, nn

from rematch._support.sizes import read_bytes
from rematch.diagnosis.census import Census
from rematch.diagnosis.describe import locate
from rematch.recompute import frames
from rematch.recompute.region import Region
from rematch.report.account import Holder, MemoryAccount
from rematch.report.finding import Cause, Finding
from rematch.report.text import size

_FOUND_ANYWHERE = (Tensor, nn.Module, torch.optim.Optimizer, Region)
_RECOMPUTATION = "rematch_recomputation"


def note_recomputation(error: BaseException, block: str, held: int) -> None:
    """What a pass held when it ran out of memory. Its tensors are freed before the error reaches the script."""
    setattr(error, _RECOMPUTATION, Holder("recomputation", block, held))


def account_of(error: BaseException) -> MemoryAccount:
    """The traceback's frames still hold what was alive at the failure."""
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
    try:
        others = [value for value in gc.get_objects() if issubclass(type(value), _FOUND_ANYWHERE)]
    except MemoryError:  # That list takes megabytes. Where main memory has run out, the frames must do.
        others = []
    account = Census(stack, others).account(is_on_cpu=not isinstance(error, torch.cuda.OutOfMemoryError))
    if (recomputation := getattr(error, _RECOMPUTATION, None)) and recomputation.bytes:
        account.holders = sorted([*account.holders, recomputation], key=lambda holder: -holder.bytes)
    if asked := re.search(r"ried to allocate ([\d.]+) (bytes|[KMGT]iB)", str(error)):
        account.requested_bytes = int(asked[1]) if asked[2] == "bytes" else read_bytes(asked[1] + asked[2])
    return account


def finding(error: BaseException, account: MemoryAccount, is_short: bool = False) -> Finding:
    largest = account.holders[0] if account.holders else Holder("other", "")
    asked = f" when it asked for {size(account.requested_bytes)} more" * bool(account.requested_bytes)
    failed = frames.places(frames.raised_at(error), "memory ran out here")
    places = [*largest.locations, *failed, *(one for each in account.holders[1:3] for one in each.locations)]
    notes = [f"the script held {account}"]
    if not is_short:
        notes += [
            f"{size(holder.bytes)}: {holder}"
            for holder in account.holders[1:4]
            if holder.name and 20 * holder.bytes > account.total()
        ]
        extras = {
            "is reserved and unused, in fragments": account.cached_bytes,
            "of the device belongs to other processes and to the driver": account.foreign_bytes,
            "more is allocated, to tensors that only native code holds": account.allocated_bytes
            - account.total(),
        }
        notes += [f"{size(held)} {words}" for words, held in extras.items() if 20 * held > account.total()]
        if 100 * account.growth_bytes > account.total():
            notes.append(f"the memory in use grew by {size(account.growth_bytes)} in each of the last passes")
    return Finding(
        Cause.OUT_OF_MEMORY,
        str(largest).replace("`", ""),
        f"memory ran out{asked}; the most, {size(largest.bytes)}, is held by {largest}",
        account.fix(),
        locations=list({(one.file, one.line): one for one in places[::-1]}.values())[::-1][
            : 1 if is_short else locate.MOST_LOCATIONS
        ],
        confirmed=True,
        gradients="raises",
        notes=notes,
        _key=Cause.OUT_OF_MEMORY.value,
    )
