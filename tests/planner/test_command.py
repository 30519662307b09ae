"""`rematch plan`, as a user types it."""

import argparse
import re
import shlex
import sys

import pytest
import torch

import rematch
from processes import ROOT, chromium
from rematch import Plan
from rematch.cli import plan
from rematch.planner.display import text

FACTORIES = """
import torch
from torch import nn

def tokens():
    layers = (nn.TransformerEncoderLayer(64, 2, 128, batch_first=True) for _ in range(2))
    return nn.Sequential(nn.Embedding(100, 64), *layers, nn.Linear(64, 100))

def lora():
    import peft
    from plan_cases import llama
    return peft.get_peft_model(llama(64, 2), peft.LoraConfig(task_type="CAUSAL_LM"))

def lightning(seq_len):
    import lightning

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.net = tokens()

        def training_step(self, batch, batch_idx):
            x, y = batch
            loss = nn.functional.cross_entropy(self.net(x.to(self.device)).flatten(0, 1), y.flatten())
            self.log("loss", loss)
            return {"loss": loss}

    return {"model": Module(), "batch": [torch.zeros(1, seq_len, dtype=torch.int64)] * 2}

def marked_up():
    model = tokens()
    model.add_module("<img src=x>", model._modules.pop("2"))
    model.add_module("head", model._modules.pop("3"))
    return model

def broken():
    return {}["weights"]

def nothing():
    return 3
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my models.py").write_text(FACTORIES)

    def command(model, flags="--seq-len 128 --global-batch 4"):
        parser = argparse.ArgumentParser()
        plan.add_arguments(parser)
        status = plan.run(parser.parse_args(["--model", model, "--gpu", "A40", *shlex.split(flags)]))
        return status, "".join(capsys.readouterr())

    return command


def test_the_table_marks_the_choice_and_the_json_is_the_plan(run):
    status, output = run("my models.py:tokens", "--seq-len 128 --global-batch 4 --json plan.json")
    plan = Plan.load("plan.json")
    assert status == 0 and output.strip() == str(plan)
    assert re.findall(r"^(.) +(\d+) +\d+ .*%", output, re.MULTILINE) == [(" ", "1"), (" ", "2"), ("*", "4")]
    assert " to ".join(text.speed_range(plan, plan.chosen)) + " tokens/s" in output
    assert [block.name for block in plan.blocks] == ["1", "2"]


def test_nothing_fits(run):
    status, output = run("my models.py:tokens", "--seq-len 128 --memory 8MiB --html plan.html")
    assert status == 1
    assert "Nothing fits" in output and "too big" in output and "*" not in output


@pytest.mark.parametrize(
    ("factory", "package", "expected"),
    [("lora", "peft", r"3,328 trainable, 2 blocks"), ("lightning", "lightning", r"net\.1 to 2")],
)
def test_factories(run, factory, package, expected):
    pytest.importorskip(package)
    status, output = run(f"my models.py:{factory}")
    assert status == 0 and re.search(expected, output), output


@pytest.mark.parametrize(
    ("config", "sizes", "flags", "blocks"),
    [
        ("Qwen2Config", {"num_hidden_layers": 2}, "--seq-len 64", 2),
        ("T5Config", {"num_layers": 1, "decoder_start_token_id": 0}, "--seq-len 64", 2),
        (
            "BertConfig",
            {"num_hidden_layers": 1, "architectures": ["BertForSequenceClassification"]},
            "--seq-len 64",
            1,
        ),
        ("ResNetConfig", {"depths": [1, 2], "hidden_sizes": [64, 128]}, "", 3),
    ],
)
def test_a_hugging_face_config_is_enough(run, config, sizes, flags, blocks):
    getattr(pytest.importorskip("transformers", minversion="5"), config)(**sizes).save_pretrained("model")
    status, output = run("model", f"{flags} --micro-batch 2")
    assert status == 0 and f"{blocks} blocks" in output, output
    assert ("tokens/s" if flags else "samples/s") in output


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("my models.py", "", "name the function"),
        ("absent.py:build", "", "there is no file absent.py"),
        ("my models.py:absent", "", "has no function `absent`"),
        ("my models.py:broken", "", "KeyError: 'weights'"),
        ("my models.py:nothing", "", "must return an nn.Module"),
        ("my models.py:lightning", "", "needs --seq-len"),
        ("my models.py:tokens", "", "--seq-len for a model that takes tokens"),
        ("my models.py:tokens", "--json absent/plan.json", "cannot write absent/plan.json"),
        ("my models.py:tokens", "--json a --html a", "the same file"),
    ],
)
def test_bad_usage(run, model, flags, message):
    status, output = run(model, flags)
    assert status == 2 and message in output, output


def test_a_lightning_module_that_is_not_ready(stack):
    class Module(pytest.importorskip("lightning").LightningModule):
        def configure_model(self):
            self.net = stack(depth=1)

        def training_step(self, batch):
            return self.net(batch).sum() * self.trainer.max_steps

    module = Module()
    with pytest.raises(ValueError, match=r"call its configure_model\(\) first"):
        rematch.plan(module, torch.ones(1, 64), gpu="A40")
    module.configure_model()
    with pytest.raises(ValueError, match="without a Trainer: give a `loss`"):
        rematch.plan(module, torch.ones(1, 64), gpu="A40")


def test_bad_hugging_face_folders(run, tmp_path):
    pytest.importorskip("transformers").GPT2Config(n_layer=1).save_pretrained("gpt2")
    assert "needs --seq-len" in run("gpt2", "")[1]
    assert "has 1024 positions" in run("gpt2", "--seq-len 2048")[1]
    assert "there is no folder" in run("./absent")[1]
    assert "holds no config.json" in run(".")[1]
    (tmp_path / "gpt2/config.json").write_text("{")
    assert "cannot read the config" in run("gpt2")[1]


def test_the_page_plots_every_micro_batch_and_keeps_names_as_text(run, tmp_path):
    assert run("my models.py:marked_up", "--seq-len 128 --global-batch 4 --html plan.html")[0] == 0
    dom = chromium(tmp_path / "plan.html")
    assert "<img" not in dom and "&lt;img src=x&gt;" in dom
    assert re.findall(r"<title>micro-batch (\d), planned", dom) == ["1", "2", "4"]
    assert dom.count('class="ring"') == dom.count('<tr class="chosen"') == 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the manual's output is torch 2.13's")
def test_the_manuals_answer_is_what_the_command_prints(run, monkeypatch):
    manual = (ROOT / "docs/planner.md").read_text()
    model, flags, expected = re.search(
        r"\$ rematch plan --model (\S+) (.*?)\n(.*?)```", manual, re.DOTALL
    ).groups()
    monkeypatch.chdir(ROOT)
    assert run(model, flags) == (0, expected)


def test_the_manuals_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/planner.md").read_text(), re.DOTALL)[1], scope)
    assert any(block.recompute for block in scope["plan"].blocks)
    assert all(each.grad is not None for each in scope["model"].parameters())
