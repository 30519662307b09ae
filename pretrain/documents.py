"""Reading documents from text, JSON Lines and Parquet files, a bounded piece at a time."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TextIO

import filetype
import pyarrow as pa
import pyarrow.parquet as pq

from errors import RecipeError

KINDS = {
    **dict.fromkeys([".txt", ".text", ".md", ".rst"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    ".parquet": "parquet",
}
COMPRESSED = {".gz", ".zst", ".zstd"}
CODECS = {"gz": "gzip", "zst": "zstd"}  # filetype's names, and pyarrow's
PIECE = 2**18  # characters


class Piece(NamedTuple):
    text: str
    ends_document: bool


def kind(path: Path) -> str | None:
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return KINDS.get(name.suffix.lower())


def find(inputs: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The files to read, each once, and the files in the given folders that are of no known kind."""
    known = f"{', '.join(KINDS)} (also with {', '.join(sorted(COMPRESSED))})"
    files: dict[Path, Path] = {}
    others = []
    for given in inputs:
        if given.is_dir():
            inside = sorted(path for path in given.rglob("*") if path.is_file())
            inside = [
                path for path in inside if not any(p.startswith(".") for p in path.relative_to(given).parts)
            ]
            found = [path for path in inside if kind(path)]
            others += [path for path in inside if not kind(path)]
            if not found:
                raise RecipeError(f"{given} holds no file that ends in {known}")
        elif not given.is_file():
            raise RecipeError(f"{given} does not exist")
        elif not kind(given):
            raise RecipeError(f"{given} is of an unknown kind: its name must end in {known}")
        else:
            found = [given]
        files.update((path.resolve(), path) for path in found)
    return list(files.values()), others


@dataclass
class Reader:
    text_key: str = "text"
    encoding: str = "utf-8"
    skip_bad_records: bool = False
    position: int = field(default=0, init=False)  # bytes read of the present file
    empty: int = field(default=0, init=False)
    bad: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise RecipeError(f"--encoding {self.encoding} is unknown") from None

    def pieces(self, path: Path) -> Iterator[Piece]:
        self.position = 0
        try:
            if kind(path) == "parquet":
                yield from self._parquet(path)
                return
            with pa.OSFile(str(path)) as raw, self._decoded(raw) as stream:
                for piece in (self._text if kind(path) == "text" else self._json_lines)(path, stream):
                    self.position = raw.tell()
                    yield piece
        except UnicodeDecodeError as error:
            near = error.object[max(error.start - 30, 0) : error.end + 10]
            raise RecipeError(
                f"{path} is not {error.encoding} text near {near!r}: name its own, as in --encoding cp1252"
            ) from error
        except (OSError, pa.ArrowException) as error:
            raise RecipeError(f"cannot read {path}: {error}") from error

    def _decoded(self, raw: pa.NativeFile) -> TextIO:
        """Compression and encoding are told from the first bytes, which are right more often than a name."""
        start = raw.read(2**16)  # Zstandard's signature may follow a frame of metadata.
        raw.seek(0)
        codec = next(
            (codec for name, codec in CODECS.items() if filetype.get_type(ext=name).match(start)), None
        )
        stream = io.BufferedReader(pa.CompressedInputStream(raw, codec) if codec else raw)
        found = json.detect_encoding(stream.peek(4))
        marked = found in ("utf-8-sig", "utf-16", "utf-32")  # Its other answers are guesses, without a mark.
        return io.TextIOWrapper(stream, encoding=found if marked else self.encoding)

    def _text(self, path: Path, stream: TextIO) -> Iterator[Piece]:
        """The whole file is one document."""
        held, whole = "", True
        while more := stream.read(PIECE):
            if "\0" in more:
                raise RecipeError(f"{path} holds NUL characters: it is binary, or needs --encoding utf-16-le")
            held += more
            while len(held) > PIECE:
                cut = _seam(held, 0)
                yield Piece(held[:cut], False)
                held, whole = held[cut:], False
        if whole and not held.strip():
            self.empty += 1
        else:
            yield Piece(held, True)

    def _json_lines(self, path: Path, stream: TextIO) -> Iterator[Piece]:
        for number, line in enumerate(stream, start=1):
            line = line.lstrip("\ufeff").strip()  # Joined files have a byte-order mark at each seam.
            if not line:
                continue
            where = f"{path}, line {number}"
            if line.startswith("["):
                self._refuse(f"{where} starts a JSON array: write one object a line, as `jq -c '.[]'` does")
                continue
            try:
                record = json.loads(line, strict=False)
            except json.JSONDecodeError as error:
                self._refuse(f"{where} is not one whole JSON object ({error.msg}, column {error.colno})")
                continue
            if not isinstance(record, dict):
                self._refuse(f"{where} is not a JSON object")
            elif self.text_key not in record:
                self._refuse(f"{where} has no key {self.text_key!r}: choose --text_key from {list(record)}")
            else:
                yield from self._document(record[self.text_key], where)

    def _parquet(self, path: Path) -> Iterator[Piece]:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            if self.text_key not in (names := file.schema_arrow.names):
                raise RecipeError(f"{path} has no column {self.text_key!r}: choose --text_key from {names}")
            row, size = 0, path.stat().st_size
            for batch in file.iter_batches(256, columns=[self.text_key], use_threads=False):
                for value in batch.column(0).to_pylist():
                    row += 1
                    self.position = size * row // file.metadata.num_rows
                    text = value.decode(self.encoding) if isinstance(value, bytes) else value
                    yield from self._document(text, f"{path}, row {row}")

    def _document(self, text: object, where: str) -> Iterator[Piece]:
        if text is not None and not isinstance(text, str):
            self._refuse(f"{where}: {self.text_key!r} holds {type(text).__name__}, not text")
        elif text is None or not text.strip():
            self.empty += 1
        else:
            # JSON can spell half of a surrogate pair, which no tokenizer takes: it becomes U+FFFD.
            text, start = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), 0
            while len(text) - start > PIECE:
                cut = _seam(text, start)
                yield Piece(text[start:cut], False)
                start = cut
            yield Piece(text[start:], True)

    def _refuse(self, message: str) -> None:
        if not self.skip_bad_records:
            raise RecipeError(f"{message}. --skip_bad_records leaves such records out")
        self.bad += 1


def _seam(text: str, start: int) -> int:
    """Where to end a piece: before a space if there is one, where most tokenizers start a token anyway."""
    cuts = (text.rfind(gap, start + 1, start + PIECE) for gap in " \n")
    return next((cut for cut in cuts if cut > 0), start + PIECE)
