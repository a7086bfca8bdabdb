"""Which tokens a file's examples have, and which of them have a loss."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from sweep.base.errors import BadInput
from sweep.config.request import Request
from sweep.loop.data.files import scan
from sweep.loop.models.load import load_workload
from tests.command_line import LLAMA, QUICK, rows, write_jsonl
from tests.tokenizing import ASKS, CHATS, TEMPLATE, TURN, save_tokenizer, turns

datasets = pytest.importorskip("datasets")

BERT = (
    "model=hf",
    "model.task=sequence-classification",
    "model.config={model_type:bert,num_hidden_layers:1,hidden_size:16,num_attention_heads:2,"
    "intermediate_size:16,vocab_size:300}",
)


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "tokenizer")


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(path, *overrides, model=(*LLAMA, "seq_len=200"), hold_out=False):
        data = ("data=file", f"data.path={path}", f"data.tokenizer={tmp_path}/tokenizer")
        request = Request([*QUICK, *model, *data, *overrides])
        spec = request.trial(request.first).spec
        return load_workload(spec, torch.device("meta"), hold_out=hold_out)

    return load


@pytest.fixture
def read(tmp_path, load):
    def read(examples, *overrides, **options):
        write_jsonl(tmp_path / "data.jsonl", examples)
        return load(tmp_path / "data.jsonl", *overrides, **options)

    return read


def lists(built):
    dataset = built.examples.dataset
    return [{k: v.tolist() for k, v in dataset[n].items()} for n in range(len(dataset))]


def trained(built, tokenizer):
    labels = (each.get("labels", each["input_ids"]) for each in lists(built))
    return [tokenizer.decode([token for token in each if token >= 0]) for each in labels]


def as_csv(**options):
    def write(path):
        cells = pd.DataFrame({"messages": [json.dumps(c["messages"]) for c in CHATS], "id": [1, 2]})
        cells.to_csv(path, index=False, **options)

    return write


def in_two_files(path):
    path.mkdir()
    (path / "README.txt").write_text("About these files")
    write_jsonl(path / "test.jsonl", [{"messages": turns("held", "out")}])
    for number, chat in enumerate(CHATS):
        write_jsonl(path / f"train-{number}.jsonl", [chat])


def with_a_title(path):
    as_csv(sep=";", header=["Messages ", "ID"])(path)
    path.write_text("\ufeffMy chats\n;\n" + path.read_text().replace("1\n", "1\n\n;\n"))


def saved_with_splits(path):
    splits = {"train": CHATS, "test": CHATS[:1]}
    sets = {name: datasets.Dataset.from_list(each) for name, each in splits.items()}
    datasets.DatasetDict(sets).save_to_disk(path)


def as_sharegpt(path):
    names = {"user": "human", "assistant": "gpt"}
    chats = [
        [{"from": names[m["role"]], "value": m["content"]} for m in c["messages"]] for c in CHATS
    ]
    path.write_text(json.dumps([{"conversations": each} for each in chats]))


CONTAINERS = {
    "list.json": lambda path: path.write_text(json.dumps(CHATS, indent=2), encoding="utf-8-sig"),
    "wide.JSON": lambda path: path.write_text(json.dumps(CHATS), encoding="utf-16"),
    "wrapped.json": lambda path: path.write_text(
        json.dumps({"version": [{"a": 1}], "data": CHATS})
    ),
    "lines.json": lambda path: datasets.Dataset.from_list(CHATS).to_json(path),
    "list.jsonl": lambda path: path.write_text(json.dumps(CHATS)),
    "list.json.gz": lambda path: path.write_bytes(gzip.compress(json.dumps(CHATS).encode())),
    "sharegpt.json": as_sharegpt,
    "chats.parquet": lambda path: pd.DataFrame(CHATS).to_parquet(path),
    "chats.csv": as_csv(),
    "chats.csv.gz": as_csv(),
    "chats.tsv": as_csv(sep="\t", encoding="utf-16", lineterminator="\r\n"),
    "pandas.csv": lambda path: pd.DataFrame(CHATS).to_csv(path),
    "titled.csv": with_a_title,
    "saved": lambda path: datasets.Dataset.from_list(CHATS).save_to_disk(path),
    "splits": saved_with_splits,
    "folder": in_two_files,
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_tokens_and_labels(tmp_path, read, load, name):
    CONTAINERS[name](tmp_path / name)
    assert lists(load(tmp_path / name)) == lists(read(CHATS))


def test_a_space_after_a_separator_is_text_unless_the_header_has_one_too(tmp_path, load, tokenizer):
    (tmp_path / "a.csv").write_text("prompt,completion\nSky:, blue\n")
    (tmp_path / "b.csv").write_text('prompt, completion\nSky:, " blue"\n')
    assert trained(load(tmp_path / "a.csv"), tokenizer) == [" blue<|end|>"]
    assert lists(load(tmp_path / "b.csv")) == lists(load(tmp_path / "a.csv"))


def test_a_glob_and_a_folders_other_split_are_read(tmp_path, read, load):
    in_two_files(tmp_path / "folder")
    built = load(f"{tmp_path}/folder/train-*.jsonl", f"data.eval_path={tmp_path}/folder")
    assert lists(built) == lists(read(CHATS))
    assert len(built.held_out.dataset) == 1


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"text\none, two\n", "line 2 has 2 cells"),
        ("a.csv", b'text,id\n"one,1\n', "Check its quotes"),
        ("a.csv", b"text,Text\na,b\n", "named twice"),
        ("a.csv", b"question;answer\na;b\n", "data.field.*question;answer"),
        ("a.csv", b"text\ncaf\xe9\n", "line 2: not UTF-8"),
        ("a.json", b'[{"text": "a"}, {"text"', "not valid JSON"),
        ("a.parquet", b"PAR1 and no more", "not a whole Parquet"),
        ("a.xlsx", b"PK", "must end in"),
        ("a.jsonl", b'{"prompt": "a", "answer": "b"}', "prompt, but no completion.*label_field"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: Each message"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "with a target"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1]}', "one label for each"),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, load, name, content, words):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=words):
        load(tmp_path / name)


def test_parquet_under_jsonl_is_pointed_to_data_file(tmp_path, load):
    pd.DataFrame(CHATS).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(BadInput, match="is a Parquet file; use data=file"):
        load(tmp_path / "a.parquet", "data=jsonl")


MARKING = TEMPLATE.replace(
    TURN,
    "<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}",
)
THINKING = TEMPLATE.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}hm {% endif %}{{ m.content }}"
)
ENDING = TEMPLATE.replace(ASKS, ASKS.replace("{% endif %}", "{% else %}<|pad|>{% endif %}"))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "blue<|end|>\nthe answer<|end|>\n"),
        (MARKING, "blue<|end|>the answer<|end|>"),
        (THINKING, "blue<|end|>hm the answer<|end|>\n"),
        (ENDING, "blue<|end|>the answer<|end|>\n<|pad|>"),
    ],
    ids=["plain", "marking", "thinking", "ending"],
)
def test_the_loss_falls_on_the_responses_of_a_chat(tmp_path, read, template, expected):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", template)
    whole = tokenizer.apply_chat_template(CHATS[1]["messages"], tokenize=False)
    assert trained(read(CHATS[1:]), tokenizer) == [expected]
    assert trained(read(CHATS[1:], "data.train_on=all"), tokenizer) == [whole]


def test_a_chat_needs_a_template(tmp_path, read):
    save_tokenizer(tmp_path / "plain", template=None)
    with pytest.raises(BadInput, match="has no chat template"):
        read(CHATS, f"data.tokenizer={tmp_path}/plain")


@pytest.mark.parametrize("as_chats", [False, True], ids=["text", "chats"])
def test_pairs_have_the_tokens_and_the_mask_of_trl(tmp_path, read, tokenizer, as_chats):
    import trl

    texts = [("The sky is", " blue"), ("the ans", "wer"), ("a ", "b<|end|>"), ("a", "the " * 40)]
    pairs = [{"prompt": prompt, "completion": completion} for prompt, completion in texts]
    if as_chats:
        pairs = [{"prompt": turns(*each)[:1], "completion": turns(*each)[1:]} for each in texts]
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=300)
    trainer = trl.SFTTrainer(
        transformers.GPT2LMHeadModel(config),
        trl.SFTConfig(tmp_path / "trl", use_cpu=True, bf16=False, max_length=32, report_to=[]),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    theirs = trainer.train_dataset.select_columns(["input_ids", "labels"]).to_list()
    assert lists(read(pairs, "seq_len=32")) == theirs


def test_text_ends_once_and_instructions_are_chats(read, load, tokenizer, tmp_path):
    texts = [{"text": "one"}, {"Text": "two<|end|>"}, {"text": " "}]
    assert trained(read(texts), tokenizer) == ["one<|end|>", "two<|end|>"]
    (tmp_path / "a.txt").write_text("one\n\ntwo\r\n")
    assert lists(load(tmp_path / "a.txt")) == lists(read(texts))
    alpaca = [{"instruction": "Add", "input": "1 and 2", "output": "3", "text": "all of it"}]
    assert "data.train_on=responses" in read(alpaca).warnings["unread_columns"]
    chat = lists(read([{"messages": turns("Add\n\n1 and 2", "3")}]))
    assert lists(read(alpaca, "data.train_on=responses")) == chat
    named = read([{"Q": "a", "A": " b"}], "data.field=Q", "data.label_field=A")
    assert trained(named, tokenizer) == [" b<|end|>"]


def test_a_files_labels_and_mask_count(command, tmp_path):
    example = {
        "input_ids": [0, 5, 6, 7, 8, 0],
        "attention_mask": [0, 1, 1, 1, 1, 0],
        "labels": [-100, -100, -100, 7, 8, 0],
    }
    data = write_jsonl(tmp_path / "data.jsonl", [example] * 8)
    command(*QUICK, *data, "batch_size=4", "report.price_per_hour=2", f"out={tmp_path}/run")
    (row,) = rows(tmp_path / "run").itertuples()
    assert (row.tokens_per_step, row.trained_tokens_per_step) == (16, 8)
    assert "projected for 32 tokens, at a cost of" in (tmp_path / "run/report.md").read_text()


def test_examples_whose_targets_are_cut_off_are_dropped_and_counted(read):
    late, early = ({"input_ids": [5] * 9, "labels": [-100] * n + [5] * (9 - n)} for n in (4, 3))
    built = read([late, early, late], "seq_len=4")
    assert lists(built) == [{"input_ids": [5] * 4, "labels": [-100] * 3 + [5]}]
    assert "cut off the targets of 2" in built.warnings["short_examples"]
    with pytest.raises(BadInput, match=r"leaves no example with a target.*token 5"):
        read([late], "seq_len=4")


def test_truncation_keeps_a_closing_token(tmp_path, read):
    ids = [{"input_ids": [1, *range(10, 10 + n), 2], "label": 0} for n in (1, 9)]
    assert lists(read(ids, "seq_len=4", model=BERT))[1]["input_ids"] == [1, 10, 11, 2]
    save_tokenizer(tmp_path / "tokenizer", closes=True)
    (cut,) = lists(read([{"text": "x y z w", "label": 1}], "seq_len=4", model=BERT))
    assert (cut["input_ids"][0], cut["input_ids"][3]) == (1, 2)


@pytest.mark.parametrize(
    ("labels", "numbers", "classes"),
    [
        (["cat", "bird", " dog"], [1, 0, 2], 3),
        ([4, 0, 1], [4, 0, 1], 5),
        (["1", 0.0, 1], [1, 0, 1], 2),
    ],
)
def test_labels_set_the_number_of_classes(read, labels, numbers, classes):
    built = read([{"text": "a", "Label": each} for each in labels], model=BERT)
    assert [each["labels"] for each in lists(built)] == numbers
    assert built.workload.model.classifier.out_features == classes


@pytest.mark.parametrize(
    ("labels", "given", "words"),
    [
        (["cat", "Cat"], [], "differ only in case"),
        ([0.5, 1], [], "one class number"),
        ([0, 3], ["model.config.num_labels=3"], "labels need 4"),
    ],
)
def test_labels_that_are_no_classes_are_refused(read, labels, given, words):
    with pytest.raises(BadInput, match=words):
        read([{"text": "a", "label": each} for each in labels], *given, model=BERT)


def test_the_held_out_examples_of_a_sorted_file_are_drawn_by_the_seed(read):
    def held(seed):
        examples = [{"input_ids": [n % 200, 9], "label": n // 200} for n in range(400)]
        built = read(examples, f"seed={seed}", model=BERT, hold_out=True)
        kept, out = built.examples.dataset.kept, built.held_out.dataset.kept
        assert sorted([*kept, *out]) == list(range(400))
        assert set(out // 200) == {0, 1}
        return out.tolist()

    assert held(0) == held(0) != held(1)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_a_flat_file_is_read_in_its_own_type(build, tmp_path, dtype):
    tokens = np.arange(32) * (3000 if dtype != "uint16" else 1000)
    tokens.astype(dtype).tofile(tmp_path / "a.bin")
    model = ("model.vocab_size=100000", "model.width=2", "seq_len=8", "batch_size=4")
    training = build("data=tokens", f"data.path={tmp_path}/a.bin", *model)
    ids = next(training.feed.steps()).batch.data["input_ids"]
    assert sorted(ids.flatten().tolist()) == tokens.tolist()
    assert ("narrow_ids" in training.built.warnings) == (dtype == "uint16")


def test_a_long_scan_shows_its_progress(read, monkeypatch):
    bars = []
    monkeypatch.setattr(scan, "listeners", [bars.append])
    read([{"text": "x" * 2**17}] * 9, "data.tokenizer=bytes")
    shares = [int(bar.split()[-1].removesuffix("%")) for bar in bars[:-1]]
    assert 40 < shares[0] < shares[-1] <= 100
    assert bars[-1] is None
