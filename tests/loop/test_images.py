"""Folders of images. These need torchvision and timm, which `.ci/run` installs apart."""

import json
import shutil

import pytest
from PIL import Image

from tests.command_line import QUICK

pytestmark = pytest.mark.images
TIMM = ("model=timm", "model.name=test_resnet", "model.image_size=32")
VIT = (
    "model=hf",
    "model.config={model_type:vit,num_hidden_layers:1,hidden_size:16,num_attention_heads:2,"
    "intermediate_size:16,image_size:32,patch_size:16}",
)


@pytest.fixture
def images(tmp_path):
    """Each class has a colour of its own, in several formats and sizes."""
    for colour in ("red", "green", "blue"):
        (folder := tmp_path / "images/train" / colour).mkdir(parents=True)
        for number, suffix in enumerate(["jpg", "PNG", "JPEG", "bmp"] * 5):
            Image.new("RGB", (40 + number, 50), colour).save(folder / f"{number}.{suffix}")
        (folder / "Thumbs.db").write_text("not an image")
        (folder / "._0.jpg").write_text("nor is this")
    return "data=images", f"data.path={tmp_path}/images"


@pytest.mark.parametrize("model", [TIMM, VIT], ids=["timm", "hf"])
def test_a_model_learns_the_classes_of_a_folder(measure, images, tmp_path, model):
    run = ("train.steps=40", "train.eval_every=40", "optimizer.lr=0.01", "data.workers=1")
    record = measure(*model, *images, *run, role="train", folder=tmp_path / "run")
    assert record.ok, record.message + record.traceback
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert lines[0]["loss"] == pytest.approx(1.1, abs=0.4)  # of three classes
    assert lines[-1]["eval_loss"] < 0.4


def test_training_crops_at_random_and_normalizes(build, images, tmp_path):
    Image.linear_gradient("L").save(tmp_path / "images/train/blue/0.jpg")
    dataset = build(*VIT, *images).built.examples.dataset
    assert len(dataset) == 60
    first, again, red = dataset[0], dataset[0], dataset[59]
    assert first["pixel_values"].shape == (3, 32, 32)
    assert not first["pixel_values"].equal(again["pixel_values"])
    assert red["labels"] == 2
    assert red["pixel_values"][0].mean() == pytest.approx((1 - 0.485) / 0.229, rel=0.02)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_image_is_named(command, images, tmp_path, workers):
    damaged = tmp_path / "images/train/red/0.jpg"
    damaged.write_bytes(damaged.read_bytes()[:200])
    words = (*QUICK, *TIMM, *images, "batch_size=60", f"data.workers={workers}")
    assert f"{damaged} is a damaged image" in command(*words, f"out={tmp_path}/run", status=2)


def test_a_folder_without_classes_is_refused(command, images, tmp_path):
    words = (*QUICK, *TIMM, "data=images", f"data.path={tmp_path}/images/train/red")
    assert "needs a folder for each class" in command(*words, f"out={tmp_path}/run", status=2)


def test_splits_with_longer_names_are_not_taken_for_classes(command, images, tmp_path):
    training = (tmp_path / "images/train").rename(tmp_path / "images/seg_train")
    shutil.copytree(training, tmp_path / "images/seg_test")
    output = command(*QUICK, *TIMM, *images, f"out={tmp_path}/run", status=2)
    assert "look like splits, not classes" in output
    assert f"such as {training}." in output


def test_flat_splits_are_not_taken_for_classes(command, images, tmp_path):
    folder = tmp_path / "images/train"
    shutil.rmtree(folder / "blue")
    (folder / "red").rename(folder / "train")
    (folder / "green").rename(folder / "toy_train")
    assert "Measured" in command(*QUICK, *TIMM, *images, f"out={tmp_path}/trains")
    (folder / "toy_train").rename(folder / "test1")
    output = command(*QUICK, *TIMM, *images, f"out={tmp_path}/run", status=2)
    assert "look like splits, not classes" in output


@pytest.mark.parametrize("suffix", ["png", "pgm"])
def test_sixteen_bits_of_grey_keep_their_level(build, images, tmp_path, suffix):
    Image.new("I;16", (40, 40), 2**15).save(tmp_path / f"images/train/blue/0.{suffix}")
    Image.new("L", (40, 40), 127).save(tmp_path / "images/train/blue/00.jfif")
    dataset = build(*VIT, *images).built.examples.dataset
    deep, plain = (dataset[index]["pixel_values"].mean().item() for index in (1, 2))
    assert deep == pytest.approx(plain, abs=0.02)


def test_a_transformer_is_built_for_the_size_of_its_images(command, tmp_path):
    model = ("model=timm", "model.name=test_vit", "model.image_size=32")
    assert "at 32 x 32 pixels" in command(*QUICK, *model, f"out={tmp_path}")


def test_a_timm_resnet_runs(measure):
    record = measure("model=timm", "model.name=resnet18", "model.image_size=32", "batch_size=2")
    assert (record.status, record.unit, record.facts.parameters) == ("ok", "samples", 11_689_512)
    assert record.facts.has_layers
    assert record.facts.layers_differ
    assert "batch_norm" in record.warnings
