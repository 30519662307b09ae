"""Files that the release wrote still open, and mean what they meant."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from forked import NO_PLOT, RECIPE, Job

import checkpoint
from packed import PackedFile
from processes import ROOT, python
from release.pinned import DOCUMENTS, FILES, SPECK, TRAINING, WORDS, write_corpus

DATA = FILES / "train_0000000000.bin"
RELEASES = pytest.mark.parametrize("release", [FILES, FILES / "89cb040"], ids=["1cf5fe3", "89cb040"])
PROSE = {"headline", "notes", "fix", "label"}  # These may be reworded.


def assert_same_fields(now, released, fields):
    """Each released field has its type. Unless it is prose or holds records, it has its value too."""
    for name in fields:
        assert type(now[name]) is type(released[name]), name
        if name in PROSE:
            assert all(isinstance(part, str) for part in now[name]), name
        elif name not in ("findings", "locations"):
            assert now[name] == released[name], name


@RELEASES
def test_the_same_script_gives_the_same_report(release, tmp_path):
    shutil.copy(FILES / "train.py", tmp_path)
    done = python("-m", "rematch", "explain", "--json", "report.json", "train.py", cwd=tmp_path)
    assert done.returncode == 1, done.stdout
    now, released = (json.loads((folder / "report.json").read_text()) for folder in (tmp_path, release))
    fields = json.loads((FILES / "surface.json").read_text())["fields"]
    assert_same_fields(now, released, fields["report"])
    [new], [old] = now["findings"], released["findings"]
    assert_same_fields(new, old, fields["finding"])
    places = {place["line"]: {**place, "file": Path(place["file"]).name} for place in new["locations"]}
    for place in old["locations"]:
        assert_same_fields(places[place["line"]], place, fields["location"])


def test_packed_data_gives_its_tokens():
    file = PackedFile.open(DATA)
    words = [WORDS[token] for token in file.read(0, file.count)]
    assert " ".join(words) == " ".join(f"{document} <end>" for document in DOCUMENTS)


def test_the_same_corpus_is_packed_into_the_same_bytes(tmp_path):
    done = Job(ROOT / "pretrain/prepare.py", *write_corpus(tmp_path), "--out_dir", tmp_path).finish()
    assert done.returncode == 0, done.stdout
    assert (tmp_path / DATA.name).read_bytes() == DATA.read_bytes()


def test_a_save_gives_its_tensors():
    path = FILES / "step-00000002.pth"
    read, stored = checkpoint.read(path), torch.load(path, weights_only=True)
    torch.testing.assert_close(
        (read.model, read.optimizer), (stored["model"], stored["optimizer"]), rtol=0, atol=0
    )


@RELEASES
def test_a_save_resumes_and_arrives_where_the_release_did(release, tmp_path):
    options = "--resume", release / "step-00000002.pth", "--train_data_dir", FILES, "--out_dir", tmp_path
    done = Job(RECIPE, *TRAINING, *options, before=NO_PLOT + SPECK).finish()
    assert done.returncode == 0, done.stdout
    assert "at step 2, sample 8" in done.stdout and "note:" not in done.stdout
    now, released = (
        torch.load(folder / "step-00000004.pth", weights_only=True) for folder in (tmp_path, release)
    )
    for name, value in released.items():
        if name in ("model", "optimizer"):
            torch.testing.assert_close(now[name], value)  # Processors round differently.
        elif isinstance(value, dict):
            assert value.items() <= now[name].items(), name
        else:
            assert now[name] == value, name
