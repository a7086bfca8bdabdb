"""The `compare` command: say what got faster or slower between two runs."""

import sys

from sweep.base.errors import BadInput
from sweep.records.folder import existing_folders


def has_regressed(old: str, new: str, threshold: str) -> bool:
    """Print the comparison, and say whether anything got worse by more than `threshold`."""
    share = _percentage(threshold)
    if not threshold.strip().endswith("%") and 0 < float(threshold) <= 1:
        print(
            f"Warning: --threshold {threshold} is read as {share * 100:g}%; add % to be sure.",
            file=sys.stderr,
        )
    old_folder, new_folder = existing_folders([old, new])
    from sweep.analysis.compare import compare_folders  # deferred: pandas is slow to import

    return compare_folders(old_folder, new_folder, share)


def _percentage(text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = -1
    if not 0 <= number < float("inf"):
        raise BadInput(f"--threshold {text} must be a percentage, such as 5%.")
    # Without a sign, 0.05 is a share and 5 a percentage: no threshold is 500% or 0.05%.
    return number if number < 1 and not text.strip().endswith("%") else number / 100
