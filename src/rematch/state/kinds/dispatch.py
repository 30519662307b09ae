"""The dispatch guards and inference mode that a backward node may hold while it unpacks."""

from rematch._torch import threadstate
from rematch.state.change import Change, Path, Root

_PATH = Path(Root.DISPATCH, "dispatch keys")


class Dispatch:
    def __init__(self) -> None:
        self.keys = threadstate.dispatch_keys()

    def changes(self) -> list[Change]:
        now = threadstate.dispatch_keys()
        if now == self.keys:
            return []
        return [
            Change(_PATH, self.keys, now, lambda stack: threadstate.enter_dispatch_keys(stack, self.keys))
        ]

    def again(self) -> None:
        return None
