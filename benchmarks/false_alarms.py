"""Does rematch raise a false alarm on real models, or change how they train?

    python benchmarks/false_alarms.py architectures [NAME ...]   # tiny random ones, in both checkpoint modes
    python benchmarks/false_alarms.py architectures --bf16 --device sim
    python benchmarks/false_alarms.py lora                       # downloads SmolLM2-135M (270 MB)

Every loss, gradient and buffer is compared with the run without checkpointing. An alarm is true if stock
checkpointing differs from that run. The exit status is 1 after a false alarm, a missed fault or a failed repair.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from stacks.architectures import job
from trials import Trial, differences, outcome, shallow_backward, snapshot, trial

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 3
FAMILIES = {
    "dense": "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neo gpt_neox gptj gpt_bigcode "
    "opt bloom falcon olmo2 cohere granite starcoder2 stablelm smollm3",
    "encoder": "bert roberta electra distilbert deberta-v2 modernbert",
    "experts": "mixtral qwen2_moe qwen3_moe deepseek_v3 gpt_oss olmoe granitemoe llama4_text phimoe",
    "encoder-decoder": "t5 mt5 bart mbart blenderbot pegasus switch_transformers nllb-moe",
    "recurrent": "mamba mamba2 falcon_mamba jamba recurrent_gemma rwkv qwen3_next lfm2",
    "vision": "vit deit swin swinv2 dinov2 beit vit_mae clip_vision_model siglip_vision_model",
    "audio": "whisper wav2vec2 hubert wavlm wav2vec2-conformer",
}
ROUNDS = "healthy, apart from rounding in autocast's cache"
GOOD = ("healthy", "true alarm, repaired", ROUNDS)


def verdict(result: Trial) -> str:
    if result.repaired:
        return "FAILED REPAIR"
    if not result.report.regions_checked:
        return "NOTHING CHECKED"
    if any(one.cause in ("ineffective", "uncovered") for one in result.report.findings):
        return "FALSE NOTE"
    if result.stock:
        return "true alarm, repaired" if result.report.errors else "MISSED"
    return "FALSE ALARM" if result.report.errors else "healthy"


def agrees_without_cache(training: Callable[[bool], dict]) -> bool:
    """A reentrant call makes its input a leaf. Autocast caches a leaf's cast, so its gradients add up in 16 bits."""
    torch.set_autocast_cache_enabled(False)
    try:
        return not differences(outcome(training, on=False), outcome(training))
    finally:
        torch.set_autocast_cache_enabled(True)


def architectures(names: list[str], bf16: bool, device: str) -> bool:
    counts: Counter[str] = Counter()
    if device == "sim":
        import simulated

        simulated.load()
    for name in names:
        for mode in ("non-reentrant", "reentrant"):
            with shallow_backward():
                training = job(name, bf16=bf16, reentrant=mode == "reentrant", device=device)
                result = trial(training, check_rate=1)
                if (found := verdict(result)) == "MISSED" and bf16 and agrees_without_cache(training):
                    found = ROUNDS
            counts[found] += 1
            print(f"{name:22}{mode:15}{found}", flush=True)
            for label, faults in (("stock", result.stock), ("run", result.repaired)):
                if faults:
                    print(f"    {label}: {len(faults)} differences, first: {faults[0][:200]}")
            for finding in result.report.findings:
                print(f"    {finding.severity}[{finding.cause}] {finding.subject}")
    print(f"{len(names)} architectures:", ", ".join(f"{count} {name}" for name, count in counts.items()))
    return all(name in GOOD for name in counts)


def fine_tune(output: Path, checkpointed: bool) -> None:
    """An ordinary script that knows nothing of rematch. Its text is the opening of this project's licence."""
    import peft

    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.1, target_modules="all-linear")
    model, result = peft.get_peft_model(base, lora), {}
    text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split()[:300])
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 24, 24)]

    class Record(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            result.update(snapshot(model, state.global_step))

    arguments = transformers.TrainingArguments(
        output.parent,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        activation_checkpointing=checkpointed,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Record()])
    result["mean loss"] = torch.tensor(trainer.train().training_loss)
    torch.save(result, output)


def lora() -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def start(label: str, *command: str) -> subprocess.CompletedProcess[str]:
            script = [__file__, "fine-tune", str(folder / label), *["--checkpointed"] * bool(command)]
            done = subprocess.run([sys.executable, *command, *script], capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{label} ended with status {done.returncode}\n{done.stdout}{done.stderr}")
            return done

        start("plain")
        notices = start("run", "-m", "rematch", "run").stderr.count("rematch:")
        start("explain", "-m", "rematch", "explain", "--json", str(folder / "report.json"))
        expected, found = torch.load(folder / "plain"), torch.load(folder / "run")
        report = json.loads((folder / "report.json").read_text())
    wrong = differences(expected, found)
    equal = sum(name in found and torch.equal(tensor, found[name]) for name, tensor in expected.items())
    print(f"{MODEL} with LoRA, {STEPS} steps, mean loss {expected['mean loss']:.4f}")
    print(
        f"run: {len(wrong)} of {len(expected)} tensors differ, {equal} are equal bit for bit; {notices} notices"
    )
    print(f"explain: {len(report['findings'])} findings in {report['regions_checked']} checked calls")
    return not (wrong or notices or report["findings"]) and report["regions_checked"] > 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    command = parser.add_subparsers(dest="command", required=True).add_parser
    sweep = command("architectures")
    sweep.add_argument("--bf16", action="store_true", help="under bfloat16 autocast")
    sweep.add_argument("--device", default="cpu", help="cpu, cuda, or sim for the simulated accelerator")
    sweep.add_argument("names", nargs="*", default=" ".join(FAMILIES.values()).split())
    command("lora")
    script = command("fine-tune")
    script.add_argument("output", type=Path)
    script.add_argument("--checkpointed", action="store_true")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch|transformers")
    transformers.logging.set_verbosity_error()
    if args.command == "fine-tune":
        fine_tune(args.output, args.checkpointed)
        return 0
    return (
        0 if (lora() if args.command == "lora" else architectures(args.names, args.bf16, args.device)) else 1
    )


if __name__ == "__main__":
    sys.exit(main())
