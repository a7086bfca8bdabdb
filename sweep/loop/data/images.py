"""Images for a classifier: made up, or from a folder for each class."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import default_collate

from sweep.base.errors import BadInput, optional_import
from sweep.catalog.data_files import SPLITS, words_in
from sweep.catalog.groups import ImageData, SyntheticData
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.examples import Examples, made_up, refuse_text_settings, split_off

_JPEG = (".jpg", ".jpeg", ".jfif")
_SUFFIXES = (*_JPEG, ".png", ".bmp", ".webp", ".avif", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_EVALUATION_CROP = 0.875  # ImageNet's: 224 of 256 pixels
Transform = Callable[[Image.Image], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """What a model takes. The defaults are ImageNet's."""

    channels: int = 3
    sides: tuple[int, ...] = (224, 224)
    classes: int = 1000
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)

    def transform(self, training: bool) -> Transform:
        """A random crop and flip for training, and the centre for evaluation."""
        kit = optional_import("torchvision.transforms", "images")
        if training:
            steps = [kit.RandomResizedCrop(self.sides), kit.RandomHorizontalFlip()]
        else:
            larger = round(max(self.sides) / _EVALUATION_CROP)
            steps = [kit.Resize(larger), kit.CenterCrop(self.sides)]
        mean, std = self.statistics()
        return kit.Compose([*steps, kit.ToTensor(), kit.Normalize(mean, std)])  # type: ignore[no-any-return, unused-ignore]

    def statistics(self) -> tuple[Sequence[float], Sequence[float]]:
        if len(self.mean) == self.channels:
            return self.mean, self.std
        return [sum(self.mean) / len(self.mean)], [sum(self.std) / len(self.std)]


@dataclass(frozen=True)
class _ImageFiles:
    files: Sequence[tuple[str, int]]  # each with its class
    mode: str
    transform: Transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, label = self.files[index]
        try:
            with Image.open(path) as stored:
                is_deep = stored.mode.startswith("I")  # Pillow would clip its 16 bits to 255
                levels = stored.convert("I").point(lambda x: x / 257) if is_deep else stored
                image = levels.convert(self.mode)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise BadInput(f"{path} is a damaged image ({error}); mend or remove it.") from None
        return {"pixel_values": self.transform(image), "labels": label}


def class_names(spec: TrialSpec) -> list[str]:
    """Empty unless the images come from a folder."""
    if not isinstance(spec.data, ImageData):
        return []
    return [each.name for each in _subfolders(_split_in(spec.data.path, "path"))]


def image_examples(
    spec: TrialSpec,
    taken: ImageInput,
    hold_out: bool,
    *,
    transform: Callable[[bool], Transform] | None = None,
    class_ids: dict[str, int] | None = None,
) -> tuple[Examples, Examples | None]:
    """Those to train on, and those to evaluate on. `transform` is told which of them it is for."""
    data = spec.data
    if not isinstance(data, SyntheticData | ImageData):
        raise BadInput(
            f"data={data.preset} is for text, and this model reads images; use data=images."
        )
    refuse_text_settings(spec, "images")
    if isinstance(data, SyntheticData):

        def example(generator: torch.Generator) -> dict[str, torch.Tensor]:
            return {
                "pixel_values": torch.randn((taken.channels, *taken.sides), generator=generator),
                "labels": torch.randint(taken.classes, (), generator=generator),
            }

        return made_up(example, spec.seed), None
    if taken.channels not in _MODES:
        raise BadInput(
            f"data=images gives 1, 3 or 4 channels, and the model takes {taken.channels}."
        )
    ids = class_ids or {name: number for number, name in enumerate(class_names(spec))}
    sets = [_files(_split_in(data.path, "path"), ids)]
    if data.eval_path:
        sets.append(_files(_split_in(data.eval_path, "eval_path"), ids))
        # Only the first few are evaluated, so each class gets its turn among those.
        order = torch.randperm(len(sets[1]), generator=torch.Generator().manual_seed(spec.seed))
        sets[1] = [sets[1][index] for index in order.tolist()]
    elif hold_out:
        sets = [[sets[0][index] for index in part] for part in split_off(len(sets[0]), spec)]
    make, mode = transform or taken.transform, _MODES[taken.channels]
    training, *held_out = (
        Examples(
            dataset=_ImageFiles(files, mode, make(files is sets[0])),
            collate=default_collate,
            static=True,
        )
        for files in sets
    )
    return training, next(iter(held_out), None)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(each for each in folder.iterdir() if each.is_dir() and _is_shown(each.name))


def _is_shown(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _split_in(path: str, key: str) -> Path:
    """The folder of the classes. It may lie inside `path`, named for its split."""
    folder = Path(path).expanduser()
    inside = {each.name.lower(): each for each in _subfolders(folder) if _subfolders(each)}
    folder = next((inside[name] for name in SPLITS[key] if name in inside), folder)
    classes = _subfolders(folder)
    split = next((each for each in classes if _is_named_for(each, key)), None)
    problem = f"data.{key}: the folders in {folder} look like splits, not classes"
    if split and all(map(_subfolders, classes)):
        raise BadInput(f"{problem}; give the one that holds the classes, such as {split}.")
    if _are_splits(classes):
        raise BadInput(f"{problem}; sort their images into a folder for each class.")
    if len(classes) < (2 if key == "path" else 1):
        raise BadInput(
            f"data.{key}: {folder} needs a folder for each class, with its images inside."
        )
    return folder


def _are_splits(folders: list[Path]) -> bool:
    """Some are named for training and all others for evaluation. A class may be a "train" too."""
    kinds = {next((key for key in SPLITS if _is_named_for(each, key)), None) for each in folders}
    return kinds == set(SPLITS)


def _is_named_for(folder: Path, key: str) -> bool:
    return bool(set(words_in(folder.name)) & set(SPLITS[key]))


def _files(folder: Path, ids: dict[str, int]) -> list[tuple[str, int]]:
    files = []
    for each in _subfolders(folder):
        if each.name not in ids:
            raise BadInput(f"{each} is a class that data.path does not have.")
        found = sorted(
            os.path.join(place, name)
            for place, _, names in os.walk(each, followlinks=True)
            for name in names
            if name.lower().endswith(_SUFFIXES) and _is_shown(name)
        )
        if not found:
            raise BadInput(f"{each} has no image ({', '.join(_SUFFIXES)}); fill or remove it.")
        files += [(path, ids[each.name]) for path in found]
    return files
