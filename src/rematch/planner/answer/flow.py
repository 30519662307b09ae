"""From a source of models and a request to the plan."""

from dataclasses import replace
from typing import Any

from rematch.planner.answer.advice import advise, faster_arithmetic
from rematch.planner.answer.describe import describe
from rematch.planner.answer.longest import longest
from rematch.planner.answer.trials import Trials
from rematch.planner.question.loop import Loop
from rematch.planner.question.request import LONGEST, Request
from rematch.planner.question.subject import Given, Source
from rematch.planner.result import NothingFits, Plan


def read_arguments(arguments: dict[str, Any]) -> tuple[Given, Request]:
    """Split those of `rematch.plan` into the user's objects and the options."""
    options = dict(arguments)
    loss = options.pop("loss") if callable(options.get("loss")) else None
    given = Given(options.pop("model"), options.pop("batch", None), loss, options.pop("loop", None) or Loop())
    return given, Request(**options)


def answer(source: Source, request: Request) -> Plan:
    any_length = request.seq_len == LONGEST
    with Trials(source) as trials:
        request, notes = longest(trials, request) if any_length else (request, [])
        search = trials.search(request)
        plan = describe(trials.subject(request), request, search, any_length)
        if not search.chosen.fits:
            notes += advise(trials, request, search, any_length)
        else:
            notes += faster_arithmetic(trials, request, search.chosen)
    plan = replace(plan, notes=(*notes, *plan.notes))
    if not search.chosen.fits:
        raise NothingFits(plan)
    return plan
