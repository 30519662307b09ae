"""How the two commands start a script. No script here needs torch."""

import json
import os
import signal
import sys

import pytest

both = pytest.mark.parametrize("command", ["run", "explain"])
PROBE = """
    import json, os, signal, sys
    handlers = [str(signal.getsignal(number)) for number in (2, 13, 15)]
    print(json.dumps([sys.argv, __name__, sys.path, sys.stdin.read(), handlers, "torch" in sys.modules]))
"""
IS_COVERED = "import sys; print('covered:', 'rematch.inject.startup' in sys.modules)"


@pytest.mark.parametrize(
    ("command", "given", "for_python"),
    [
        ("run", ["sub dir/trainé.py"], None),
        ("explain", ["sub dir/trainé.py"], None),
        ("run", ["-m", "package"], None),
        ("explain", ["package"], None),
        ("run", ["python", "-u", "-W", "ignore", "sub dir/trainé.py"], ["sub dir/trainé.py"]),
        ("explain", ["--", sys.executable, "-mpackage"], ["-m", "package"]),
    ],
)
def test_the_script_sees_what_it_sees_under_python(desk, command, given, for_python):
    desk.write("sub dir/trainé.py", PROBE)
    desk.write("package/__main__.py", PROBE)
    args = ["--steps", "7", "--help", "two words", "", "$HOME;*", "--"]
    with desk.write("input", "typed in").open() as stdin:
        expected = desk.start_python(*(for_python or given), *args, stdin=stdin).finish(0).text
        os.lseek(stdin.fileno(), 0, os.SEEK_SET)
        text = desk.rematch(command, *given, *args, stdin=stdin, status=0 if command == "run" else 2)
    assert "typed in" in expected
    assert json.loads(text.splitlines()[0]) == json.loads(expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["run"], "give a script"),
        (["run", "absent.py"], "no such script: absent.py"),
        (["explain", "python", "-u", "absent.py"], "no such script: absent.py"),
        (["explain", "absent-command"], "no such script or command: absent-command"),
        (["run", "-uI", "job.py"], "python's -I keeps rematch from starting"),
        (["run", "./no-interpreter"], "cannot run ./no-interpreter"),
        (["explain", "./no-interpreter"], "cannot run ./no-interpreter"),
        (["explain", "--colour", "job.py"], "unrecognized arguments: --colour"),
    ],
)
def test_a_script_that_cannot_start_is_bad_usage(desk, given, message):
    desk.write("no-interpreter", "#!/absent/shell\n").chmod(0o755)
    text = desk.rematch(*given, status=2)
    assert message in text
    assert "Traceback" not in text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["explain", "--steps", "0"], "give a positive number or `all`"),
        (["run", "--check-rate", "nan"], "from 0 to 1"),
        (["explain", "--json", "absent/report.json"], "cannot write absent/report.json: No such file"),
        (["explain", "--html", "job.py/page.html"], "cannot write job.py/page.html: Not a directory"),
        (["explain", "--json", "."], "it is a folder"),
        (["explain", "--json", "job.py"], "will not write a report over job.py"),
        (["explain", "--json", "report", "--html", "./report"], "name the same file"),
    ],
)
def test_bad_options_are_refused_before_the_script_starts(desk, given, message):
    assert message in desk.rematch(*given, "-c", "open('started', 'w')", status=2)
    assert [path.name for path in desk.folder.iterdir()] == ["job.py"]


def test_run_ends_as_the_script_does(desk):
    assert desk.rematch("run", "-c", "raise SystemExit(7)", status=7) == ""
    assert desk.rematch("run", "-c", "import os; os.kill(os.getpid(), 15)", status=-15) == ""
    assert desk.rematch("run", "-c", "1 / 0", status=1) == desk.start_python("-c", "1 / 0").finish(1).text


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "the script failed (exit status 1): see its output above"),
        ("import os; os.kill(os.getpid(), 9)", "the script failed (signal SIGKILL)"),
        ("pass", "no Python that rematch covers imported torch"),
    ],
)
def test_explain_says_how_a_script_ended_and_kills_what_it_left(desk, code, message):
    daemon = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
    assert message in desk.rematch("explain", "--json", "report.json", "-c", daemon + code, status=2)
    assert desk.json()["exit_status"] == 2


WAITER = """
    import os, signal, sys, time
    def handle(number, _):
        os.write(1, f"got {signal.Signals(number).name}\\n".encode())
        if number == signal.SIGTERM:
            sys.exit(5)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, handle)
    os.write(1, b"ready\\n")
    while True:
        time.sleep(0.1)
"""


@both
def test_signals_reach_the_script(desk, command):
    running = desk.start(command, desk.write("waiter.py", WAITER))
    running.wait_for("ready")
    for number in (signal.SIGUSR1, signal.SIGINT):
        running.process.send_signal(number)
        running.wait_for(f"got {number.name}")
    running.process.terminate()
    assert "got SIGTERM" in running.finish(5 if command == "run" else 130).text
    desk.assert_nothing_left()


