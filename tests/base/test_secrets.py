"""No secret reaches a run folder."""

import shutil
import sys

import pytest

from sweep.base.secrets import MASK, masked, masked_text
from tests.command_line import BRIEF, QUICK, ROOT, sweep

SECRET = "s3cr3tVa1ue9876543"


@pytest.mark.parametrize(
    "words",
    [
        *(
            "--hf_token X",
            "--hub-token=X",
            "--token X",
            "--apiKey X",
            "--wandb_key X",
            "-password X",
        ),
        *("logger.api_key=X", "+db.password=X", "HF_TOKEN=X", "--client-secret X", "--my_token X"),
        *("--wandbkey X", "--hftoken X", "--api_keys X", "--smtp_pass X", "--db_pw X"),
        *("--password_db X", "--wandb_api X", "--auth X"),
        *("postgresql://me:X@host/db", "https://host/data.tar?a=1&X-Amz-Signature=X&b=2"),
        *(
            "https://host/x?sig=X",
            """--options={"auth_token":"X"}""",
            "https://host/?access_token=X",
        ),
    ],
)
def test_a_secret_is_masked_in_a_command_and_in_text(words):
    given, hidden = (words.replace("X-", "Y-").replace("X", each) for each in (SECRET, MASK))
    assert masked(["python", *given.split(), "--lr", "1"]) == [
        "python",
        *hidden.split(),
        "--lr",
        "1",
    ]
    assert masked_text(f"run {given} now") == f"run {hidden} now"
    assert masked_text(hidden) == hidden


@pytest.mark.parametrize(
    "words",
    [
        *("--max_tokens 1024", "--tokenizer gpt2-large-2019-version", "--token_budget=4096"),
        *(
            "--eos_token </s>",
            "--pad_token_id 50256",
            "--text_key content",
            "--use_auth_token true",
        ),
        *("--use_auth_token --lr 1", "--hf_token {token}", "--ssh_key /home/me/.ssh/id_ed25519"),
        *("--forward_pass twice", "https://host:8000/a@b", "--placeholder_token <cat-toy>"),
        *("--label_key diagnosis_icd10_code", "--image_key observation.images.cam0"),
        *("--s3_key datasets/v2/train-00001.parquet", "--model_key meta-llama/Llama-3.1-8B"),
        *("--pad_token reserved_special_token_0", "--credentials configs/gcp-sa-2024.json"),
        *("hub_token=${oc.env:HF_TOKEN}", "abfss://training-data-container@host/a"),
        *(
            "--password_file pass.txt",
            "--pw 2.5",
            "--max_token 512",
            "KeyError: key: missing",
            "loss per token: 2.31",
            "token=17",
        ),
    ],
)
def test_other_words_stay(words):
    assert masked(words.split()) == words.split()
    assert masked_text(words) == words


def test_a_password_may_hold_any_sign():
    assert masked(["--password", "a b&c", "db.password=-d,e"]) == [
        "--password",
        MASK,
        f"db.password={MASK}",
    ]


def holders(folder, secret=SECRET):
    return [p for p in folder.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]


def test_a_study_keeps_no_secret_and_train_asks_for_the_command(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (ROOT / "tests/scripts/language.py").read_text()
    source = source.replace("parse_args()", "parse_known_args()[0]")
    (tmp_path / "train.py").write_text(f"import sys; print(sys.argv[-1], sys.argv)\n{source}")
    words = ("--", sys.executable, tmp_path / "train.py", "--steps", 500, "--hf_token", SECRET)
    study = ("tune", *BRIEF, "tune.max_trials=1", "tune.repeats=1", "out=run")
    assert f"--hf_token {MASK}" in command(*study, *words).partition("Next")[2]
    assert MASK in (tmp_path / "run/trials/0000-1.log").read_text()
    command(*study, *words)  # it is the same run
    assert "Give it again" in sweep("train", "run/best.yaml", status=2)
    output = sweep("train", "run/best.yaml", "out=real", *words)
    assert SECRET in output
    assert "checked against" not in output
    assert holders(tmp_path) == []


def test_the_built_in_loop_keeps_none_either(command, tmp_path):
    command(*QUICK, f"+source=https://me:{SECRET}@host/x", f"out={tmp_path}")
    assert holders(tmp_path) == []


def test_a_report_on_an_older_run_has_none(command, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-2-script", tmp_path / "old")
    for path in [folder / "run.json", *folder.glob("trials/*.json")]:
        text = path.read_text().replace('"train.py"', f'"train.py", "--token", "{SECRET}"')
        path.write_text(text.replace("python train.py", f"python train.py --token {SECRET}"))
    assert holders(folder)
    command("report", folder, "--out", tmp_path / "new")
    assert holders(tmp_path / "new", MASK)
    assert holders(tmp_path / "new") == []
