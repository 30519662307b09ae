"""Which calls are checked in full. Counting picks them, not chance: ranks agree, and no random stream moves."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from rematch.recompute.site import Site

FIRST_BACKWARDS = 2  # A site's calls are all checked until it has taken part in this many backward passes,
MOST_FIRST_CALLS = 4096  # or has been called this often without one.
SURE_SURPRISES = 8


@dataclass(slots=True)
class Schedule:
    """One site's counts."""

    credit: float  # grows by the rate at each call; a whole one buys a check
    calls: int = 0
    checks: int = 0
    surprises: int = 0
    backwards: int = 0
    last_backward: int = -2
    check_next: bool = False

    def takes_check(self, rate: float) -> bool:
        """Count a call, and return whether it is checked."""
        self.calls += 1
        sampled, self.credit = divmod(self.credit + rate, 1.0)
        asked, self.check_next = self.check_next, False
        is_checked = bool(sampled) or asked or self.is_new
        self.checks += is_checked
        return is_checked

    def takes_surprise(self) -> bool:
        """Count a sign that the region has taken a new path. It earns a check, ever more rarely."""
        self.surprises += 1
        return self.surprises <= SURE_SURPRISES or self.surprises.bit_count() == 1

    @property
    def is_new(self) -> bool:
        return self.backwards < FIRST_BACKWARDS and self.calls <= MOST_FIRST_CALLS

    def note_backward(self, backward: int) -> None:
        if backward != self.last_backward or backward < 0:
            self.last_backward = backward
            self.backwards += 1


class Sampler:
    def __init__(self, rate: float) -> None:
        self.rate, self.has_calls = rate, False
        self._schedules: weakref.WeakKeyDictionary[Site, Schedule] = weakref.WeakKeyDictionary()

    def of(self, site: Site) -> Schedule:
        if (schedule := self._schedules.get(site)) is None:
            self.has_calls = True
            # Starting each site at another credit spreads the sampled checks over the steps.
            schedule = self._schedules[site] = Schedule(credit=len(self._schedules) * 0.618034 % 1.0)
        return schedule
