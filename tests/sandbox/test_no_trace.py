"""Nothing that a script writes under `rematch plan` outlives the command, and the script reads it back."""

import os
import random
import re
import runpy
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from core.parts import needs_torch
from processes import finish, python, start, torchrun
from rematch.sandbox.overlay import LARGEST_COPIED

START = """import ctypes, glob, io, mmap, os, shutil, sqlite3, subprocess, sys, tempfile
from pathlib import Path
def see(*values): print("seen", *values, flush=True)
"""
FIRST_LINE = START.count("\n") + 1
END = """
see(*(f"{path}={path.is_file() and path.read_bytes()}" for path in sorted(Path().rglob("*")) if "." in path.name[1:]))
"""
TRAIN = """
import torch
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()) for _ in range(3)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(4, 8)).sum().backward()
optimizer.step()
"""
SLOW = pytest.mark.parametrize("project", ["supervised", "nothing"], indirect=True)
RAN_TO_ITS_END = "no Python that rematch covers imported torch"

IN_PYTHON = {
    "overwrite": "Path('best.txt').touch(); Path('best.txt').write_text('1.0')",
    "append": "print('more', file=open('latest/logs/old.log', 'a'), flush=True)",
    "descriptor": "os.write(os.open('best.txt', os.O_RDWR), b'NEW'); os.truncate('run/config.yaml', 3)",
    "cache": "shutil.rmtree(Path.home() / '.cache/mine'); os.makedirs(Path.home() / '.cache/mine/new.d')",
    "rotate": "os.rename('run', 'run.bak'); shutil.copytree('run.bak', 'run'); os.remove('run.bak/config.yaml')",
    "links": "os.remove('latest'); os.symlink('run/logs', 'latest'); os.link('latest/old.log', 'twin.log')",
    "attributes": "os.chmod('best.txt', 0o600); os.utime('run', (5, 5)); see(os.stat('best.txt').st_mode)",
    "memory map": "file = open('best.txt', 'r+b'); mmap.mmap(file.fileno(), 0)[:3] = b'NEW'",
    "atomic": """
        with tempfile.NamedTemporaryFile(dir=".", delete=False) as file: file.write(b"1.0")
        os.replace(file.name, "best.txt")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "made.txt").write_text("made"); shutil.move(f"{folder}/made.txt", "run")
    """,
    "working folder": "os.mkdir('new'); os.chdir('new'); open('../up.txt', 'w'); see(os.getcwd()); os.chdir('..')",
    "database": """
        for number in 1, 2:
            with sqlite3.connect("runs") as database:
                database.execute("create table if not exists runs (number)")
                database.execute("insert into runs values (?)", [number])
        see(sqlite3.connect("file:runs?mode=ro", uri=True).execute("select * from runs").fetchall())
    """,
    "new module": "sys.dont_write_bytecode = True; Path('made.py').write_text('X = 7'); import made; see(made.X)",
    "child Python": """
        os.mkdir("new")
        subprocess.run([sys.executable, "-c", "open('child.txt', 'w').write('1')"], cwd="new", env={}, check=True)
    """,
    "workers": """
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(os.makedirs, [f"shards/{number}/part.d" for number in range(20)])
    """,
}
IN_OTHER_CODE = {
    "shell": "os.system('rm -rf run; echo 1.0 > best.txt; mkdir -p out/a.d; echo x | tee -a out/tee.log')",
    "programs": "subprocess.run('cp best.txt run/ && mv best.txt was.txt && ln -s run now.d', shell=True)",
    "attributes": "subprocess.run(['touch', 'best.txt', 'new.txt']); subprocess.run(['chmod', '600', 'best.txt'])",
    "Python without rematch": "subprocess.run([sys.executable, '-I', '-c', 'open(\"best.txt\", \"w\")'])",
    "C": "ctypes.CDLL(None).unlink(b'best.txt')",
    "FileIO": "io.FileIO('best.txt', 'w').write(b'1.0')",
}


def seen(done):
    return re.findall(r"^seen .*", done.stdout, re.M)


def write(project, source, end=END):
    project.write(START + textwrap.dedent(source).strip() + "\n" + end)


def assert_refused(done, words):
    assert done.returncode == 2 and f"error: train.py:{FIRST_LINE}\n" in done.stdout, done.stdout
    assert words in done.stdout.partition("rematch plan: error")[2]


@pytest.mark.parametrize("way", IN_PYTHON)
def test_what_python_writes_is_read_back(project, way):
    write(project, IN_PYTHON[way])
    done = project.plan()
    assert RAN_TO_ITS_END in done.stdout and seen(done) == seen(project.control())
    assert ("planning starts no other program" in done.stdout) == (project.system != "supervised")


@pytest.mark.parametrize("way", IN_OTHER_CODE)
def test_what_other_code_writes_is_redirected_or_refused(project, way):
    write(project, IN_OTHER_CODE[way])
    done, control = project.plan(), project.control()
    if project.system == "supervised":
        assert RAN_TO_ITS_END in done.stdout and seen(done) == seen(control)
    else:
        assert_refused(done, "unlink" if way == "C" else "best.txt")


