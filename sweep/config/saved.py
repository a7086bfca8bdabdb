"""A config that a run has saved."""

from sweep.base.errors import BadInput
from sweep.catalog.spec import TrialSpec
from sweep.config.request import Request
from sweep.config.spec import parse_spec


def read_spec(config_file: str) -> TrialSpec:
    """A saved config, whose model and data files need not be on this machine."""
    request = Request([], config_file=config_file)
    if request.script:
        raise BadInput(f"{config_file} is a script's; run it with `sweep train {config_file}`.")
    return parse_spec(request.config([]))
