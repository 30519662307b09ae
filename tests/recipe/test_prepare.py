"""pretrain/prepare.py: from documents to packed files."""

import gzip
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from forked import column, train
from tokenizers import Tokenizer

import documents
from errors import RecipeError
from prepare import prepare
from processes import ROOT, python

TEXTS = ["the cat sat", "on the\nmat, “café” 猫", "the end"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
RAW = LINES.encode()


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def unpacked(folder, tokenizer):
    """The documents in a folder of packed files, read without the recipe's own reader."""
    ids = np.concatenate([np.fromfile(path, "<u2", offset=24) for path in sorted(folder.iterdir())])
    text = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).decode(
        ids.tolist(), skip_special_tokens=False
    )
    assert text.endswith("<end>")
    return text.split("<end>")[:-1]


@pytest.fixture
def run(tmp_path, tokenizer):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content)
        prepare([tmp_path / name], str(tokenizer), tmp_path / "out", **{"workers": 1, **options})
        return unpacked(tmp_path / "out", tokenizer)

    return run


FORMS = {
    "plain.jsonl": RAW,
    "packed.jsonl.gz": gzip.compress(RAW),
    "members.json.gz": gzip.compress(RAW[:20]) + gzip.compress(RAW[20:]),
    "frames.jsonl.zst": zstandard.compress(RAW[:20]) + zstandard.compress(RAW[20:]),
    "unpacked-by-a-browser.jsonl.gz": RAW,
    "WINDOWS.JSONL": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "misnamed.jsonl": gzip.compress(RAW),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0" + bytes(4) + zstandard.compress(RAW),
    "wide.jsonl.gz": gzip.compress(LINES.encode("utf-32")),
    "big-endian.jsonl": ("\ufeff" + LINES).encode("utf-16-be"),
    "gaps.jsonl": RAW + b'{"text": null}\n{"text": " "}',
    "table.parquet": parquet(id=[1, 2, 3, 4], text=[*TEXTS, None]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(run, name):
    assert run(name, FORMS[name]) == TEXTS


def test_other_encodings_and_keys_are_options(run):
    assert run(
        "a.jsonl", '{"body": "café \\ud800"}'.encode("cp1252"), encoding="cp1252", text_key="body"
    ) == ["café \ufffd"]


@pytest.mark.parametrize("name", ["book.txt", "book.jsonl"])
def test_a_long_document_passes_through_workers_whole_and_in_order(run, tmp_path, monkeypatch, name):
    monkeypatch.setattr(documents, "PIECE", 64)
    book = "".join(f"line {number} of the book\n" for number in range(300)) + "x" * 200
    content = book.replace("\n", "\r\n") if name.endswith("txt") else json.dumps({"text": book})
    assert run(name, content.encode(), workers=3, tokens_per_file=1000) == [book]
    *full, last = [path.read_bytes() for path in sorted((tmp_path / "out").glob("train_000000000?.bin"))]
    assert {file[:24] for file in full} == {b"LITPKDS\1" + bytes(7) + b"\x08" + (1000).to_bytes(8, "little")}
    assert int.from_bytes(last[16:24], "little") * 2 == len(last) - 24


def test_memory_does_not_grow_with_the_corpus(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(documents, "PIECE", 4096)
    peaks = []
    for size in (1, 1, 30):
        (tmp_path / "a.txt").write_text("the cat sat on a log\n" * 4000 * size)
        tracemalloc.start()
        prepare(
            [tmp_path / "a.txt"],
            str(tokenizer),
            tmp_path / str(len(peaks)),
            workers=1,
            tokens_per_file=20_000,
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (tmp_path / "a.txt").stat().st_size / 5


BAD = {
    "cut.jsonl": (RAW[:-9], "line 3 is not one whole JSON object"),
    "array.json": (b'[{"text": "a"}]', "line 1 starts a JSON array"),
    "key.jsonl": (RAW + b'{"content": "a"}', r"line 4 has no key 'text'.*\['content'\]"),
    "number.jsonl": (b'{"text": 3}', "line 1: 'text' holds int"),
    "cut.jsonl.gz": (gzip.compress(RAW)[:-12], "Truncated"),
    "cut.jsonl.zst": (zstandard.compress(RAW)[:-12], "Truncated"),
    "latin.txt": ("un café".encode("cp1252") + b" noir", "not utf-8 text near b'un caf.*--encoding"),
    "binary.txt": (b"a\0b", "NUL"),
    "unmarked.txt": ("the cat".encode("utf-16-le"), "NUL.*--encoding utf-16-le"),
    "column.parquet": (parquet(body=["a"]), r"no column 'text'.*\['body'\]"),
    "cut.parquet": (parquet(text=TEXTS)[:-9], "Parquet"),
    "sheet.xlsx": (b"PK", "unknown kind"),
    "empty.txt": (b"", ""),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named_and_leaves_no_output(run, tmp_path, name):
    content, cause = BAD[name]
    with pytest.raises(RecipeError, match=f"{name}.*{cause}"):
        run(name, content, tokens_per_file=2)
    assert not list(tmp_path.glob("out/*"))


def test_bad_records_can_be_skipped_and_are_counted(run, capsys):
    assert run("a.jsonl", b"{oops\n" + RAW + b'{"text": ""}', skip_bad_records=True) == TEXTS
    assert "1 empty and 1 malformed" in capsys.readouterr().out


def test_earlier_output_is_not_overwritten(run, tmp_path, tokenizer):
    run("a.txt", b"first")
    with pytest.raises(RecipeError, match=r"train_0000000000\.bin exists already"):
        run("b.txt", b"second")
    assert unpacked(tmp_path / "out", tokenizer) == ["first"]


def test_tokenizer_trouble_is_named(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("the cat")
    arguments = {"inputs": [tmp_path / "a.txt"], "out_dir": tmp_path / "out", "workers": 1}
    with pytest.raises(RecipeError, match=r"cannot load the tokenizer .*absent"):
        prepare(tokenizer=str(tmp_path / "absent"), **arguments)
    with pytest.raises(RecipeError, match="--separator"):
        prepare(tokenizer=str(tokenizer / "tokenizer.json"), **arguments)
    prepare(tokenizer=str(tokenizer / "tokenizer.json"), separator="<end>", **arguments)
    assert unpacked(tmp_path / "out", tokenizer) == ["the cat"]


def test_the_command_makes_data_that_the_recipe_trains_on(tmp_path, tokenizer):
    (tmp_path / "corpus" / "more").mkdir(parents=True)
    (tmp_path / "corpus" / "more" / "a.jsonl").write_bytes(RAW * 50)
    (tmp_path / "corpus" / "logo.png").write_bytes(b"")
    made = python(
        ROOT / "pretrain/prepare.py",
        tmp_path / "corpus",
        "--tokenizer",
        tokenizer,
        "--out_dir",
        tmp_path / "data",
    )
    assert made.returncode == 0, made.stdout
    assert "100%" in made.stdout and "logo.png" in made.stdout
    advised = made.stdout.partition("Train with ")[2].split()
    train(tmp_path / "run", *advised, "--max_steps=12", "--warmup_steps=1")
    assert column(tmp_path / "run")[-1] < column(tmp_path / "run")[0] / 2
