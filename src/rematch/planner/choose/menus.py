"""The few ways to checkpoint a block that are worth offering to the solver.

A block is checkpointed whole, or some of its child modules are. Either may keep the results of its costly
ops. Of all those combinations, the menu has the ones that no other beats in both memory and time.
"""

from collections.abc import Sequence
from typing import TypeVar

from rematch.planner.predict.activations import KEEP_ALL, RECOMPUTE_ALL, Activations, Choice, Replay

_MENU_LENGTH = 24
_ITEMS_IN_ALL = 3000  # with hundreds of blocks, mixing short menus is as good
_FRONT_LENGTH = 64

_T = TypeVar("_T")
_Priced = tuple[int, float, _T]  # bytes, seconds, and what costs them


def menus(activations: Activations, selective: bool) -> list[list[Choice]]:
    """Equal blocks share one list."""
    made: dict[object, list[Choice]] = {}
    result = []
    length = max(3, min(_MENU_LENGTH, _ITEMS_IN_ALL // len(activations.replays)))
    for block, replays in enumerate(activations.replays):
        key = tuple(
            (path, tuple(map(id, replay.ops)), tuple(replay.keepable), tuple(b.size for b in replay.needed))
            for path, calls in replays.items()
            for replay in calls
        )
        if key not in made:
            plain = [KEEP_ALL, RECOMPUTE_ALL] if "" in replays else [KEEP_ALL]
            # Keeping results spares the device and burdens the host, so there is a menu for each of them.
            ways = [_menu(activations, block, length // share, share > 1) for share in (1, 3) if selective]
            made[key] = list(dict.fromkeys(sum(ways, plain)))
        result.append(made[key])
    return result


def _menu(activations: Activations, block: int, length: int, for_host: bool) -> list[Choice]:
    def priced(choice: Choice) -> _Priced[Choice]:
        cost = activations.cost([(block, choice)])
        return (
            activations.retained(block, choice) - plain,
            cost.launching if for_host else cost.seconds,
            choice,
        )

    plain = activations.retained(block, KEEP_ALL)
    whole: list[_Priced[Choice]] = []
    parts: list[_Priced[Choice]] = [(0, 0.0, KEEP_ALL)]
    for path, replays in activations.replays[block].items():
        keeps = [frozenset[str]()] if for_host else _keep_sets(replays, activations)
        ways = _front([priced(((path, keep),)) for keep in keeps], _FRONT_LENGTH)
        if path:
            both = [(a[0] + b[0], a[1] + b[1], a[2] + b[2]) for a in parts for b in ways]
            parts = _front(parts + both, _FRONT_LENGTH)
        else:
            whole = ways
    return [choice for _, _, choice in _front(whole + [priced(part[2]) for part in parts], max(length, 2))]


def _keep_sets(replays: list[Replay], activations: Activations) -> list[frozenset[str]]:
    call = replays[0].call
    # Ops are named by their order, which must be the same in every call.
    if len(replays) > 1 or any(call.start <= tick < call.end for tick in activations.step.tape.guessed_ticks):
        return [frozenset()]
    front: list[_Priced[frozenset[str]]] = [(0, 0.0, frozenset())]
    for name, result in replays[0].keepable.items():
        size = sum(buffer.size for buffer in result.buffers)
        more = [(held + size, seconds - result.seconds, names | {name}) for held, seconds, names in front]
        front = _front(front + more, _FRONT_LENGTH)
    return [names for _, _, names in front]


def _front(items: Sequence[_Priced[_T]], length: int) -> list[_Priced[_T]]:
    """The items that none beats in both, thinned to `length` by dropping those that add least."""
    front: list[_Priced[_T]] = []
    for item in sorted(items, key=lambda item: item[:2]):
        if not front or item[1] < front[-1][1] - 1e-9:
            front.append(item)
    while len(front) > length:
        # Without an item, the sizes up to the next one's are served by the slower one before it.
        gains = [
            (front[at + 1][0] - front[at][0]) * (front[at - 1][1] - front[at][1])
            for at in range(1, len(front) - 1)
        ]
        del front[1 + gains.index(min(gains))]
    return front
