"""Read a data file as a stream of documents."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path

from shardwise.finetune.options import DataFormat

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_LINES_TO_DETECT_FROM = 40
_CONVERT = 'convert it to JSON Lines, one {"text": ...} a line'
_OR_FORCE_TEXT = "or pass --data-format text to train on it as it is"

_JSON_OBJECT = re.compile(r'\s*\{\s*["\']')
_JSON_OBJECT_LINE = re.compile(r'\s*\{\s*"text"\s*:')
_JSON_ARRAY = re.compile(r'\s*\[\s*[{\["\]]')
_COLUMN_NAME = re.compile(r"([\w.#-]+( [\w.#-]+){0,2})?")
# What bytes that fail to decode turn into.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def check_data_file(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"--data {path}: no such file")
    if path.is_dir():
        raise IsADirectoryError(f"--data {path} is a folder: give one file")


def read_documents(path: Path, data_format: DataFormat | None = None) -> Iterator[str]:
    """Yield each `text` field of a JSON Lines file, or each paragraph of a plain one."""
    lines = _read_lines(path)
    head = list(islice(lines, _LINES_TO_DETECT_FROM))
    if (data_format or _detect_format(path, head)) is DataFormat.JSONL:
        return _text_fields(path, chain(head, lines))
    return _paragraphs(chain(head, lines))


def _read_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        try:
            for number, line in enumerate(io.TextIOWrapper(file, encoding, errors), start=1):
                if "\0" in line:
                    raise ValueError(f"{path}, line {number}: a NUL byte, so this is not text")
                if _LONE_SURROGATE.search(line):
                    raise ValueError(
                        f"{path}, line {number}: not UTF-8 or UTF-16 text; save the file as UTF-8"
                    )
                # Files joined with `cat` have a byte order mark in the middle too.
                yield line.removesuffix("\n").lstrip("\ufeff")
        except UnicodeError as error:
            raise ValueError(f"{path}: not valid {encoding} text; save it as UTF-8") from error


def _detect_format(path: Path, head: list[str]) -> DataFormat:
    suffix = path.suffix.lower()
    start = "\n".join(head)
    if _JSON_ARRAY.match(start):
        raise ValueError(f"{path} looks like a JSON array: {_CONVERT}, {_OR_FORCE_TEXT}")
    if suffix in _JSON_SUFFIXES or _JSON_OBJECT.match(start):
        return DataFormat.JSONL
    if any(map(_JSON_OBJECT_LINE.match, head)):
        raise ValueError(
            f"{path} mixes plain lines with JSON Lines: remove the plain ones, {_OR_FORCE_TEXT}"
        )
    if suffix in _TABLE_SUFFIXES or any(_is_table(head, delimiter) for delimiter in ",;\t|"):
        raise ValueError(f"{path} looks like a CSV table: {_CONVERT}, {_OR_FORCE_TEXT}")
    return DataFormat.TEXT


def _is_table(head: list[str], delimiter: str) -> bool:
    """Whether a row of column names, perhaps under a title, heads rows of the same width."""
    # The reader refuses very long fields.
    lines = (line[: csv.field_size_limit() // _LINES_TO_DETECT_FROM] for line in head)
    rows = [row for row in csv.reader(lines, delimiter=delimiter) if row]
    if len(head) == _LINES_TO_DETECT_FROM:
        rows = rows[:-1]  # It may be cut short.
    for index, names in enumerate(rows[:2]):
        is_header = len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names))
        if is_header and {len(row) for row in rows[index + 1 :]} == {len(names)}:
            return True
    return False


def _paragraphs(lines: Iterable[str]) -> Iterator[str]:
    for has_text, paragraph in groupby((line.rstrip() for line in lines), key=bool):
        if has_text:
            yield "\n".join(paragraph)


def _text_fields(path: Path, lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            text = _text_field(line, where=f"{path}, line {number}")
            if text.strip():
                yield text


def _text_field(line: str, where: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{where}: malformed JSON ({error.msg}: column {error.colno}); "
            "each line must be one whole object"
        ) from error
    if not isinstance(record, dict):
        raise ValueError(f'{where}: expected an object such as {{"text": ...}}')
    if "text" not in record:
        raise ValueError(f'{where}: no "text" field (found: {", ".join(record) or "none"})')
    text = record["text"]
    if not isinstance(text, str):
        raise ValueError(f'{where}: "text" must be a string, not {json.dumps(text):.40}')
    if _LONE_SURROGATE.search(text):
        raise ValueError(f'{where}: "text" holds half of a surrogate pair, which is no character')
    return text
