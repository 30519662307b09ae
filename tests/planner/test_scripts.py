"""`rematch plan SCRIPT` and `rematch run --plan`, on scripts as people write them."""

import json
import os
import re
import textwrap

import pytest
import torch

import plan_scripts
from processes import QUICK_START, python, torchrun
from rematch.cli import main
from rematch.cli.plan import split

MODEL = """
import os, sys, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, x):
        os.write(1, b"<block>")  # `rematch run` would undo a count
        return x + self.mlp(x)

class Model(nn.Module):
    def __init__(self, depth=3, run=lambda block, x: block(x)):
        super().__init__()
        self.tokens, self.head, self.run = nn.Embedding(100, 64), nn.Linear(64, 100), run
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x)

def loss_of(logits, ids):
    return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())

torch.manual_seed(0)
ids = torch.randint(100, (4, 32))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(source, start=MODEL):
    with open("train.py", "w") as file:
        file.write(start + textwrap.dedent(source))


def rematch(*words, status=0, **options):
    done = python("-m", "rematch", *words, **options)
    assert done.returncode == status, done.stdout
    return " ".join(done.stdout.split())


def plan(*words, **options):
    text = rematch("plan", "--gpu", "A100", "--json", "plan.json", *words, **options)
    with open("plan.json") as file:
        return text, json.load(file)


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    pytest.importorskip("transformers", minversion="5")
    folder = tmp_path_factory.mktemp("scripts")
    plan_scripts.prepare(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "needs", "mebibytes"),
    [("plain", "torch", 42), ("sft", "trl", 56), ("lightning", "lightning", 48)],
)
def test_the_peak_is_predicted_and_the_weights_stay(pretrained, name, needs, mebibytes, monkeypatch):
    pytest.importorskip(needs)
    monkeypatch.setenv("PYTHONPATH", str(QUICK_START), prepend=os.pathsep)
    row = plan_scripts.check(pretrained, name, mebibytes << 20)
    # `run` holds up to 0.5 MB of fingerprints in its first steps, which is 1% of a job this small.
    assert row["predicted"] == pytest.approx(row["measured"], rel=0.02)
    assert (
        row["measured"] <= row["budget"]
        and row["unequal"] == []
        and "recompute" in row["text"].partition("Use micro")[2][:200]
    )
    assert "rematch: warning" not in row["text"] and not (pretrained / "never.pt").exists()


def test_qlora_of_8b_under_deepspeed_needs_no_weights_and_no_gpu(pretrained, folder):
    pytest.importorskip("peft")
    plan_scripts.prepare(folder, plan_scripts.LLAMA_8B | {"num_hidden_layers": 2})
    write(
        """
        import peft, torch, transformers as t
        nf4 = t.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = t.AutoModelForCausalLM.from_pretrained(
            "model", quantization_config=nf4, device_map={"": 0}, attn_implementation="flash_attention_2"
        )
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(r=8))
        zero = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
        arguments = t.TrainingArguments(
            "out", per_device_train_batch_size=2, bf16=True, optim="paged_adamw_8bit", deepspeed=zero
        )
        samples = [{"input_ids": [5] * n, "labels": [5] * n} for n in (30, 40, 300, *[20] * 50)]
        collator = t.DataCollatorForSeq2Seq(t.AutoTokenizer.from_pretrained("model"))
        t.Trainer(model, arguments, collator, samples).train()
        """,
        start="",
    )
    text, made = plan("--devices", "2", "--micro-batch", "1", "train.py")
    setup = made["setup"]
    assert (setup["strategy"], setup["offload"], setup["global_batch"]) == ("zero2", ["optimizer"], 4)
    assert (setup["seq_len"], setup["precision"], setup["optimizer"]) == (300, "bf16-mixed", "AdamW8bit")
    assert made["model"]["attention"] == "flash_attention_2" and "nf4" in made["model"]["weight_dtype"]
    assert made["model"]["trainable"] == 2 * 8 * (4096 + 4096 + 4096 + 1024)
    assert "per_device_train_batch_size=1 and gradient_accumulation_steps=2" in text


def test_a_loop_is_read_and_does_no_harm(folder):
    (folder / "out").mkdir()
    for name in "out/last.pt", "log.txt", "best.pt":
        (folder / name).write_text("precious")
    write("""
        import atexit, os, shutil
        shutil.rmtree("out"); os.makedirs("out")
        print("started", file=open("log.txt", "w"), flush=True)
        model = Model(run=lambda block, x: checkpoint(lambda x: block(x), x, use_reentrant=True))
        model.tokens.requires_grad_(False)
        with open("best.tmp", "wb") as file:
            torch.save(model.state_dict(), file)
        os.replace("best.tmp", "best.pt")
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1, momentum=0.9)
        atexit.register(lambda: open("exited", "w"))
        try:
            for step in range(1, 9):
                with torch.autocast("cuda", torch.float16):
                    logits = model(ids)
                loss = nn.functional.cross_entropy(logits.view(4 * 32, 100), ids.view(128))
                assert torch.isfinite(loss), f"{loss:.2f}"
                loss.backward()
                torch.save(loss, "made-up.pt")
                if step % 2 == 0:
                    optimizer.step()
                    open("stepped", "w")
        finally:
            open("finally", "w")
    """)
    text, made = plan("--seq-len", "64", "train.py")
    setup = made["setup"]
    assert (setup["precision"], setup["optimizer"], setup["global_batch"]) == ("16-mixed", "SGD", 8)
    assert [each["micro_batch"] for each in made["candidates"]] == [1, 2, 4, 8]
    assert (
        setup["sample_elements"] == 64 * 64
        and made["model"]["parameters"] - made["model"]["trainable"] == 6400
    )
    assert "micro-batch 4, accumulated 2 times; 32 tokens" in text and "3 of 3 blocks checkpointed" in text
    assert "--seq-len replaced what was read" in text
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    assert files.keys() == {"train.py", "plan.json", "out/last.pt", "log.txt", "best.pt"}
    assert {files[name].read_text() for name in ("out/last.pt", "log.txt", "best.pt")} == {"precious"}


def test_the_plan_replaces_checkpoints_of_blocks_and_no_others(folder):
    write("""
        model = Model(int(sys.argv[1]), lambda block, x: checkpoint(lambda x: block(x), x, use_reentrant=False))
        optimizer = torch.optim.AdamW(model.parameters())
        for size in (4, 4, 8):
            batch = ids.repeat(size // 4, 1)
            logged = lambda logits: (os.write(1, b"<loss>"), loss_of(logits, batch))[1]
            checkpoint(logged, model(batch), use_reentrant=False).backward()
            optimizer.step()
            os.write(1, b"<step>")
    """)
    plan("--checkpointing", "none", "train.py", "3")
    text = rematch("run", "--plan", "plan.json", "train.py", "3")
    last = text.split("<step>")[-2]
    assert last.count("<block>") == 3 and last.count("<loss>") >= 2
    assert text.count("warning") == 1 and "this batch is 2.00 times the size" in text
    text = rematch("run", "--plan", "plan.json", "train.py", "2", status=2)
    assert "it has no module `blocks.2`" in text and "<step>" not in text


ON_A_CARD = """
    device = sys.argv[1]
    if device == "cuda":
        assert torch.cuda.is_available() and torch.cuda.is_bf16_supported()
        torch.cuda.set_device(0)
        card = torch.cuda.get_device_properties(0)
        assert (card.name, card.total_memory, card.major) == ("L4", 45 << 29, 8)
        torch.distributed.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=0, world_size=1)
        torch.distributed.barrier(device_ids=[0])
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            ids = ids.pin_memory().to("cuda:0", non_blocking=True)
        torch.cuda.current_stream().wait_stream(stream)
    data = torch.rand(1 << 22, device=device, generator=torch.Generator(device))
    model = Model(run=lambda block, x: block(x + torch.zeros(64, device=device))).to(device)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device)
    for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids.repeat(3, 1)), 4, pin_memory=True):
        with torch.autocast(device, torch.float16):
            loss = loss_of(model(batch), batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_script_for_cuda_sees_the_card_and_what_it_puts_there_counts(folder):
    write(ON_A_CARD)
    assert python("train.py", "cuda").returncode != 0
    peaks = [
        plan("--gpu", "L4", "train.py", device)[1]["stock"][-1]["peak_bytes"] for device in ("cuda", "cpu")
    ]
    assert peaks[0] - peaks[1] == pytest.approx(4 << 22, rel=0.001)


PARTS = """
    class Config(dict):
        __getattr__ = dict.__getitem__
    class Optimizers(torch.optim.Optimizer):
        def __init__(self, parts, kind):
            self.each = [kind(part.parameters()) for part in parts]
            super().__init__([weight for part in parts for weight in part.parameters()], {})
        def step(self):
            for optimizer in self.each:
                optimizer.step()
    body, head = Model(run=lambda block, x: block(x) * body.config.gain), nn.Linear(100, 3000)
    body.config, optimizer = Config(gain=2), Optimizers([body, head], torch.optim.AdamW)
    def loader(lengths):
        pad = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return torch.utils.data.DataLoader([torch.ones(n, dtype=torch.long) for n in lengths], 4, collate_fn=pad)
    with torch.no_grad():
        for batch in loader([8] * 8):
            body(batch)
    for step, batch in enumerate(loader([20, 30, 25, 20] * 3 + [500, 20, 20, 20] * 2)):
        hidden = body(batch)
        pieces = [piece.detach().requires_grad_() for piece in hidden.split(128, 1)]
        for piece, labels in zip(pieces, batch.split(128, 1)):
            loss_of(head(piece), labels).backward()
        hidden.backward(torch.cat([piece.grad for piece in pieces], 1))
        del hidden, pieces, piece
        if step % 2 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
"""


def test_a_loop_of_several_parts_with_a_loss_in_pieces(folder, monkeypatch):
    pytest.importorskip("safetensors")
    write(PARTS)
    text, made = plan("--gpu", "cpu", "--micro-batch", "4", "--checkpointing", "full", "train.py")
    assert (
        "accumulated 2 times; 500 tokens a sample, the longest of its 20" in text
        and "zeroed in place" in text
    )
    assert [block["name"] for block in made["blocks"]] == [f"Model_1.blocks.{at}" for at in range(3)]
    monkeypatch.setenv("PRECISION", "32")
    measure = plan_scripts.__file__, "--measure", "train.py"
    assert "checkpoints 3 of 3 blocks" in rematch("run", "--plan", "plan.json", *measure)
    measured = int((folder / "peak.txt").read_text())
    assert measured <= made["candidates"][0]["peak_bytes"] <= 1.1 * measured


def test_flex_attention_is_planned_as_fused_attention(folder):
    write("""
        from torch.nn.attention.flex_attention import flex_attention
        attend = torch.compile(flex_attention)
        model = Model(run=lambda block, x: block(attend(*[x[:, None]] * 3)[:, 0]))
        batch = ids.repeat(1, 128)
        loss_of(model(batch), batch).backward()
    """)
    scores = 4 * 4096**2 * 4
    assert plan("--micro-batch", "4", "train.py")[1]["candidates"][0]["peak_bytes"] < scores


def test_check_fails_once_the_script_has_outgrown_its_plan(folder):
    write("""
        model, batch = Model(int(sys.argv[1])), ids.repeat(int(sys.argv[2]), 1)
        optimizer = torch.optim.AdamW(model.parameters())
        loss_of(model(batch), batch).backward()
        optimizer.step()
    """)
    plan("--memory", "32MiB", "train.py", "3", "4")
    assert "The script fits plan.json" in rematch("plan", "--check", "plan.json", "train.py", "3", "4")
    assert "no longer fits" in rematch("plan", "--check", "plan.json", "train.py", "3", "64", status=1)
    assert "no longer applies" in rematch("plan", "--check", "plan.json", "train.py", "2", "4", status=1)


def test_ranks_under_fsdp(folder):
    write("""
        from torch.distributed import fsdp
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
        torch.distributed.init_process_group("gloo")
        policy = fsdp.wrap.ModuleWrapPolicy({Block})
        model = fsdp.FullyShardedDataParallel(Model(), auto_wrap_policy=policy, device_id=torch.device("cpu"))
        apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
        optimizer = torch.optim.AdamW(model.parameters())
        loss = loss_of(model(ids), ids)
        loss.backward()
        torch.distributed.all_reduce(loss.detach())
        optimizer.step()
        os.write(1, b"<step>")
        torch.distributed.barrier()
        os._exit(0)
    """)
    text, made = plan("--checkpointing", "none", *torchrun(2), "train.py")
    assert (made["setup"]["strategy"], made["setup"]["devices"], made["setup"]["global_batch"]) == (
        "fsdp",
        2,
        8,
    )
    assert "3 of 3 blocks checkpointed" in text
    assert rematch("run", "--plan", "plan.json", *torchrun(2), "train.py").count("<block>") == 2 * 3


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [
        ("torch.zeros(1).type(torch.cuda.FloatTensor)", "this needs CUDA, and there is none here"),
        (
            "import torch.distributed.tensor.parallel as tp; tp.parallelize_module(Model())",
            "`rematch run --memory auto` needs no plan",
        ),
    ],
)
def test_a_script_that_cannot_be_followed_gets_its_line(folder, last_line, expected):
    if "cuda" in last_line and torch.cuda.is_available():
        pytest.skip("needs a machine without CUDA")
    write(last_line)
    text = rematch("plan", "--gpu", "A100", "train.py", status=2)
    assert f"error: train.py:{MODEL.count(chr(10)) + 1} {last_line}" in text and expected in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--precision bf61 train.py", "unknown precision"),
        ("--gpu A1000 --model gpt2", "unknown GPU"),
        ("--offload optimizer wieghts train.py", "unknown offload"),
        ("--strategy tp train.py", "cannot be planned"),
        ("--interconnect fast train.py", "unless it is one of"),
        ("--micro-batch 0 train.py", "positive whole number"),
        ("--micro-bach 2 train.py", "unrecognized arguments"),
        ("--json train.py train.py", "will not write a plan over"),
        ("--model gpt2 train.py", "not both"),
        ("absent.py", "no such script"),
        ("", "give a training script"),
    ],
)
def test_bad_usage_is_refused_before_torch_is_imported(folder, words, message):
    write("open('started', 'w')", start="")
    done = python("-X", "importtime", "-m", "rematch", "plan", *words.split())
    assert done.returncode == 2 and message in done.stdout
    assert not re.search(r"\| +torch$", done.stdout, re.M) and not os.path.exists("started")


def test_a_script_that_trains_nothing(folder):
    write("print('hello')", start="")
    assert "no Python that rematch covers imported torch" in rematch("plan", "train.py", status=2)


def test_run_refuses_what_is_no_plan(folder, capsys):
    write("", start="")
    assert main(["run", "--plan", "train.py", "train.py"]) == 2
    assert "train.py: not a plan" in capsys.readouterr().err


def test_a_list_of_names_ends_where_the_script_begins():
    words = ["--lora-targets", "q_proj", "v_proj", "train.py", "--gpu", "3"]
    assert split(words) == (words[:3], words[3:])
    words = ["--sync-every-batch", "--blocks", "A", "B", "torchrun", "--nproc-per-node", "2", "train.py"]
    assert split(words) == (words[:4], words[4:])
