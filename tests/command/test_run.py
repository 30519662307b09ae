"""`rematch run` on real training: what it prints, and how it stops a job."""

import signal
import sys


def test_a_healthy_run_with_data_loader_workers_prints_nothing(desk):
    script = """
        import job, torch, warnings
        warnings.filterwarnings("ignore", "This DataLoader will create")
        if __name__ == "__main__":
            model = job.Model()
            for batch in torch.utils.data.DataLoader(torch.ones(6, 4), batch_size=2, num_workers=2):
                model(batch).backward()
            print("done")
    """
    assert desk.rematch("run", desk.write("train.py", script), status=0) == "done\n"


def test_spawned_workers_are_repaired_and_one_line_says_so_for_all(desk):
    script = """
        import contextlib, multiprocessing, sys
        def spawned():
            sys.modules["lightning"] = None  # So a module of rematch's imports torch first, and then fails.
            with contextlib.suppress(ImportError):
                import rematch.lightning
            import job
            job.fork(lambda _: job.say(f"right: {job.has_right_gradients()}"))
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=spawned).start()
    """
    text = desk.rematch("run", desk.write("train.py", script), status=0)
    *verdicts, line = sorted(text.splitlines(), reverse=True)
    assert verdicts == ["right: True"] * 2
    assert line.startswith("rematch: repaired [module-state]")
    assert "job.py:" in line


def test_a_stop_on_one_rank_ends_them_all_before_any_steps_though_their_parent_ignores_it(desk):
    script = """
        import job
        def work(rank):
            model = job.Model()
            ranks = job.join(model, rank)
            job.train(ranks, steps=1)
            job.say("now noisy")
            model.blocks[0].is_noisy = rank == 1
            job.train(ranks)
        job.fork(work)
    """
    text = desk.rematch("run", desk.write("train.py", script), status=1)
    assert text.count("now noisy") == text.count("stepped") == 2
    assert "rematch stopped this run\nerror[" in text


def test_a_rank_that_swallows_its_stop_does_not_hang_the_others(desk):
    script = """
        import job, time
        def work(rank):
            model = job.Model()
            model.blocks[0].is_noisy = rank == 1
            try:
                job.train(job.join(model, rank))
            except RuntimeError:
                time.sleep(600)
        job.fork(work)
    """
    text = desk.rematch("run", desk.write("train.py", script), status=-9)
    assert "rematch stopped this run, and kills what is left of it after 15 s\nerror[" in text
    assert "stepped" not in text


def test_a_script_that_swallows_its_stop_cannot_step_or_exit_with_0(desk):
    script = """
        from rematch import is_recomputing  # before torch, which it imports
        import contextlib, gc, job, torch
        log = open("log", "w")
        gc.freeze()
        model = job.Model()
        model.blocks[0].is_noisy = True
        optimizer, before = job.sgd(model), [p.clone() for p in model.parameters()]
        for part in (lambda: job.backward(model), optimizer.step):
            with contextlib.suppress(RuntimeError):
                part()
        assert model.blocks[1].up.weight.grad.any()
        print("unchanged:", all(map(torch.equal, before, model.parameters())), file=log)
    """
    # Through a shell, so that the script is not the process that rematch became.
    shell = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable]
    text = desk.rematch("run", *shell, desk.write("train.py", script), status=1)
    assert text.startswith("rematch stopped this run\nerror[")
    assert desk.read("log") == "unchanged: True\n"


def test_importing_rematch_patches_nothing(desk):
    """This is also the control for the repair above: without the command, the gradients are wrong."""
    script = """
        import job, os, subprocess, sys, torch, torch.utils.checkpoint as module
        owners = [os, subprocess.Popen, torch.nn.Module, torch.optim.Optimizer, torch.autograd.Variable, module]
        owners += [value for value in vars(module).values() if isinstance(value, type)]
        def state():
            return [list(sys.meta_path), dict(os.environ), *(dict(vars(owner)) for owner in owners)]
        before = state()
        import rematch
        from rematch import checkpoint, enable, explain
        assert state() == before
        assert not job.has_right_gradients()
        before = state()
        enable()
        assert state() != before
    """
    desk.start_python(desk.write("script.py", script)).finish(0)


COUNTING = """
    import torch
    class Block(torch.nn.Linear):
        calls, gain = 0, 1.0
        def forward(self, x):
            self.calls += 1
            return (super().forward(x) * self.gain).tanh()
"""
COUNTED = """
    import torch, {0}
    from torch.utils.checkpoint import checkpoint
    block = {0}.Block(4, 4)
    for _ in range(3):
        checkpoint(block, torch.ones(2, 4), use_reentrant=False).sum().backward()
    print("calls", block.calls)
"""


def test_leave_lets_a_repeat_stand_and_the_line_that_says_so_comes_at_once(desk):
    desk.write("blocks.py", COUNTING)
    script = desk.write("train.py", COUNTED.format("blocks"))
    assert desk.start_python(script).finish(0).text == "calls 6\n"
    told, printed = desk.rematch("run", script, status=0).splitlines()
    assert told.endswith("`rematch run --leave calls`") and printed == "calls 3"
    text = desk.rematch("run", "--leave", "calls", "--leave", "cals", script, status=0)
    assert sorted(text.splitlines()) == [
        "calls 6",
        "rematch: warning: `--leave cals` named no repeated write",
    ]


def test_a_users_file_is_user_code_whatever_its_name(desk):
    names = ["kernels", "datasets", "ray", "wave"]
    for name in names:
        desk.write(f"{name}.py", COUNTING.replace("Block(", f"In_{name}(") + f"    Block = In_{name}")
    script = desk.write("train.py", "".join(map(COUNTED.format, names)))
    assert desk.start_python(script).finish(0).text.count("calls 6") == len(names)
    assert desk.rematch("run", script, status=0).count("calls 3") == len(names)


def test_ctrl_c_in_a_repaired_recomputation_ends_the_job_as_on_plain_python(desk):
    desk.write("blocks.py", COUNTING)
    script = """
        import blocks, ctypes, signal, torch
        from torch.utils.checkpoint import checkpoint
        block, is_due = blocks.Block(4, 4), ctypes.c_bool()
        block.register_forward_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT) if is_due.value else None)
        try:
            for step in range(4):
                loss = checkpoint(block, torch.ones(2, 4), use_reentrant=False).sum()
                block.gain, is_due.value = block.gain + 1, step == 3
                loss.backward()
        finally:
            print("gain", block.gain, flush=True)
    """
    script = desk.write("train.py", script)
    for command in desk.start_python(script), desk.start("run", script):
        text = command.finish(-signal.SIGINT).text
        assert "gain 5.0" in text and "KeyboardInterrupt" in text
