"""Data files as people have them."""

import gzip
import json

import numpy as np
import pytest

from sweep.base.errors import BadInput
from sweep.loop.data.files import containers, jsonl
from sweep.loop.data.files.forms import Reading
from sweep.loop.data.files.scan import scan
from sweep.loop.data.tokenizer import Tokenizer
from tests.command_line import write_jsonl

TEXTS = ["plain", "naïve ☃", "two\u2028lines"]
LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(path, field=None, tokenizer="bytes"):
    reading = Reading(task="causal-lm", tokenizer=Tokenizer(tokenizer), field=field)
    column = scan([path], reading, always_jsonl=True).inputs
    return [column[index].tolist() for index in range(len(column.lengths))]


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-be"),
        LINES.replace("\n", "\r\n").encode(),
        ("\n" + LINES.replace("\n", "\n  \n")).encode(),
        LINES.rstrip("\n").encode(),
        gzip.compress(LINES.encode("utf-16"), mtime=0),
        gzip.compress(LINES.encode(), mtime=0),
        LINES.encode("utf-16-le"),
        ("\ufeff" + LINES).encode("utf-16-be"),
        LINES.encode("utf-32"),
        ("\ufeff" + LINES).encode("utf-32-be"),
    ],
    ids=range(13),
)
def test_every_way_of_saving_gives_the_same_examples(tmp_path, content):
    (tmp_path / "data").write_bytes(content)
    assert read(tmp_path / "data") == [list(text.encode()) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "content"),
    [("plain.gz", LINES.encode()), ("zipped.bz2", gzip.compress(LINES.encode(), mtime=0))],
    ids=["plain", "zipped"],
)
def test_the_content_decides_how_a_file_is_read_and_not_its_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == [list(text.encode()) for text in TEXTS]


@pytest.mark.parametrize("ending", [b"", b"\xff" * 20], ids=["cut short", "garbled"])
def test_a_damaged_gzip_file_is_bad_input(tmp_path, ending):
    header = gzip.compress(LINES.encode(), mtime=0)[:10]
    (tmp_path / "data.gz").write_bytes(header + ending)
    with pytest.raises(BadInput, match=r"Cannot read .*data\.gz after line 0"):
        read(tmp_path / "data.gz")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"input_ids": [1, 2', "one JSON object"),
        (b"[1, 2]", "holds a list"),
        (b'{"tokens": [1]}', "set data.field to one of tokens"),
        (b'{"input_ids": [1, 2.5]}', "whole numbers"),
        (b'{"input_ids": [1, -2]}', "from 0 up"),
        (b'{"input_ids": [true]}', "whole numbers"),
        (b'{"input_ids": "1 2"}', "whole numbers"),
        (b'{"input_ids": [99999999999]}', "too large"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "' + b"x" * jsonl.MAX_LINE_CHARACTERS + b'"}', "limit of 16,777,216"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "data.jsonl").write_bytes(b'{"input_ids": [1, 2]}\n\n' + line + b"\n")
    with pytest.raises(BadInput, match=r"data\.jsonl, line 3") as refusal:
        read(tmp_path / "data.jsonl")
    assert words in str(refusal.value)


def test_an_id_beyond_the_vocabulary_is_named_by_its_line(build, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [1, n]} for n in (5, 512, 7)])
    with pytest.raises(BadInput, match="line 2: the id 512 is beyond"):
        build(*data)


def test_a_file_is_scanned_once_until_it_changes(tmp_path, monkeypatch):
    path, opened = tmp_path / "data.jsonl", []
    original = containers.decoded
    monkeypatch.setattr(
        containers, "decoded", lambda *a, **k: opened.append(1) or original(*a, **k)
    )
    write_jsonl(path, [{"ids": [1, 2]}])
    assert read(path, "ids") == read(path, "ids") == [[1, 2]]
    assert len(opened) == 1
    write_jsonl(path, [{"ids": [3, 4]}])
    assert read(path, "ids") == [[3, 4]]


def test_a_tokenizer_file_is_used(tmp_path):
    from tokenizers import Tokenizer as Backend
    from tokenizers import models, pre_tokenizers

    backend = Backend(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    write_jsonl(tmp_path / "data.jsonl", [{"text": "b a c"}])
    assert read(tmp_path / "data.jsonl", None, str(tmp_path / "tokenizer.json")) == [[2, 1, 0]]


@pytest.mark.parametrize("form", ["bin", "uint32", "npy", "llm.c"])
def test_a_token_file_is_cut_into_rows(build, tmp_path, form):
    tokens, path = np.arange(35), tmp_path / f"tokens.{'npy' if form == 'npy' else 'bin'}"
    header = b""
    if form == "llm.c":
        header = np.array([20240520, 1, 35, *[0] * 253], np.int32).tobytes()
    if form == "npy":
        np.save(path, tokens)
    else:
        path.write_bytes(
            header + tokens.astype("uint32" if form == "uint32" else "uint16").tobytes()
        )
    dtype = ["data.dtype=uint32"] if form == "uint32" else []
    training = build("data=tokens", f"data.path={path}", "seq_len=8", "batch_size=4", *dtype)
    ids = next(training.feed.steps()).batch.data["input_ids"]
    assert sorted(ids.tolist()) == tokens[:32].reshape(4, 8).tolist()


def test_masked_labels_do_not_upset_a_split(build, tmp_path):
    from tests.speed.test_maths import assert_same, gradients

    labels = ([-100] * 4, [-100, -100, 3, 4], [1, 2, 3, 4], [-100] * 4)
    examples = [{"input_ids": [1, 2, 3, 4], "labels": each} for each in labels]
    data = (*write_jsonl(tmp_path / "data.jsonl", examples), "data.label_field=labels")
    whole, split = (
        gradients(build(*data, f"batch_size={n}", "global_batch_size=4")) for n in (4, 1)
    )
    assert_same(split, whole)
