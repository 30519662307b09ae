"""The table of `make gpu-check`."""

from gpu_check import Part, check, progress

TELL = "import sys; sys.path.append('benchmarks'); from gpu_check import tell; "


def test_the_table_goes_on_past_parts_that_fail(tmp_path, capsys):
    parts = [
        Part("hangs", 0.2, ["-c", "import time; time.sleep(60)"]),
        Part("crashes", 60, ["-c", TELL + "tell('before', 'measured', '3 ms'); 1 / 0"]),
        Part("lacks", 60, ["-c", "pass"], needs=("no_such_package",)),
        Part("last", 60, ["-c", "print('2 passed in 1s')"]),
    ]
    assert check("A card", parts, tmp_path) == 1
    table = (tmp_path / "table.txt").read_text()
    assert table in capsys.readouterr().out
    assert [" ".join(line.split()) for line in table.splitlines()] == [
        "A card",
        "",
        "hangs TIMED OUT after 0 s",
        "before measured 3 ms",
        "crashes FAILED ZeroDivisionError: division by zero",
        "lacks skipped this Python cannot import no_such_package",
        "last ok 2 passed in 1s",
    ]
    assert check("A card", parts[2:], tmp_path) == 0
    assert check("A card", [Part("wrong", 60, ["-c", TELL + "tell('peak', False, '')"])], tmp_path) == 1


def test_tests_that_run_out_of_time_are_still_counted():
    assert progress(["bringing up nodes...", "..F.s   [ 34%]", ".E"]) == ": 4 passed, 2 failed"
