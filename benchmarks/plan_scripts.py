"""`rematch plan SCRIPT` against the CPU allocator's own events while `rematch run --plan` trains that script.

    python benchmarks/plan_scripts.py [NAME ...]

Each budget lies half way from the peak with every block checkpointed to that with none. The weights after
training are compared with those of the script alone. `8b` plans a Llama 3.1 8B config from a script instead.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"
JOBS = {  # the script with its arguments, and its micro-batch
    "plain": (["plain_loop.py", "--out"], 8),
    "plain-accumulated": (
        ["plain_loop.py", "--bf16", "--batch-size", "4", "--accumulation", "2", "--out"],
        4,
    ),
    "trainer": (["trainer_lora.py"], 4),
    "trainer-plain": (["trainer_lora.py", "--no-checkpointing"], 4),
    "sft": (["trl_sft.py", "--cpu"], 4),
    "dpo": (["trl_dpo.py"], 2),
    "lightning": (["lightning_module.py"], 16),
}
SMALL = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2}
LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}


def prepare(folder: Path, sizes: dict[str, object] = SMALL) -> None:
    """The scripts, and the `model` that they load. A large one gets no weights."""
    import tokenizers
    import torch
    import transformers

    shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(509))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: at for at, w in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder / "model")
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], max_position_embeddings=131072, **sizes
    )
    torch.manual_seed(0)
    (transformers.LlamaForCausalLM(config) if sizes is SMALL else config).save_pretrained(folder / "model")


def python(folder: Path, *words: object) -> str:
    done = subprocess.run([sys.executable, *map(str, words)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout + done.stderr


def measure(script: list[str]) -> None:
    """Run the script in this process, and write the allocator's peak to peak.txt."""
    import safetensors
    import torch

    from harness import peak_bytes

    class Copied:
        """transformers trains on weights that are mapped from their file, where no allocator sees them."""

        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __getitem__(self, index):
            return self.inner[index].clone()

        def get_slice(self, name):
            return Copied(self.inner.get_slice(name))

    stock = safetensors.safe_open
    safetensors.safe_open = lambda *args, **options: Copied(stock(*args, **options))
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # The profiler sees only this thread.
    torch.backends.mkldnn.enabled = "16" not in os.environ["PRECISION"]  # See docs/planner.md.
    sys.argv = script
    Path("peak.txt").write_text(str(peak_bytes(lambda: runpy.run_path(script[0], run_name="__main__"))))


def check(folder: Path, name: str, budget: int | None = None) -> dict[str, object]:
    import torch

    script, size = JOBS[name]
    plan = ["-m", "rematch", "plan", "--gpu", "cpu", "--micro-batch", size, "--json", "plan.json"]
    if budget is None:
        python(folder, *plan, *script, "never.pt")
        budget = (
            sum(each["peak_bytes"] for each in json.loads((folder / "plan.json").read_text())["stock"]) // 2
        )
    text = python(folder, *plan, "--memory", budget, "--headroom", "3%", *script, "never.pt")
    made = json.loads((folder / "plan.json").read_text())
    os.environ["PRECISION"] = made["setup"]["precision"]
    text += python(
        folder, "-m", "rematch", "run", "--plan", "plan.json", __file__, "--measure", *script, "planned.pt"
    )
    measured = int((folder / "peak.txt").read_text())
    python(folder, __file__, "--measure", *script, "alone.pt")
    alone, planned = (torch.load(folder / each) for each in ("alone.pt", "planned.pt"))
    return {
        "budget": budget,
        "predicted": made["candidates"][0]["peak_bytes"],
        "measured": measured,
        "unequal": [
            key for key in alone.keys() | planned.keys() if not torch.equal(alone[key], planned[key])
        ],
        "text": text,
    }


def time_8b(folder: Path) -> str:
    prepare(folder, LLAMA_8B)
    lines = []
    for options in (
        "--gpu H100 --devices 8 --strategy fsdp2 --seq-len 4096 trl_sft.py",
        "--gpu A100-80GB --seq-len 2048 trainer_lora.py",
    ):
        watch = "import resource, sys; from rematch.cli import main; status = main(sys.argv[1:]); "
        watch += (
            "used = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]; "
        )
        # This process's own `ru_maxrss` would include that of the benchmark, which started it.
        watch += "own = int(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]); "
        watch += (
            "print(sum(u.ru_utime + u.ru_stime for u in used), used[1].ru_maxrss + own); sys.exit(status)"
        )
        start = time.monotonic()
        output = subprocess.check_output(
            [sys.executable, "-c", watch, "plan", *options.split(), "never.pt"],
            cwd=folder,
            stderr=subprocess.DEVNULL,
        )
        seconds, kibibytes = map(float, output.split()[-2:])
        wall = time.monotonic() - start
        lines.append(
            f"{options}: {seconds:.1f} s of CPU, {wall:.1f} s in all, {kibibytes * 1024 / 1e9:.2f} GB"
        )
    return "\n".join(lines)


def main() -> None:
    from harness import machine

    print(machine(), f"\n{'MiB':20}{'budget':>8}{'predicted':>11}{'measured':>10}{'error':>8}")
    failed = False
    for name in sys.argv[1:] or [*JOBS, "8b"]:
        with tempfile.TemporaryDirectory() as folder:
            if name == "8b":
                print(time_8b(Path(folder)))
                continue
            prepare(Path(folder))
            row = check(Path(folder), name)
        error = row["predicted"] / row["measured"] - 1
        faults = ["over budget"] * (row["measured"] > row["budget"]) + ["off by more than 3%"] * (
            abs(error) > 0.03
        )
        faults += [f"weights differ: {row['unequal']}"] * bool(row["unequal"])
        failed |= bool(faults)
        sizes = "".join(
            f"{row[key] / 2**20:{width}.2f}"
            for key, width in (("budget", 8), ("predicted", 11), ("measured", 10))
        )
        print(f"{name:20}{sizes}{error:+8.2%}  {'; '.join(faults) or 'same weights'}", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    measure(sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main()
