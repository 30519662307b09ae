"""Planning one model under one request after another."""

from collections.abc import Hashable
from contextlib import ExitStack

from rematch.planner.choose.search import BatchSearch
from rematch.planner.measure.driver import StepDriver
from rematch.planner.question.request import Request
from rematch.planner.question.subject import Source, Subject, preparation, prepared


class Trials(ExitStack):
    """The one way from a request to its result, for the plan itself and for every hint.

    One subject is prepared at a time, and it lasts until a request needs another or the `with` block ends.
    Requests that differ only in how a step is laid out on the devices share their recordings.
    """

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source
        self._subject: tuple[Hashable, Subject] | None = None
        self._driver: tuple[Hashable, StepDriver] | None = None

    def subject(self, request: Request) -> Subject:
        given = self._source(request.length)
        key = given, preparation(request)
        if self._subject is None or self._subject[0] != key:
            self._subject = self._driver = None
            self.close()
            self._subject = key, self.enter_context(prepared(given, request))
        return self._subject[1]

    def search(self, request: Request) -> BatchSearch:
        return self._run(request, request.sizes, until_fits=False)

    def least_peak(self, request: Request) -> int:
        """With no block or every block checkpointed, as far as the request allows. The solver is not run."""
        return self._run(request, _leanest_sizes(request), until_fits=True).chosen.peak_bytes

    def fits(self, request: Request) -> bool:
        """Parts of blocks are recomputed one at a time, so the solver can get below `least_peak`."""
        if self.least_peak(request) <= request.limit:
            return True
        return self._run(request, _leanest_sizes(request), until_fits=False).chosen.fits

    def _run(self, request: Request, sizes: list[int], until_fits: bool) -> BatchSearch:
        subject, key = self.subject(request), (request.length, request.loss, request.image_size)
        if self._driver is None or self._driver[0] != key:
            self._driver = key, subject.driver(request)
        search = BatchSearch(
            self._driver[1], request.job, request.make_optimizer, request.hardware, request.limit
        )
        search.run(sizes, request.allowed, until_fits)
        return search


def _leanest_sizes(request: Request) -> list[int]:
    """The largest size of a global batch needs no accumulation, so its forward holds no gradients."""
    return sorted({request.sizes[0], request.sizes[-1 if request.global_batch else 0]})
