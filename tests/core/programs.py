"""Making a job of the parts in correct.py, and checking that rematch leaves it alone."""

import contextlib
import functools

import torch
from torch import nn

import rematch
from core.correct import KINDS, PADDING, STAGING, SWAPPING, Threaded
from core.parts import batch, call, stack
from trials import differences, heard, outcome, small_heap, train, unequal


def program(chosen, steps=5, rows=6):
    """A job with the blocks of each of `chosen`, which is a list of cases."""

    def job(on):
        parts, model = [(KINDS | PADDING)[name](on) for name, _ in chosen], nn.ModuleList()
        for part in parts:
            model.append(stack(functools.partial(next, map(part.middle, range(part.depth))), part.depth))
        groups = [
            (part, [block.middle for block in blocks]) for part, blocks in zip(parts, model, strict=True)
        ]
        numbers, printed = iter(range(steps)), []
        step = None

        def tell(event):
            for part, middles in groups:
                getattr(part, event)(middles, step)

        def loss_of(_):
            nonlocal step
            step, x = next(numbers), batch(rows)
            tell("before_forward")
            for part, blocks, (_, reentrant) in zip(parts, model, chosen, strict=True):
                for index, block in enumerate(blocks):
                    part.before_block(index)
                    x = call(on, block, x, reentrant=reentrant)
                    part.after_block(index, x)
            tell("after_forward")
            return x.square().mean()

        def backward(loss):
            loss.backward()
            tell("after_backward")
            if step == steps - 1:
                running.close()  # before `train` draws its last random numbers

        with contextlib.ExitStack() as running:
            for part, middles in groups:
                part.set_up(middles, batch().detach())
                running.callback(lambda part=part: printed.extend(part.finish()))
            result = train(model, loss_of, backward=backward, steps=steps)
        if any(isinstance(part, Threaded) for part in parts):
            del result["next random numbers"]
        return result | {"printed": torch.tensor(printed, dtype=torch.float64, device="cpu")}

    return job


@small_heap()
def assert_left_alone(case, notices, capsys):
    job = program([case], steps=4 + ("reset" in case[0]))
    stock = outcome(job)
    wrong = [name for name in differences(outcome(job, on=False), stock) if name != "printed"]
    assert wrong == [], f"the script is not right on stock PyTorch: {wrong[:3]}"
    assert stock["printed"].all() or not case[0].startswith(("thread", "signal"))
    changed = unequal(stock, outcome(job, around=rematch.enabled()))
    told = heard(notices, capsys)
    is_late = any(word in case[0] for word in ("reset", "signal", "teacher"))
    with rematch.explain() as report:  # It checks every call in full, so it needs fewer steps.
        outcome(program([case], steps=4 if is_late else 1 if case[0] in STAGING | SWAPPING else 2))
    errors = [(finding.cause, finding.subject) for finding in report.errors]
    assert not (changed or told or errors), (
        f"changed {sorted(changed)[:3]}; run said {told!r}; explain {errors}"
    )
