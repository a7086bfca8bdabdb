"""Which files a data path stands for: one file, a glob, a folder, or a saved data set."""

import glob
import json
import re
from pathlib import Path

from sweep.base.errors import BadInput
from sweep.base.text import read_text
from sweep.catalog.groups import Data, FileData, ImageData

_KINDS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
}
_NOT_DATA = re.compile(r"[._]|(readme|license|dataset_infos?|dataset_dict|state)\.", re.IGNORECASE)
# For each key, the names of the splits that it takes from a folder. The first that is there counts.
SPLITS = {
    "path": ("train", "training"),
    "eval_path": ("validation", "valid", "val", "dev", "eval", "test"),
}


def kind_of(file: Path) -> str | None:
    return _KINDS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


def data_files(data: Data, key: str) -> list[Path]:
    """The files of `data.path` or `data.eval_path`, in order. Empty if it is not set."""
    given = getattr(data, key, None)
    if given is None:
        return []
    path = Path(given).expanduser()
    if isinstance(data, ImageData):  # there are too many to follow each
        if not path.is_dir():
            raise BadInput(
                f"data.{key}: {given} is not a folder; check the path from {Path.cwd()}."
            )
        return []
    if path.is_file():
        return [path.resolve()]
    if not isinstance(data, FileData):
        advice = "use data=file" if path.is_dir() else f"check the path from {Path.cwd()}"
        raise BadInput(f"data.{key}: {given} is not a file; {advice}.")
    if path.is_dir():
        found = _in_folder(path, key)
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))
        found = sorted(each for each in matches if each.is_file())
    if not found:
        raise BadInput(
            f"data.{key}: {given} has no JSON, Parquet, CSV or text file; "
            f"check the path from {Path.cwd()}."
        )
    return [each.resolve() for each in found]


def _in_folder(folder: Path, key: str) -> list[Path]:
    found = sorted(
        each
        for each in folder.rglob("*")
        if kind_of(each) and not any(map(_NOT_DATA.match, each.relative_to(folder).parts))
    )
    found = _of_split(found, folder, key)
    if any(kind_of(each) == "arrow" for each in found):  # it may hold cached copies too
        places = dict.fromkeys(each.parent for each in found)
        saved = [place for place in places if (place / "state.json").is_file()]
        found = [file for place in saved for file in _saved_files(place)] or found
    if len(kinds := sorted({str(kind_of(each)) for each in found})) > 1:
        raise BadInput(
            f"data.{key}: {folder} has {' and '.join(kinds)} files; name one file, "
            f"or choose with a glob such as '{folder}/*{found[0].suffix}'."
        )
    return found


def words_in(name: str) -> list[str]:
    """Those by which a file or a folder may be named for a split."""
    return re.split(r"[^a-z]+", name.lower())


def _of_split(files: list[Path], folder: Path, key: str) -> list[Path]:
    """Where files are named for splits, training must not take those that are for testing."""
    words = {each: words_in(str(each.relative_to(folder))) for each in files}
    for split in SPLITS[key]:
        if chosen := [each for each in files if split in words[each]]:
            return chosen
    others = {split for splits in SPLITS.values() for split in splits}
    return [each for each in files if others.isdisjoint(words[each])] or files


def _saved_files(folder: Path) -> list[Path]:
    """Those that `save_to_disk` wrote."""
    try:
        state = json.loads(read_text(folder / "state.json"))
        return [folder / entry["filename"] for entry in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise BadInput(f"{folder}/state.json is damaged; save the data set again.") from None