@SLOW
def test_what_libraries_write_is_read_back(project):
    for name in "datasets", "transformers":
        pytest.importorskip(name)
    source = """
        import datasets, numpy as np, pyarrow as pa, pyarrow.parquet as pq, safetensors.torch, tokenizers, torch
        os.mkdir("out")
        mapped = np.memmap("out/features", np.float32, "w+", shape=4); mapped[:] = 2; mapped.flush()
        see(np.fromfile("out/features", np.float32))
        torch.save(torch.arange(3), "best.txt"); see(torch.load("best.txt", mmap=True))
        torch.from_file("out/shared", shared=True, size=2).fill_(3); see(torch.from_file("out/shared", size=2))
        torch.jit.save(torch.jit.script(torch.nn.ReLU()), "out/relu"); see(torch.jit.load("out/relu").original_name)
        safetensors.torch.save_file({"a": torch.ones(2)}, "out/st"); see(safetensors.torch.load_file("out/st"))
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save("out/words")
        see(tokenizers.Tokenizer.from_file("out/words").get_vocab())
        pq.write_table(pa.table({"x": [1, 2]}), "out/table"); see(pq.read_table("out/table").to_pydict())
        Path("out/rows.json").write_text('{"x": 1}')
        rows = datasets.Dataset.from_json("out/rows.json").map(lambda row: {"y": row["x"] + 1})
        rows.save_to_disk("out/rows"); see(datasets.load_from_disk("out/rows")[0])
        see(*torch.utils.data.DataLoader(torch.arange(4), 2, num_workers=1))
    """
    write(project, source, end="")
    done = project.plan()
    assert "ended without a training step" in done.stdout and seen(done) == seen(project.control())


def test_random_operations_are_seen_as_on_plain_python(project):
    script = Path(__file__).with_name("random_operations.py")
    for seed in range(40):
        runpy.run_path(str(script))["fill"](project.folder / str(seed), random.Random(seed))
    command = [script, *["native"] * (project.system == "supervised")]
    done = project.plan(*command)
    assert len(seen(done)) == 40 * 61 and seen(done) == seen(project.control(*command))


def test_a_program_that_needs_its_own_writes_ends_the_command(project):
    write(project, "os.system('echo 1 > new.txt && exec grep 1 new.txt')", end=TRAIN)
    assert_refused(project.plan(), "new.txt")
    project.control()


@needs_torch("2.5")
def test_a_shell_script_as_the_launcher(project):
    write(project, "", end=TRAIN)
    (project.folder / "train.sh").write_text(
        f"mkdir -p logs/1\n{sys.executable} train.py 2>&1 | tee logs/1/log\n"
    )
    done = project.plan("bash", "train.sh")
    assert done.returncode == (0 if project.system == "supervised" else 2)
    assert ("train.sh` is not started" in done.stdout) == (project.system != "supervised")


def test_a_library_that_probes_the_system_goes_on(project):
    write(project, "import ctypes.util, platform; platform.processor(); ctypes.util.find_library('m')")
    assert RAN_TO_ITS_END in project.plan().stdout


def test_landlock_denies_a_native_writer_that_nothing_knows(project):
    if project.system == "nothing":
        pytest.skip("only the kernel can")
    write(project, "libc = ctypes.CDLL(None); libc.mkstemp(ctypes.create_string_buffer(b'XXXXXX'))")
    assert RAN_TO_ITS_END in project.plan().stdout
    project.control()


class TestLargeFiles:
    @pytest.fixture(autouse=True)
    def large(self, project):
        with open(project.folder / "data", "wb") as file:
            file.write(b"old")
            file.truncate(LARGEST_COPIED + 1)
        with sqlite3.connect(project.folder / "rows") as database:
            database.execute("create table rows as select 7")
        os.truncate(project.folder / "rows", LARGEST_COPIED + 4096)

    def test_appending_and_mapping_copy_nothing(self, project):
        source = """
            import json, numpy as np
            for mode in "ab", "a+b":
                with open("data", mode) as file: see(file.tell() > 1 << 20, file.write(b"more"))
            Path("data").touch()
            mapped = np.memmap("data"); see(mapped[:3]); mapped[:3] = 1; mapped.flush(); see(mapped[:3])
            see(sqlite3.connect("rows").execute("select * from rows").fetchall())
            os.rename("data", "moved"); see(os.path.getsize("moved") > 1 << 20)
            scratch = Path(tempfile.gettempdir()).parents[1] if "REMATCH_SESSION" in os.environ else "."
            print("scratch", scratch, flush=True); sys.stdin.read()
        """
        write(project, source, end="")
        before = project.state()
        child = start(*project.rematch, "plan", "train.py", cwd=project.folder, stdin=subprocess.PIPE)
        printed = ""
        while not (line := child.stdout.readline()).startswith("scratch") and line:
            printed += line
        assert (
            sum(path.lstat().st_blocks for path in Path(line.split()[1]).rglob("*")) * 512
            < LARGEST_COPIED / 2
        )
        assert RAN_TO_ITS_END in finish(child).stdout and project.state() == before
        assert printed.count("data is too large to copy") == 1
        assert re.findall(r"^seen .*", printed, re.M) == seen(project.control())

    def test_a_write_in_place_is_denied(self, project):
        write(project, "with open('data', 'r+b') as file: file.write(b'new')", end="")
        assert_refused(project.plan(), "changes data in place")
        project.control()


