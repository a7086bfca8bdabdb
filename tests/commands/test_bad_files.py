"""Malformed overrides, YAML files and records get a clear error, or are read."""

import contextlib
import copy
import json
import shutil
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from sweep.analysis.findings.headline import headline_of
from sweep.analysis.findings.ranking import ranking_table
from sweep.analysis.load import load_runs
from sweep.base.errors import BadInput
from sweep.base.tree import flatten
from sweep.config.request import Request
from tests.command_line import ROOT

STORED = ROOT / "tests/stored/format-1"
KEYS = st.sampled_from([*flatten(Request([]).config(Request([]).first)), "model", "data", "hydra"])
ODD = st.sampled_from(["", "${x}", "${seed}", "???", "a/b", "..", "\0", "1e999", "ü"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | ODD,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ODD | st.integers(0, 1), inner),
    max_leaves=3,
)
SYNTAX = st.text("=+~@.,:/[]{}()$'\"\\ -*&!|>#?%\n\tab1", max_size=8)


@contextlib.contextmanager
def only_clear_errors():
    try:
        yield
    except BadInput as error:
        assert 0 < len(str(error).splitlines()) <= 12


def read(overrides, config_file=None):
    with only_clear_errors():
        request = Request(overrides, config_file=config_file)
        assert request.trial(request.first).command.startswith("python -m sweep")


@given(st.sampled_from(["", "+", "++", "~"]), KEYS | SYNTAX, SYNTAX | VALUES.map(json.dumps))
def test_any_override(prefix, key, value):
    read([f"{prefix}{key}={value}"])


@given(SYNTAX | st.dictionaries(KEYS | st.just("defaults"), VALUES, max_size=2).map(yaml.safe_dump))
def test_any_config_file(text):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "mine.yaml")).write_text(text)
        read([], str(path))


def places_in(tree, path=()):
    parts = tree if isinstance(tree, dict) else dict(enumerate(tree if type(tree) is list else ()))
    return [place for k, v in parts.items() for place in ((*path, k), *places_in(v, (*path, k)))]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("stored") / "run")
    path = max(folder.glob("trials/*[0-9].json"))
    return folder, path, json.loads(path.read_text())


@settings(max_examples=150)
@given(st.data(), VALUES | st.just(...))
def test_any_change_to_a_record(study, data, value):
    """The value `...` removes the key."""
    folder, path, record = study
    part = changed = copy.deepcopy(record)
    *outer, last = data.draw(st.sampled_from(places_in(record)))
    for key in outer:
        part = part[key]
    if value is ...:
        del part[last]
    else:
        part[last] = value
    path.write_text(json.dumps(changed))
    with only_clear_errors():
        (run,) = load_runs([folder])
        assert len(run.records) + len(run.damage) == len(list(folder.glob("trials/*[0-9].json")))
        assert headline_of(run).title
        assert ranking_table(run).rows
