"""Choosing one item from each block's menu: the least time that stays under a limit at every tick."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

from rematch.planner.measure.curves import Curve
from rematch.planner.predict.activations import KEEP_ALL, Activations, Choice

_GAP = 0.005  # of the recomputation's time
_NODE_LIMIT = 200  # rather than a time limit, so that every machine finds the same plan


def choose(
    activations: Activations,
    options: list[list[Choice]],
    total: Callable[[list[Choice]], Curve],
    limit: int,
    lead: float,
) -> list[Choice] | None:
    """`total` gives the exact bytes held under a choice for every block. None means that nothing fits.

    A backward takes as long as its device or its host needs, and without checkpointing the host is `lead` ahead.
    """
    shared = activations.shared_inputs()
    base = total([KEEP_ALL] * len(options)) + activations.held_longer(shared)
    # Between two cuts only one block's memory varies, so the blocks' effects on the peak there add up.
    bounds = [(call.start, call.end, call.recompute or 0, call.done) for call in activations.step.calls]
    cuts = np.unique([0, *(tick for bound in bounds for tick in bound if tick < len(base))])
    peaks = np.maximum.reduceat(base, cuts)
    columns = [(block, choice) for block, menu in enumerate(options) for choice in menu]
    effects = np.zeros((len(cuts), len(columns)))
    for at, (block, choice) in enumerate(columns):
        if choice:
            effects[:, at] = (
                np.maximum.reduceat(base + activations.change(block, choice, shared), cuts) - peaks
            )
    costs = [activations.cost([column]) for column in columns]
    seconds, launching = np.array([(cost.seconds, cost.launching) for cost in costs]).T
    owners = np.array([block for block, _ in columns])

    room = (limit - peaks).astype(float)
    for _ in range(4):
        picked = _solve(seconds[None], np.zeros(1), effects, room, owners)
        if picked is None:
            break
        if launching[picked].sum() - lead > seconds[picked].sum():
            slack = np.array([max(-lead, 0), max(lead, 0)])
            both = _solve(np.array([seconds, launching]), slack, effects, room, owners)
            picked = picked if both is None else both
        choices = [columns[at][1] for at in picked]
        over = int(total(choices).max()) - limit
        if over <= 0:
            tidy = _in_order(choices, options, seconds[picked].tolist())
            return tidy if total(tidy).max() <= limit else choices
        room -= over + (room - effects[:, picked].sum(axis=1)).min()
    return None


def _solve(
    times: NDArray[np.float64],
    slack: NDArray[np.float64],
    effects: NDArray[np.float64],
    room: NDArray[np.float64],
    owners: NDArray[np.int64],
) -> NDArray[np.intp] | None:
    """Minimise the most by which a row of `times` exceeds its `slack`. That excess is the last variable.

    Few of the limits on memory bind, so they are added as solutions break them.
    """
    count, unit, scale = len(owners), max(times.max(), 1e-12) / 10_000, max(np.abs(effects).max(), 1.0)
    one_each = csr_array((np.ones(count), (owners, np.arange(count))), shape=(owners.max() + 1, count + 1))
    excess = LinearConstraint(np.c_[times / unit, -np.ones(len(times))], -np.inf, slack / unit)
    rows = [int(room.argmin())]
    while True:
        fits = LinearConstraint(
            np.c_[effects[rows] / scale, np.zeros(len(rows))], -np.inf, room[rows] / scale - 1e-6
        )
        result = milp(
            np.r_[times[0] / unit * 1e-3, 1],  # Among equals, the least work for the device.
            constraints=[LinearConstraint(one_each, 1, 1), excess, fits],
            integrality=np.ones(count + 1),  # With a continuous variable HiGHS prints lines of its own.
            bounds=Bounds(0, np.r_[np.ones(count), np.inf]),
            options={"mip_rel_gap": _GAP, "node_limit": _NODE_LIMIT},
        )
        if result.x is None:
            return None
        picked = np.flatnonzero(result.x[:-1] > 0.5)
        broken = set(np.flatnonzero(effects[:, picked].sum(axis=1) > room).tolist()) - set(rows)
        if not broken:
            return picked
        rows += sorted(broken)


def _in_order(choices: list[Choice], options: list[list[Choice]], costs: list[float]) -> list[Choice]:
    """Among equal blocks the solver's order is arbitrary. Recomputing most in the first reads best."""
    equals: dict[int, list[int]] = {}
    for block, menu in enumerate(options):
        equals.setdefault(id(menu), []).append(block)
    tidy = list(choices)
    for blocks in equals.values():
        for block, source in zip(blocks, sorted(blocks, key=lambda at: -costs[at]), strict=True):
            tidy[block] = choices[source]
    return tidy
