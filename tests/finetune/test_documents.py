import json
from pathlib import Path

import pytest

from shardwise.finetune.documents import read_documents
from shardwise.finetune.options import DataFormat

DOCUMENTS = ["Café one,\n  indented", "Two\u2028halves", "Three"]
CLEAN = {
    "data.txt": "\n\n".join(DOCUMENTS) + "\n",
    "data.jsonl": "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in DOCUMENTS),
}
CLEAN["jsonl-in-disguise.txt"] = CLEAN["data.jsonl"]
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: (
        "\n \n" + text.replace("\n\n", "\n\t\n\n").replace("}\n", "}\n\n") + "\n\n"
    ).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


def read(folder, name, content, data_format=None):
    (folder / name).write_bytes(content)
    return list(read_documents(folder / name, data_format))


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_how_a_file_was_saved_makes_no_difference(tmp_path, name, saved_as):
    assert read(tmp_path, name, SAVED_AS[saved_as](CLEAN[name])) == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: malformed JSON"),
        ("a.txt", b'{"text": "a\n', "line 1: malformed JSON"),
        ("a.json", b'{\n  "text": "a"\n}\n', "one whole object"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', r'line 2: no "text" field \(found: body'),
        ("a.jsonl", b'{"text": null}\n', "must be a string, not null"),
        ("a.jsonl", b'"a"\n', "expected an object"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "surrogate"),
        ("a.txt", b'Export\n{"text": "a"}\n', "mixes plain lines"),
        ("a.json", b'[{"text": "a"}]', "JSON array"),
        ("a.txt", b'[\n  {"text": "a"}\n]', "JSON array"),
        ("a.CSV", b"text\na\n", "CSV"),
        ("a.txt", b'id,text\n1,"a, b"\n2,c\n', "CSV"),
        ("a.txt", b"My export\nid;text\n1;a\n2;b\n", "CSV"),
        ("a.txt", "fine\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", "cut".encode("utf-16")[:-1], "not valid utf-16"),
        ("a.parquet", b"PAR1\x15\x00\x15", "NUL byte"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "text",
    ["Roses red, sky blue\nSea green, sand too", "[1] A note", "{sic}", "x" * 200_000],
    ids=["verse", "footnote", "brace", "long line"],
)
def test_prose_is_not_taken_for_a_table_or_json(tmp_path, text):
    assert read(tmp_path, "a.txt", text.encode()) == [text]


def test_a_given_format_overrides_detection(tmp_path):
    assert read(tmp_path, "a.csv", b"a,b\n1,2\n", DataFormat.TEXT) == ["a,b\n1,2"]


def test_the_demo_text_reads_as_notices():
    notices = list(read_documents(Path(__file__).parents[2] / "examples" / "lighthouse.txt"))
    assert len(notices) > 40
    assert all(notice.startswith("NOTICE") for notice in notices)