def test_ctrl_c_leaves_the_script_time_for_its_handler_and_a_second_one_kills_it(desk):
    running = desk.start("explain", desk.write("waiter.py", WAITER), terminal=True)
    running.wait_for("ready")
    running.press_ctrl_c()
    running.wait_for("got SIGINT")
    running.wait_for("Ctrl-C again kills it")
    assert running.text.count("got SIGINT") == 1
    running.press_ctrl_c()
    assert "interrupted" in running.finish(130).text
    desk.assert_nothing_left()


@pytest.mark.parametrize(("command", "ending"), [("run", ""), ("explain", "raise ValueError('its own')")])
def test_an_existing_sitecustomize_still_runs(desk, command, ending):
    theirs = desk.write("site/sitecustomize.py", f"print('theirs ran')\n{ending}")
    env = {"PYTHONPATH": str(theirs.parent)}
    text = desk.rematch(command, "-c", f"print('script:'); {IS_COVERED}", env=env, status=None)
    assert text.count("theirs ran") == 2  # in the command, and in the script
    assert "covered: True" in text


def test_importing_sitecustomize_gives_the_users_own(desk):
    theirs = desk.write("site/sitecustomize.py", "")
    code = "import sitecustomize; print(sitecustomize.__file__)"
    assert desk.rematch("run", "-c", code, env={"PYTHONPATH": str(theirs.parent)}, status=0) == f"{theirs}\n"


def test_children_stay_covered_whatever_the_script_does_to_their_environment(desk):
    desk.write("lib/mine.py", IS_COVERED)
    script = """
        import multiprocessing, os, shlex, subprocess, sys
        if __name__ == "__main__":
            child = [sys.executable, "-m", "mine"]
            subprocess.run(child, env={**os.environ, "PYTHONPATH": "lib"}, check=True)
            subprocess.run(child, env={b"PYTHONPATH": b"lib"}, check=True)
            os.environ["PYTHONPATH"] = "lib"
            assert os.environ["PYTHONPATH"] == "lib"
            os.system(shlex.join(child))
            del os.environ["PYTHONPATH"]
            multiprocessing.get_context("spawn").Process(target=exec, args=(open("lib/mine.py").read(),)).start()
    """
    text = desk.rematch("run", desk.write("parent.py", script), status=0)
    assert text.splitlines() == ["covered: True"] * 4


@pytest.mark.parametrize("value", ["lib", "lib:$PYTHONPATH"])
def test_a_shell_script_that_replaces_pythonpath_gets_a_warning(desk, value):
    desk.write("job.sh", f'# PYTHONPATH=old\nexport PYTHONPATH={value}\n"$@"\n')
    text = desk.rematch("run", "sh", "job.sh", sys.executable, "-c", IS_COVERED, status=0)
    assert ("covered: False" in text) == ("job.sh replaces PYTHONPATH" in text) == (value == "lib")


@both
def test_a_child_of_another_python_is_left_alone(desk, command, other_python):
    desk.write("probe.py", "import sys; print(sys.path, len(sys.meta_path), 'rematch' in sys.modules)")
    expected = desk.start_python("probe.py", program=other_python).finish(0).text
    parent = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    text = desk.rematch(command, "-c", parent, other_python, "probe.py", status=0 if command == "run" else 2)
    assert text.startswith(expected)


@both
def test_a_script_for_another_python_is_refused(desk, command, other_python):
    text = desk.rematch(command, other_python, "-c", "print('trained')", status=2)
    assert "is not the Python that runs rematch" in text
    assert "trained" not in text


@both
def test_a_torch_that_does_not_fit_ends_the_script_though_it_catches_import_errors(desk, command):
    desk.write("torch.py", "")
    code = "try: import torch\nexcept Exception: pass\nprint('trained')"
    text = desk.rematch(command, "-c", code, status=2)
    assert text.startswith("error: rematch cannot cover this process: ")
    assert "trained" not in text


def test_a_shell_script_that_trains_in_another_python_gets_a_warning(desk, other_python):
    desk.write("job.sh", '"$1" -c "print(\'a tool\')"\n"$1" -c "import torch.nn"\ntrue\n')
    desk.write("torch/nn.py", "")  # That Python has no torch, and only the name matters.
    tool, warning = desk.rematch("run", "sh", "job.sh", other_python, status=0).splitlines()
    assert tool == "a tool"
    assert warning.startswith("rematch: warning: this process is not covered")


@pytest.mark.parametrize("words", [[], ["explain"]])
def test_help_imports_no_torch(desk, words):
    text = desk.rematch(*words, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"}, status=0)
    imported = {line.split("|")[-1].strip() for line in text.splitlines() if line.startswith("import time:")}
    assert "usage: rematch" in text
    assert "rematch.cli" in imported
    assert not {"torch", "numpy"} & imported
