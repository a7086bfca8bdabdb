"""Give a classifier as many classes as its data has."""

from typing import Any

from sweep.base.errors import BadInput
from sweep.catalog.models import HfModel


def fit_classes(config: Any, named: HfModel, names: set[str]) -> dict[str, int]:
    """Change `config` where it must be, and give the number of each class in `names`."""
    by_case: dict[str, str] = {}
    for name in sorted(names):
        if (other := by_case.setdefault(name.lower(), name)) != name:
            raise BadInput(f"The labels {other} and {name} differ only in case; spell them alike.")
    own = {str(name).lower(): int(number) for number, name in config.id2label.items()}
    are_numbers = all(name.isdecimal() for name in names)
    if by_case.keys() <= own.keys() and not are_numbers:  # the model already knows these names
        return {name: own[name.lower()] for name in names}
    ids = {name: int(name) if are_numbers else place for place, name in enumerate(sorted(names))}
    needed = max(2, max(ids.values(), default=0) + 1)  # with one class, transformers regresses
    given = named.config.get("num_labels")
    if given and given < needed and names:
        raise BadInput(f"model.config.num_labels={given}, but the data's labels need {needed}.")
    if not are_numbers:
        by_number = {number: name for name, number in ids.items()}
        config.id2label = {n: by_number.get(n, f"LABEL_{n}") for n in range(given or needed)}
        config.label2id = {name: number for number, name in config.id2label.items()}
    elif names and needed > config.num_labels:
        config.num_labels = needed
    return ids
