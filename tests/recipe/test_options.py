"""Flags, YAML, and what the options mean."""

import os
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.accelerators import XLAAccelerator

import options
import ranks
from config import Settings
from errors import RecipeError
from processes import ROOT, python
from tinyllama import setup

YAML = (
    "model_name: micro\nlearning_rate: 1e-3\nout_dir: ~/café\nmax_steps: 9\nsources:\n  web: 3\n  code: 1\n"
)


def parse(*args):
    return options.parse(setup, Settings, args=list(map(str, args)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_gives_options_and_later_flags_override_it(tmp_path, encoding):
    (tmp_path / "run.yaml").write_text(YAML, encoding=encoding, newline="\r\n")
    assert parse("--config", tmp_path / "run.yaml", "--max_steps", 5) == {
        "model_name": "micro",
        "learning_rate": 0.001,
        "out_dir": Path.home() / "café",
        "max_steps": 5,
        "sources": {"web": 3, "code": 1},
    }


@pytest.mark.parametrize("name", ["runs/\U0001f999", "2024-01-02", "a, b"])
def test_a_path_in_yaml_stays_as_written(tmp_path, name):
    (tmp_path / "run.yaml").write_text(f"out_dir: {name}", encoding="utf-8")
    assert parse("--config", tmp_path / "run.yaml") == {"out_dir": Path(name)}


def test_yaml_is_read_in_any_locale(tmp_path):
    (tmp_path / "run.yaml").write_text("steps: 3  # café", encoding="utf-8")
    code = "import options\ndef job(steps: int = 1): ...\nprint(options.parse(job))"
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = python("-c", code, "--config", tmp_path / "run.yaml", cwd=ROOT / "pretrain", env=env)
    assert done.stdout == "{'steps': 3}\n"


def test_a_missing_yaml_file_is_named(tmp_path):
    with pytest.raises(RecipeError, match=r"cannot read .*run\.yaml: No such file"):
        parse("--config", tmp_path / "run.yaml")


def test_a_long_yaml_file_is_read(tmp_path):
    sources = {f"source_{number}": 1.0 for number in range(500)}
    (tmp_path / "run.yaml").write_text(f"sources: {sources}")
    assert parse(f"--config={tmp_path / 'run.yaml'}") == {"sources": sources}


@pytest.mark.parametrize(
    ("text", "cause"), [("", "holds no options"), ("a:\n\tb: 1", "not valid YAML.*line 2")]
)
def test_bad_yaml_is_named(tmp_path, text, cause):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(RecipeError, match=rf"run\.yaml .*{cause}"):
        parse("--config", tmp_path / "run.yaml")


def test_a_misspelt_yaml_key_is_refused(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("max_step: 3")
    with pytest.raises(SystemExit):
        parse("--config", tmp_path / "run.yaml")
    assert "'max_step' is not accepted" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["max_steps", "micro_batch_size", "resume"])
def test_a_yaml_key_without_a_value_is_refused_unless_it_may_be_unset(tmp_path, name):
    (tmp_path / "run.yaml").write_text("val_data_dir:\n")
    assert parse("--config", tmp_path / "run.yaml") == {"val_data_dir": None}
    (tmp_path / "run.yaml").write_text(f"{name}:\n")
    with pytest.raises(RecipeError, match=f"{name} has no value"):
        parse("--config", tmp_path / "run.yaml")


def test_switches_need_no_value():
    assert parse("--compile", "--tpu", "false", "--resume") == {"compile": True, "tpu": False, "resume": True}
    assert parse("--resume", "old/step.pth") == {"resume": Path("old/step.pth")}


def test_the_rate_warms_up_and_follows_the_published_cosine():
    rates = [Settings().rate(step) for step in (1, 1000, 2000, 716_256, 1_430_512, 2_000_000)]
    assert rates == pytest.approx([2e-7, 2e-4, 4e-4, 2.2e-4, 4e-5, 4e-5])
    assert Settings(max_steps=5, decay_steps=1_430_512).rate(716_256) == rates[3]
    assert Settings(warmup_steps=0, max_steps=1).rate(1) == pytest.approx(4e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model_name": "huge"}, "--model_name huge is unknown: choose from .*micro"),
        ({"max_steps": 0}, "--max_steps is 0, and must be above 0"),
        ({"learning_rate": float("nan")}, "--learning_rate is nan"),
        ({"sources": {"web": -1}}, "gives web the weight -1"),
        ({"devices": 0}, "--devices is 0"),
        ({"devices": 3}, "--global_batch_size 16 does not divide among 3 ranks"),
        ({"devices": 2, "micro_batch_size": 3}, "does not divide a rank's 8 sequences .* 1, 2, 4, 8"),
        ({"train_data_dir": Path("no/such")}, "no/such does not exist"),
    ],
)
def test_bad_options_stop_before_anything_is_written(tmp_path, monkeypatch, given, message):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(RecipeError, match=message):
        setup(**{"model_name": "micro", "out_dir": tmp_path / "out", **given})
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(XLAAccelerator.is_available(), reason="XLA is present")
def test_tpu_without_xla_says_what_is_missing():
    with pytest.raises(RecipeError, match="torch_xla"):
        setup(tpu=True)


def test_slurm_gives_the_layout_and_options_must_agree(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "16", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "llama"})
    assert ranks.layout("cpu", "auto", None) == (8, 2)
    with pytest.raises(RecipeError, match=r"ask for 4 device.*started 8 process"):
        ranks.layout("cpu", 4, None)


@pytest.fixture
def srun(monkeypatch, tmp_path):
    """Sets up task 6 of 2 × 4 as far as the launch, with imitated GPUs, and returns its Fabric."""

    def start(gpus, **variables):
        task = {
            "NTASKS": "8",
            "NNODES": "2",
            "PROCID": "6",
            "NODEID": "1",
            "LOCALID": "2",
            "JOB_NAME": "llama",
        }
        monkeypatch.setattr(
            os, "environ", {f"SLURM_{name}": value for name, value in (task | variables).items()}
        )
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        launched = []
        monkeypatch.setattr(Fabric, "launch", lambda fabric, *_: launched.append(fabric))
        setup(model_name="micro", out_dir=tmp_path, precision="32-true", micro_batch_size=2)
        return launched[0]

    return start


@pytest.mark.parametrize("variables", [{}, {"NTASKS_PER_NODE": "4"}], ids=["--ntasks", "--ntasks-per-node"])
@pytest.mark.parametrize(
    ("gpus", "device"), [(1, "cuda:0"), (4, "cuda:2")], ids=["--gpus-per-task", "--gres"]
)
def test_a_slurm_task_finds_its_gpu(srun, gpus, device, variables):
    fabric = srun(gpus, **variables)
    assert (str(fabric.device), fabric.global_rank, fabric.local_rank, fabric.world_size) == (device, 6, 2, 8)
    assert (fabric.strategy.num_processes, fabric.strategy.num_nodes) == (4, 2)


def test_slurm_tasks_that_cannot_each_have_a_gpu(srun):
    with pytest.raises(RecipeError, match="--gpus-per-task=1 or --gres gpu:4"):
        srun(2)
    with pytest.raises(RecipeError, match="unevenly"):
        srun(1, STEP_TASKS_PER_NODE="5,3")
