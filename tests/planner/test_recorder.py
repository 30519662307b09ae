"""Recording a step that someone else drives."""

import torch


def test_a_plain_loop_is_recorded_as_the_planners_own_step_is(stack):
    from rematch.planner.measure.driver import StepDriver
    from rematch.planner.measure.fakes import Fakes
    from rematch.planner.measure.recorder import StepRecorder
    from rematch.planner.question.job import read_job

    model, x = stack(), torch.ones(4, 16, 64)
    blocks, dtypes = dict(model.named_children()), read_job(1, None, "32-true", True, None).dtypes
    driver = StepDriver(model, blocks, lambda size: x, lambda model, x: model(x).sum(), True)
    driven = driver.record(4, dtypes)

    recorder = StepRecorder(model, blocks, dtypes, True, Fakes())
    with recorder.faked(), recorder.recording():
        batch = recorder.on_device(x)
        recorder.begin_forward()
        loss = model(batch).sum()
        recorder.begin_backward()
        loss.backward()

    step = recorder.step
    assert [call.block for call in step.calls] == [0, 1, 2, 3]
    assert step.forward < step.calls[0].start < step.backward < step.calls[0].done <= step.update
    assert (step.tape.ops, step.weights) == (driven.tape.ops, driven.weights)
    assert all(each.grad is None for each in model.parameters())