@pytest.mark.parametrize("ending", ["crash", signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_stays_after_a_bad_end(project, ending):
    source = """
        import time
        shutil.rmtree("run"); Path("best.txt").write_text("1.0")
        see(tempfile.gettempdir())
        if sys.argv[1] == "crash": ctypes.string_at(0)
        for _ in range(20):
            time.sleep(0.05); Path("late.txt").write_text("1.0")
    """
    write(project, source, end="")
    before = project.state()
    child = start(*project.rematch, "plan", "train.py", ending, cwd=project.folder, env=project.env)
    scratch = Path(next(line for line in child.stdout if line.startswith("seen")).split()[1]).parents[1]
    assert scratch.name.startswith("rematch-")
    if ending != "crash":
        (os.killpg if ending == signal.SIGINT else os.kill)(child.pid, ending)
    assert finish(child).returncode != 0
    deadline = time.monotonic() + 30
    while scratch.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not scratch.exists() and project.state() == before
    project.control("train.py", "none")


def test_shared_memory_goes_too(project):
    name = f"rematch-test-{os.urandom(4).hex()}"
    source = f"Path('/dev/shm/{name}').write_text('1.0')"
    write(
        project,
        source + (f"; os.system('echo > /dev/shm/{name}-2')" if project.system == "supervised" else ""),
    )
    assert RAN_TO_ITS_END in project.plan().stdout and not list(Path("/dev/shm").glob(f"{name}*"))
    python("train.py", cwd=project.folder)
    assert [path.unlink() for path in Path("/dev/shm").glob(f"{name}*")]


@SLOW
def test_ranks_share_one_view_and_load_what_they_saved(project):
    source = """
        import safetensors.torch, torch
        torch.distributed.init_process_group("gloo")
        large = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(3)))  # some get no memory
        if (rank := torch.distributed.get_rank()) == 0:
            shutil.rmtree("run"); os.makedirs("run/new")
            torch.save(large[2].state_dict(), "draft"); os.replace("draft", "run/new/model.pt")
            safetensors.torch.save_file({"one": torch.ones(3), **large[2].state_dict()}, "run/new/model.st")
        torch.distributed.barrier()
        large[2].load_state_dict(torch.load("run/new/model.pt"))
        loaded = safetensors.torch.load_file("run/new/model.st")
        assert loaded.pop("one").tolist() == [1, 1, 1] and os.listdir("run") == ["new"]
        large[2].load_state_dict(loaded)
        Path(f"rank{rank}.log").write_text("started")
        torch.distributed.barrier()
    """
    pytest.importorskip("safetensors")
    write(project, source, end=TRAIN + "os._exit(0)")
    done = project.plan(*torchrun(2), "train.py")
    assert done.returncode == 0, done.stdout
    project.control(*torchrun(2), "train.py")


def test_the_hubs_downloads_and_bytecode_stay_and_nothing_else_there(project):
    pytest.importorskip("huggingface_hub")
    hub = Path(project.env["HF_HUB_CACHE"])
    (hub / "mine").mkdir(parents=True)
    (project.folder / "helper.py").touch()
    source = """
        import http.server, threading
        class Hub(http.server.BaseHTTPRequestHandler):
            def do_HEAD(self):
                self.send_response(200)
                for header in ("X-Repo-Commit", "0" * 40), ("ETag", "1" * 40), ("Content-Length", "2"):
                    self.send_header(*header)
                self.end_headers()
            def do_GET(self):
                self.do_HEAD(); self.wfile.write(b"{}")
        server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_DISABLE_TELEMETRY="1")
        sys.dont_write_bytecode = False
        import helper, huggingface_hub
        path = Path(huggingface_hub.hf_hub_download("some/model", "config.json"))
        see(path.read_text())
        path.with_name("made-up.pt").touch(); os.rmdir(Path(os.environ["HF_HUB_CACHE"], "mine"))
    """
    write(project, source, end="")
    done = python(*project.rematch, "plan", "train.py", cwd=project.folder, env=project.env)
    assert seen(done) == ["seen {}"] and RAN_TO_ITS_END in done.stdout, done.stdout
    assert [path.name for path in hub.glob("models--*/snapshots/*/*")] == ["config.json"]
    assert (hub / "mine").exists() and list(project.folder.glob("__pycache__/helper.*.pyc"))
    shutil.rmtree(hub.parent), shutil.rmtree(project.folder / "__pycache__")
    write(project, source.replace("import helper,", "import").replace("; os.rmdir", "  #"), end="")
    assert seen(project.plan()) == ["seen {}"]  # Without a cache, none is made.
