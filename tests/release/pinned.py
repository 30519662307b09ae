"""What the releases wrote: commit 1cf5fe3 in files/, and later ones in its folders. They are never written again.

`surface.json` lists what the manual has shown.

To pin a release, run this with the path of its checkout. It writes with that checkout's code:

    python tests/release/pinned.py CHECKOUT FOLDER
"""

import builtins
import dataclasses
import importlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FILES = Path(__file__).with_name("files")
MODULES = ["rematch", "rematch.lightning", "rematch.planner"]
COMMANDS = ["rematch", "rematch explain", "rematch run", "rematch plan"]
TOOLS = ["tinyllama.py", "prepare.py", "export.py"]

WORDS = ["<end>", "<pad>", "the", "cat", "sat", "on", "a", "mat", "dog", "ran", "to", "it"]
DOCUMENTS = ["the cat sat on a mat", "a dog ran to it", "it sat on the dog", "the cat ran"] * 8

# The smallest built-in model would give a save of 5 MB.
SPECK = (
    "import config\n"
    "config.MODELS['speck'] = config.ModelConfig(\n"
    "    layers=1, width=8, heads=2, query_groups=1, mlp_width=16, vocab_size=12, context=8\n"
    ")\n"
)
TRAINING = [
    *("--model_name=speck", "--global_batch_size=4", "--micro_batch_size=2", "--learning_rate=0.01"),
    *("--warmup_steps=1", "--max_steps=4", "--save_interval=2", "--precision=32-true", "--devices=1"),
]


def arguments(function):
    """Each public parameter's name, kind and, if it has one, default."""
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        if not name.startswith("_") and name != "self":
            found.append({"name": name, "kind": parameter.kind.name})
            if (default := parameter.default) is not parameter.empty:
                found[-1]["default"] = (
                    default if isinstance(default, str | int | float | None) else repr(default)
                )
    return found


def describe(value):
    """A function's arguments. For a class also its built-in bases, and the members that rematch defines."""
    if not inspect.isclass(value):
        return {"arguments": arguments(value)}
    own = [base for base in value.__mro__ if base.__module__.startswith("rematch")]
    names = {name for base in own for name in vars(base)}
    names |= {field.name for field in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else set()
    names = sorted(name for name in names if not name.startswith("_"))
    methods = [name for name in names if inspect.isroutine(getattr(value, name, None))]
    return {
        "arguments": arguments(value),
        "bases": [base.__name__ for base in value.__mro__ if hasattr(builtins, base.__name__)],
        "attributes": [name for name in names if name not in methods],
        "methods": {name: arguments(getattr(value, name)) for name in methods},
    }


def flags(help_text):
    """The long options that `--help` names."""
    return sorted(set(re.findall(r"--[\w-]+", help_text)))


def causes(root):
    return re.findall(r"^## `(.*)`$", (root / "docs/causes.md").read_text(), re.M)


def _python(*args, status=0):
    done = subprocess.run([sys.executable, *map(str, args)], stdout=subprocess.PIPE, text=True)
    assert done.returncode == status, done.stdout
    return done.stdout


def _write_report(folder):
    shutil.copy(FILES / "train.py", ".")
    _python("-m", "rematch", "explain", "--json", "report.json", "train.py", status=1)
    text = Path("report.json").read_text().replace(f"{Path.cwd()}/", "")
    (folder / "report.json").write_text(text)
    return json.loads(text)


def write_corpus(folder):
    """Write DOCUMENTS and a tokenizer of WORDS, and return the arguments with which prepare.py packs them."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    return [
        folder / "corpus.jsonl",
        "--tokenizer",
        folder / "tokenizer.json",
        "--separator=<end>",
        "--workers=1",
    ]


def _write_data_and_saves(recipe, folder):
    _python(recipe / "prepare.py", *write_corpus(Path.cwd()), "--out_dir=data")
    run = f"{SPECK}import runpy; runpy.run_path({str(recipe / 'tinyllama.py')!r}, run_name='__main__')"
    _python("-c", run, *TRAINING, "--train_data_dir=data", "--out_dir=out")
    for path in [*Path("data").glob("*.bin"), *Path("out").glob("*.pth")]:
        shutil.copy(path, folder)


def _write_surface(root, report, folder):
    modules = map(importlib.import_module, MODULES)
    finding = report["findings"][0]
    surface = {
        "names": {
            f"{module.__name__}.{name}": describe(getattr(module, name))
            for module in modules
            for name in module.__all__
        },
        "flags": {command: flags(_python("-m", *command.split(), "--help")) for command in COMMANDS}
        | {tool: flags(_python(root / "pretrain" / tool, "--help")) for tool in TOOLS},
        "causes": causes(root),
        "fields": {"report": [*report], "finding": [*finding], "location": [*finding["locations"][0]]},
    }
    text = re.sub(
        r'\{\s+("name"[^{}]*?)\s+\}', lambda m: f"{{{' '.join(m[1].split())}}}", json.dumps(surface, indent=1)
    )
    (folder / "surface.json").write_text(text + "\n")


if __name__ == "__main__":
    root, folder = (Path(word).resolve() for word in sys.argv[1:])
    sys.path.insert(0, str(root / "src"))
    os.environ.update(PYTHONPATH=f"{root / 'src'}{os.pathsep}{root / 'pretrain'}", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _write_data_and_saves(root / "pretrain", folder)
        _write_surface(root, _write_report(folder), folder)
