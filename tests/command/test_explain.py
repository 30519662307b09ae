"""`rematch explain` on one training process: what it covers, how it ends the script, what it reports."""

import re
import subprocess
from multiprocessing import shared_memory
from pathlib import Path

import pytest

from core.parts import needs_torch
from rematch._torch.autograd import TELLS_SAVED

JSON = ("--json", "report.json")
JOB = Path(__file__).with_name("job.py").read_text().splitlines()


def test_a_fault_is_reported_and_the_script_is_ended_without_its_handlers(desk):
    script = """
        from multiprocessing import shared_memory
        import torch, job
        if __name__ == "__main__":
            job.set_handlers()
            memory = shared_memory.SharedMemory(create=True, size=16)
            log = open("log", "w")
            print(memory.name, file=log)
            print("still in the buffer")
            batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2))
            next(batches)
            try:
                job.train(job.Model(), faulty=True)
            finally:
                open("handler-finally", "w")
    """
    outputs = ("--json", "le rapport é.json", "--html", "page 页.html")
    text = desk.rematch("explain", *outputs, desk.write("trainé 1.py", script), status=1)

    assert re.findall(r"stepped \d+", text) == ["stepped 1"]  # It ends inside the second step() call.
    assert not list(desk.folder.glob("handler-*"))
    assert "still in the buffer" in text
    with pytest.raises(FileNotFoundError):
        shared_memory.SharedMemory(desk.read("log").splitlines()[0])
    assert text.count("error[") == text.count("error[module-state]") == 1
    assert "1 error; checked 4 checkpointed calls in 2 optimizer steps" in text
    assert not re.search("\033|Traceback|leaked|rematch: step", text)

    report = desk.json("le rapport é.json")
    (finding,) = report.pop("findings")
    counts = {"regions_checked": 4, "regions_skipped": 0, "steps": 2, "graphs_checked": 0}
    assert [site["calls"] for site in report.pop("sites")] == [1, 1]
    share = report.pop("memory")["checkpointed_share"]
    assert share > 0.5 if TELLS_SAVED else share is None
    assert report == {"schema": 1, **counts, "ranks": [0], "exit_status": 1}
    expected = {
        "severity": "error",
        "cause": "module-state",
        "confirmed": True,
        "ranks": [0],
        "occurrences": 4,
    }
    assert {name: finding[name] for name in expected} == expected
    assert finding["subject"] == f"{finding['module']}.scale"
    assert finding["fix"] in text
    place = finding["locations"][0]
    assert place["file"] == str(desk.folder / "job.py")
    assert "self.scale" in JOB[place["line"] - 1]

    manual = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    assert [name for name in [*report, *finding, *place] if f"`{name}`" not in manual] == []
    assert re.search(r"first difference.*?mul\(1\.0\).*?mul\(1\.5\)", desk.read("page 页.html"))


def test_a_terminal_gets_progress_and_colour_and_a_finding_outranks_ctrl_c(desk):
    code = "import job, time; job.backward(job.Model(), faulty=True); time.sleep(600)"
    running = desk.start("explain", *JSON, "-c", code, terminal=True)
    running.wait_for("rematch: waiting for the first backward pass")
    running.wait_for("\r\033[Krematch: step 0 of 2; calls checked: 2; errors: 1")
    running.press_ctrl_c()
    text = running.finish(1).text
    assert "\033[1;31merror[module-state]\033[0m" in text
    assert "1 error; checked 2 checkpointed calls\n" in text and "rematch: interrupted" in text
    assert desk.json()["regions_checked"] == 2
    desk.assert_nothing_left()


def test_steps_all_follows_the_script_to_its_own_end_and_a_finding_outranks_its_failure(desk):
    script = """
        import job
        job.set_handlers()
        job.train(job.Model(), steps=25)
        job.train(job.Model(), steps=1, faulty=True)
        raise SystemExit(3)
    """
    no_colour = {"terminal": True, "env": {"NO_COLOR": "1"}}
    text = desk.rematch("explain", "--steps", "all", desk.write("train.py", script), **no_colour, status=1)
    assert "1 error; checked 52 checkpointed calls in 26 optimizer steps" in text
    assert "the script failed (exit status 3)" in text
    assert [path.name for path in desk.folder.glob("handler-*")] == ["handler-atexit"]
    assert "\033" not in text


def test_every_optimizer_makes_its_steps_and_a_step_counts_once_per_backward(desk):
    """The script also removes the page's folder, which costs the page and status 0, and nothing else."""
    (desk.folder / "out").mkdir()
    script = """
        import job, os
        os.rmdir("out")
        model = job.Model()
        often, seldom, dropped = map(job.sgd, [*model.blocks, model])
        dropped.itself = dropped  # Only a garbage collection frees it.
        del dropped
        for number in range(1, 100):
            job.say(f"round {number}")
            job.backward(model)
            job.backward(model)
            often.step()
            if number % 2 == 0:
                seldom.step()
                seldom.step()
    """
    options = ["--steps", "3", *JSON, "--html", "out/page.html"]
    text = desk.rematch("explain", *options, desk.write("train.py", script), status=2)
    assert re.findall(r"round (\d+)", text)[-1] == "6"
    assert "no error; checked 24 checkpointed calls in 6 optimizer steps" in text
    assert "ended the script there" in text
    assert "cannot write out/page.html: No such file" in text
    assert (desk.json()["regions_checked"], desk.json()["exit_status"]) == (24, 2)


def test_a_script_with_no_checkpointing_and_an_idle_optimizer_is_ended_at_the_cap(desk):
    code = "import job; model = job.Model(checkpointed=False); idle = job.sgd(model); job.train(model)"
    text = desk.rematch("explain", "-c", code, status=2)
    assert "no checkpointed region ran in 20 optimizer steps" in text
    assert "stopped waiting: an optimizer had made only 0 of 2 steps" in text
    assert "turn checkpointing on" in text


@needs_torch("2.11")
def test_where_every_region_is_skipped_it_says_that_nothing_was_checked(desk):
    script = """
        import job, torch
        block = job.Block().up
        def region(x):
            return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        torch.func.vmap(region)(torch.ones(2, 4))
    """
    assert "nothing was checked" in desk.rematch("explain", *JSON, desk.write("train.py", script), status=0)
    assert (desk.json()["regions_checked"], desk.json()["regions_skipped"]) == (0, 1)


def test_a_closed_pipe_does_not_cost_the_report(desk):
    code = "import os, time\nwhile not os.path.exists('closed'): time.sleep(0.02)"
    running = desk.start("explain", *JSON, "-c", code, stdout=subprocess.PIPE)
    running.process.stdout.close()
    desk.write("closed", "")
    assert running.finish(2).text == ""
    assert desk.json()["schema"] == 1


def test_the_script_ends_even_if_the_command_is_killed(desk):
    script = """
        import job, os
        job.set_handlers()
        os.kill(os.getppid(), 9)
        job.say("training")
        model = job.Model(checkpointed=False)
        while True:
            job.backward(model)
    """
    running = desk.start("explain", "--steps=1", desk.write("train.py", script))
    running.wait_until(lambda: "training" in running.text)
    running.finish(-9)
    desk.assert_nothing_left(patient=True)
    assert not list(desk.folder.glob("handler-*"))
