"""The functions of `torch.nn.functional`, which programs patch and torch's own modules call."""

import torch.nn.functional

from rematch.state.change import Path, Root
from rematch.state.kinds.references import References

_latest = References()


def functional() -> References:
    """A snapshot that all regions share for as long as nothing is patched."""
    global _latest
    if not (_latest.is_needed() and _latest.is_current()):
        fresh, scope = References(), vars(torch.nn.functional)
        for name, value in list(scope.items()):
            if callable(value):
                fresh.add_entry(scope, name, value, Path(Root.OUTER, f"torch.nn.functional.{name}"))
        _latest = fresh
    return _latest
