"""Any data file, or a data set on the Hub, as a stream of records."""

import gzip
import hashlib
import io
import json
import re
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.extras import require
from shardwise.finetune.data import tables
from shardwise.finetune.data.json_values import json_values
from shardwise.finetune.data.text import read_pieces, whole_lines
from shardwise.finetune.options import DataFormat

_SUFFIXES = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), DataFormat.JSON),
    **dict.fromkeys((".csv", ".tsv"), DataFormat.CSV),
    ".parquet": DataFormat.PARQUET,
}
_OTHER_FILE_SUFFIXES = (".txt", ".md", ".gz")
_LINES_TO_DETECT_FROM = 40
_ROWS_AT_ONCE = 256
_OR_FORCE_TEXT = "or pass --data-format text to train on it as it is"

_JSON_START = re.compile(r'\s*(\{\s*["\']|\[\s*[{\["\]])')
_JSON_LINE = re.compile(r'\s*\{\s*"(text|messages|conversations|instruction|prompt)"\s*:')
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")

#: Whether records with these field names can be trained on.
IsKnown = Callable[[list[str]], bool]


class Record(NamedTuple):
    place: str  # such as "data.csv, line 3"
    fields: dict[str, Any]


@dataclass(frozen=True)
class Source:
    path: Path
    data_format: DataFormat | None = None
    split: str | None = None

    def check(self) -> None:
        """Keep a mistyped path from being looked up as a name on the Hub."""
        is_file_name = self.path.suffix.lower() in (*_SUFFIXES, *_OTHER_FILE_SUFFIXES)
        if not self.path.exists() and (is_file_name or not _HUB_NAME.fullmatch(str(self.path))):
            raise FileNotFoundError(f"--data {self.path}: no such file")
        if self.split and not self._is_data_set:
            raise ValueError(f"--split is for a data set, and {self.path} is one file")

    def fingerprint(self) -> str:
        if self._is_data_set:
            return str(self._data_set._fingerprint)
        if not self.path.is_file():
            return uuid.uuid4().hex  # A pipe can be read only once.
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return f"{digest} {self.path.suffixes} {self.data_format}"

    def records(self, is_known: IsKnown) -> Iterator[Record]:
        if self._is_data_set:
            for number, row in enumerate(self._data_set, start=1):
                yield Record(f"{self.path}, row {number}", row)
            return
        file: Any
        with self.path.open("rb") as file:
            suffix = Path(self.path.name.removesuffix(".gz")).suffix
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = io.BufferedReader(gzip.GzipFile(fileobj=file))
            try:
                yield from self._read(file, _SUFFIXES.get(suffix.lower()), is_known)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise ValueError(f"{self.path} is damaged: {error}") from None

    @property
    def _is_data_set(self) -> bool:
        return self.path.is_dir() or not self.path.exists()

    @cached_property
    def _data_set(self) -> Any:
        require("finetune", "datasets", purpose="a data set")
        import datasets

        datasets.disable_progress_bars()
        match = None if self.path.is_dir() else _HUB_NAME.fullmatch(str(self.path))
        name, configuration = match.groups() if match else (str(self.path), None)
        try:
            return datasets.load_dataset(name, configuration, split=self.split or "train")
        except Exception as error:  # Each library under it has its own error types.
            what = (
                "is no file, nor a data set on the Hub" if match else "is a folder, but no data set"
            )
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ValueError(f"--data {self.path} {what} that loads: {cause}") from error

    def _read(
        self, file: io.BufferedReader, by_name: DataFormat | None, is_known: IsKnown
    ) -> Iterator[Record]:
        path, start = self.path, file.peek(4)[:4]
        if start == b"PK\3\4":
            raise ValueError(f"{path} is a zip, or a spreadsheet: unpack it, or save it as CSV")
        if (self.data_format or by_name) is DataFormat.PARQUET or start == b"PAR1":
            return _parquet_rows(path, file)
        pieces = read_pieces(path, file)
        head = _head_of(pieces)
        data_format = self.data_format or _detect(path, head, by_name, is_known)
        pieces = chain(head, pieces)
        if data_format is DataFormat.TEXT:
            return _paragraphs(path, whole_lines(pieces))
        if data_format is not DataFormat.CSV:
            return _json_records(path, pieces, is_known)
        if header := tables.find_header(head, is_known):
            rows = tables.table_rows(path, whole_lines(pieces), header)
            return (Record(f"{path}, line {line}", row) for line, row in rows)
        number, first = next(((n, s) for n, s in enumerate(head, 1) if s.strip()), (1, ""))
        return iter([Record(f"{path}, line {number}", dict.fromkeys(re.split("[,;\t|]", first)))])


def _head_of(pieces: Iterator[str]) -> list[str]:
    """The first lines, however many blank ones come before them."""
    head = []
    for piece in pieces:
        head.append(piece)
        if piece.strip():
            break
    return head + list(islice(pieces, _LINES_TO_DETECT_FROM - 1))


def _detect(
    path: Path, head: list[str], by_name: DataFormat | None, is_known: IsKnown
) -> DataFormat:
    if by_name is DataFormat.JSON or _JSON_START.match("".join(head)):
        return DataFormat.JSON
    header = tables.find_header(head, is_known)
    if by_name or (header and len(header.names) > 1):
        return DataFormat.CSV
    if any(map(_JSON_LINE.match, head)):
        raise ValueError(
            f"{path} mixes plain lines with JSON Lines: remove the plain ones, {_OR_FORCE_TEXT}"
        )
    if names := tables.guess_names(head, is_cut=len(head) >= _LINES_TO_DETECT_FROM):
        raise ValueError(
            f"{path} looks like a CSV table of {', '.join(names)}: say which to train on with "
            f"--columns, {_OR_FORCE_TEXT}"
        )
    return DataFormat.TEXT


def _paragraphs(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    numbered = enumerate((line.rstrip() for line in lines), start=1)
    for has_text, group in groupby(numbered, key=lambda pair: bool(pair[1])):
        if has_text:
            numbers, texts = zip(*group, strict=True)
            yield Record(f"{path}, line {numbers[0]}", {"text": "\n".join(texts)})


def _json_records(path: Path, pieces: Iterator[str], is_known: IsKnown) -> Iterator[Record]:
    for index, (line, value) in enumerate(json_values(path, pieces)):
        place = f"{path}, line {line}"
        if not isinstance(value, dict):
            found = f"{json.dumps(value):.40}"
            raise ValueError(f'{place}: expected an object such as {{"text": ...}}, not {found}')
        lists = (
            [] if index or is_known(list(value)) else list(filter(_holds_objects, value.items()))
        )
        if len(lists) == 1:  # as in {"data": [...]}
            key, items = lists[0]
            yield from (Record(f"{path}, {key}[{n}]", item) for n, item in enumerate(items))
        else:
            yield Record(place, value)


def _holds_objects(field: tuple[str, Any]) -> bool:
    return isinstance(field[1], list) and set(map(type, field[1])) == {dict}


def _parquet_rows(path: Path, file: io.BufferedReader) -> Iterator[Record]:
    require("finetune", "pyarrow", purpose="Parquet")
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(_ROWS_AT_ONCE)
        for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), start=1):
            yield Record(f"{path}, row {number}", row)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a whole Parquet file: {error}") from None
